"""The maximum episode length of Gymnasium environments."""

from contextlib import closing

from gymnasium.vector import AsyncVectorEnv, VectorEnv

from cptrl.envs.from_gymnasium.clone import clone_env
from cptrl.envs.from_gymnasium.vector_env import all_sub_envs_have, call_sub_envs
from cptrl.envs.trading_env.patch import is_trading_env, patch_trading_env
from cptrl.envs.trading_env.wrapper import find_repaired_env
from cptrl.envs.wrappers import Env, count_base_steps, list_time_limits, validate_normalizers
from cptrl.errors import InputError

# Attributes of frame-skipping wrappers, normalisers and TradingEnv.
_REPLICA_MARKERS = ("num_repeats", "_skip", "ale", "obs_rms", "return_rms", "trading_fees")


class MissingHorizonError(InputError):
    """The environment has no time limit, and no `horizon` was passed."""


def require_horizon(*limits: int | None) -> int:
    """Return the minimum of the `limits` that are not None, or raise `MissingHorizonError`."""
    if all(limit is None for limit in limits):
        raise MissingHorizonError("The environment has no time limit. Pass a horizon, in steps.")
    return min(int(limit) for limit in limits if limit is not None)


def get_horizon(env: Env, horizon: int | None) -> int:
    """Return the maximum number of `env.step` calls in an episode, capped at `horizon`."""
    base_step_limit = require_horizon(
        *(limit * count_base_steps(layer) for layer, limit in list_time_limits(env, horizon)),
        getattr(getattr(env.unwrapped, "batched", None), "horizon", None),
        getattr(find_repaired_env(env), "max_bar_count", None),
    )
    return -(-base_step_limit // count_base_steps(env))  # the last step may be partial


def get_remote_horizon(env: VectorEnv, horizon: int | None) -> int:
    """Validate an async or native vector, which cannot be patched, and return its horizon."""
    base_env = env.unwrapped
    if isinstance(base_env, AsyncVectorEnv) and any(
        any(call_sub_envs(env, "has_wrapper_attr", name)) for name in _REPLICA_MARKERS
    ):
        # A worker does not expose the order of its wrappers, so a local replica is inspected.
        horizons = []
        for make_env in {id(make_env): make_env for make_env in base_env.env_fns}.values():
            with closing(make_env()) as replica:
                horizons.append(_get_replica_horizon(replica, horizon))
        return max(horizons)
    if all_sub_envs_have(env, "_max_episode_steps"):
        return require_horizon(horizon, max(call_sub_envs(env, "_max_episode_steps")))
    spec_limit = getattr(base_env.spec, "max_episode_steps", None)
    return require_horizon(horizon, getattr(base_env, "max_episode_steps", spec_limit))


def _get_replica_horizon(replica: Env, horizon: int | None) -> int:
    validate_normalizers(replica)
    if is_trading_env(replica):
        if (repaired_env := find_repaired_env(replica)) is None:
            raise InputError(
                "A TradingEnv in another process cannot be repaired. Create each as cptrl.envs"
                ".trading_env.RepairedTradingEnv(TradingEnv(...)), or use a SyncVectorEnv."
            )
        bar_count = repaired_env.max_bar_count
        patched_env = patch_trading_env(clone_env(replica) or replica, horizon)
        if (limit := patched_env.get_wrapper_attr("max_bar_count")) < bar_count:
            raise InputError(
                "A TradingEnv in another process cannot charge the closing fee of a truncated"
                f" episode. Set its max_episode_duration to {limit}."
            )
    return get_horizon(replica, horizon)
