"""Inspection of a Gymnasium wrapper stack."""

import math
from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.vector import VectorWrapper
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from cptrl.errors import InputError

Env = gymnasium.Env[Any, Any]
type EnvFactory = Callable[[], Env]
CHECKER_WRAPPERS = (PassiveEnvChecker, OrderEnforcing)
# Frame-skipping wrappers of Gymnasium and Stable-Baselines3. The key is the `step` method, so that
# a subclass that overrides it does not match.
_REPEAT_COUNT_ATTRIBUTES = {
    "RepeatAction.step": "num_repeats",
    "MaxAndSkipObservation.step": "_skip",
    "MaxAndSkipEnv.step": "_skip",
    "AtariPreprocessing.step": "frame_skip",
}


def list_wrappers(env: Any) -> list[Any]:
    """Return an `Env` or `VectorEnv` and each one that it wraps, ending with the base."""
    is_wrapper = isinstance(env, gymnasium.Wrapper | VectorWrapper)
    return [env, *list_wrappers(env.env)] if is_wrapper else [env]


def remove_checkers(env: Env) -> Env:
    """Remove the `CHECKER_WRAPPERS` from the stack in place, and return its outermost layer."""
    if not isinstance(env, gymnasium.Wrapper):
        return env
    env.env = remove_checkers(env.env)
    return env.env if type(env) in CHECKER_WRAPPERS else env


def find_attribute(env: Env, name: str) -> Any:
    """Return the attribute `name` of the outermost layer of `env` that has it, or None."""
    return env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None


def count_base_steps(env: Env) -> int:
    """Return the steps of the base env per step of `env`. An unknown wrapper counts as 1."""
    return math.prod(
        int(getattr(layer, _REPEAT_COUNT_ATTRIBUTES.get(type(layer).step.__qualname__, ""), 1))
        for layer in list_wrappers(env)
    )


def list_time_limits(env: Env, horizon: int | None = None) -> list[tuple[Env, int]]:
    """Return each step limit in the stack, with the layer whose steps it counts.

    The limits are those of the `TimeLimit` wrappers, of the base env's spec, and `horizon`, which
    counts steps of `env` itself.
    """
    limits = [(x, x._max_episode_steps) for x in list_wrappers(env) if isinstance(x, TimeLimit)]
    # A wrapper's own `spec` deep-copies the constructor's arguments, and may hold only one limit.
    spec_limit = getattr(env.unwrapped.spec, "max_episode_steps", None)
    candidates = [*limits, (env.unwrapped, spec_limit), (env, horizon)]
    return [(layer, int(limit)) for layer, limit in candidates if limit is not None]


def validate_normalizers(env: Any) -> None:
    """Raise `InputError` if a wrapper of this `Env` or `VectorEnv` has running statistics."""
    for wrapper in list_wrappers(env)[:-1]:
        name, attributes = type(wrapper).__name__, vars(wrapper)
        if "return_rms" in attributes:
            raise InputError(
                f"{name} rescales the rewards, which changes the CPT objective. Remove the"
                " wrapper: learners need no reward scaling."
            )
        # Matched by name, since other libraries have their own copies of this class.
        has_statistics = "RunningMeanStd" in (type(x).__name__ for x in attributes.values())
        if has_statistics and getattr(wrapper, "update_running_mean", True):
            raise InputError(
                f"{name} updates running statistics that are not saved with the agent. Remove the"
                " wrapper, since policies normalise their own inputs, or set its"
                " update_running_mean to False where the environment is created."
            )
