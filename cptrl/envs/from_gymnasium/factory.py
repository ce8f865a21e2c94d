"""Selection of the adapter that converts an environment to a `BatchedEnv`."""

import copy
import inspect
import warnings
from functools import partial
from typing import Any

import gymnasium
import torch
from gymnasium.vector import SyncVectorEnv, VectorEnv
from gymnasium.wrappers import TimeLimit
from torch import nn

from cptrl.envs import wrappers
from cptrl.envs.batched import BatchedEnv
from cptrl.envs.from_gymnasium.clone import clone_env, replace_sub_envs
from cptrl.envs.from_gymnasium.env_pool import EnvPoolAdapter
from cptrl.envs.from_gymnasium.horizon import get_horizon, get_remote_horizon, require_horizon
from cptrl.envs.from_gymnasium.vector_env import VectorEnvAdapter
from cptrl.envs.registration import register
from cptrl.envs.time_limit import BatchedTimeLimit
from cptrl.envs.trading_env.import_guard import restore_warning_filters
from cptrl.envs.trading_env.patch import is_trading_env, patch_trading_env
from cptrl.envs.wrappers import Env
from cptrl.errors import InputError
from cptrl.utils.validation import validate_integer


def as_batched(env: object, horizon: int | None = None) -> BatchedEnv:
    """Convert `env` to a `BatchedEnv`.

    A gym-trading-env `TradingEnv` is wrapped in `RepairedTradingEnv`.

    Args:
        env: A Gymnasium id, `Env`, `VectorEnv` or `BatchedEnv`, or a function that returns one.
        horizon: A step limit. Episodes end at it or at the environment's own, whichever is lower.

    Returns:
        `env` itself if it is a `BatchedEnv` that needs no time limit, otherwise an adapter.
    """
    if horizon is not None:
        validate_integer("horizon", horizon, 1)
    with restore_warning_filters():
        if isinstance(env, str):
            env = partial(make_registered_env, env)
        if _is_factory(env):
            return _adapt_factory(env, horizon)
        return _adapt_object(env, horizon, owns_envs=False)


def prepare_env(env: Any, horizon: int | None, device: torch.device) -> BatchedEnv:
    """Return `as_batched(env, horizon)` on `device`. A module on another device is copied."""
    batched = as_batched(env, horizon)
    if isinstance(batched, nn.Module) and any(
        tensor.device != device for tensor in (*batched.buffers(), *batched.parameters())
    ):
        return copy.deepcopy(batched).to(device)
    return batched


def make_registered_env(env_id: str) -> Env:
    """Call `gymnasium.make(env_id)`, and raise `InputError` if that fails."""
    register()
    try:
        return gymnasium.make(env_id)
    except (gymnasium.error.Error, ImportError, TypeError, ValueError) as error:
        reason = " ".join(str(error).split())
        raise InputError(f"Cannot make the environment {env_id!r}: {reason}") from error


def _is_factory(env: Any) -> bool:
    try:
        inspect.signature(env).bind()
    except (TypeError, ValueError):
        return False
    return isinstance(env, type) or not isinstance(env, gymnasium.Env | VectorEnv | BatchedEnv)


def _is_plain_batched_view(env: Env) -> bool:
    """Return whether `env` is a `ToGymnasium` under nothing but checkers and time limits."""
    *layers, base_env = wrappers.list_wrappers(env)
    is_unmodified = set(map(type, layers)) <= {*wrappers.CHECKER_WRAPPERS, TimeLimit}
    return is_unmodified and isinstance(getattr(base_env, "batched", None), BatchedEnv)


def _adapt_object(env: object, horizon: int | None, owns_envs: bool) -> BatchedEnv:
    # Gymnasium's types come first: with a `horizon` attribute they also look like a BatchedEnv.
    if isinstance(env, VectorEnv):
        return _adapt_vector_env(env, horizon, owns_envs)
    if isinstance(env, gymnasium.Env):
        if not _is_plain_batched_view(env):
            return _adapt_instance(env, horizon)
        env, horizon = env.get_wrapper_attr("batched"), get_horizon(env, horizon)
    if isinstance(env, BatchedEnv) and not isinstance(env, type):
        horizon = require_horizon(horizon, env.horizon)
        return env if horizon == env.horizon else BatchedTimeLimit(env, horizon)
    raise InputError(
        "env must be a Gymnasium id, a gymnasium.Env, a VectorEnv, a BatchedEnv or a "
        f"function of no arguments that returns one, got {type(env).__name__}."
    )


def _adapt_factory(make_env: Any, horizon: int | None) -> BatchedEnv:
    first_env = make_env()
    if not isinstance(first_env, gymnasium.Env) or _is_plain_batched_view(first_env):
        return _adapt_object(first_env, horizon, owns_envs=True)
    second_env = make_env()
    if second_env.unwrapped is first_env.unwrapped:  # as from `lambda: env`
        return _adapt_instance(first_env, horizon)
    return _create_pool([first_env, second_env], horizon, owns_envs=True, make_env=make_env)


def _adapt_instance(env: Env, horizon: int | None) -> EnvPoolAdapter:
    template = clone_env(env)
    if template is None:
        warnings.warn(
            f"{env} cannot be copied, so it runs one episode at a time, which is slow. "
            "Pass a function that creates a new instance instead.",
            stacklevel=1,
        )
        return _create_pool([env], horizon, owns_envs=False)
    # The template is never stepped, so copies are identical whenever they are created.
    make_env: Any = partial(clone_env, _validate_and_patch(template, horizon))
    return _create_pool([make_env()], horizon, owns_envs=True, make_env=make_env)


def _adapt_vector_env(env: VectorEnv, horizon: int | None, owns_envs: bool) -> BatchedEnv:
    wrappers.validate_normalizers(env)
    if not isinstance(env.unwrapped, SyncVectorEnv):
        return VectorEnvAdapter(env, get_remote_horizon(env, horizon), owns_envs)
    envs = env.unwrapped.envs
    if not owns_envs:  # patching modifies an environment
        envs = [(is_trading_env(sub_env) and clone_env(sub_env)) or sub_env for sub_env in envs]
    if type(env) is SyncVectorEnv:  # no vector wrappers, so finished episodes need no steps
        return _create_pool(envs, horizon, owns_envs)
    envs = [_validate_and_patch(sub_env, horizon) for sub_env in envs]
    if any(map(is_trading_env, envs)):
        env = replace_sub_envs(env, envs)
    return VectorEnvAdapter(env, max(get_horizon(sub_env, horizon) for sub_env in envs), owns_envs)


def _create_pool(
    envs: list[Env], horizon: int | None, owns_envs: bool, make_env: Any = None
) -> EnvPoolAdapter:
    envs = [_validate_and_patch(env, horizon) for env in envs]
    horizon = max(get_horizon(env, horizon) for env in envs)
    factory = None if make_env is None else partial(_create_unchecked_env, make_env, horizon)
    return EnvPoolAdapter(envs, horizon, owns_envs, factory)


def _create_unchecked_env(make_env: wrappers.EnvFactory, horizon: int | None) -> Env:
    """Skip the checks and warnings, which the pool's first environments have covered."""
    with warnings.catch_warnings(action="ignore"):
        return wrappers.remove_checkers(_validate_and_patch(make_env(), horizon))


def _validate_and_patch(env: Env, horizon: int | None) -> Env:
    wrappers.validate_normalizers(env)
    return patch_trading_env(env, horizon)
