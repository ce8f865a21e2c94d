"""Detection of a `TradingEnv` in a user's wrapper stack, and insertion of its corrections."""

import sys
from typing import Any

import gymnasium

from cptrl.envs.trading_env.import_guard import LIBRARY_MODULE
from cptrl.envs.trading_env.wrapper import RepairedTradingEnv, find_repaired_env, list_custom_layers
from cptrl.envs.wrappers import Env, count_base_steps, list_time_limits, list_wrappers
from cptrl.errors import InputError


class _BarCountCheck(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Raises unless `env` advances the number of bars from which its time limit was converted."""

    def __init__(self, env: Env, bars_per_reset: int, bars_per_step: int) -> None:
        super().__init__(env)
        self._base_env: Any = env.unwrapped
        self._bars_per_reset, self._bars_per_step = bars_per_reset, bars_per_step

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self._expected_bar_count = self._bars_per_reset
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        _, _, terminated, truncated, _ = result = self.env.step(action)
        self._expected_bar_count += self._bars_per_step
        if not (terminated or truncated) and self._base_env._step != self._expected_bar_count:
            names = " or ".join(type(layer).__name__ for layer in list_custom_layers(self.env))
            raise InputError(
                f"{names} advances a varying number of bars, so the last bar under a horizon or"
                " TimeLimit is unknown. Set the TradingEnv's max_episode_duration instead."
            )
        return result


def is_trading_env(env: Env) -> bool:
    """Return whether the base of `env` is a `TradingEnv`, without importing the library."""
    return isinstance(env.unwrapped, getattr(sys.modules.get(LIBRARY_MODULE), "TradingEnv", ()))


def patch_trading_env(env: Env, horizon: int | None) -> Env:
    """Insert a `RepairedTradingEnv` beneath the wrappers of a `TradingEnv`, in place.

    Args:
        env: Any environment. Only a `TradingEnv` is modified.
        horizon: A step limit to apply in addition to the stack's `TimeLimit` wrappers.

    Returns:
        The outermost layer of the stack.
    """
    if not is_trading_env(env) or isinstance(env, _BarCountCheck):
        return env
    repaired_env = find_repaired_env(env)
    if repaired_env is None:
        repaired_env = RepairedTradingEnv(env.unwrapped)
        if isinstance(env, gymnasium.Wrapper):
            vars(list_wrappers(env)[-2])["env"] = repaired_env
        else:
            env = repaired_env
    needs_check = any(
        list_custom_layers(layer) and limit * count_base_steps(layer) < repaired_env.max_bar_count
        for layer, limit in list_time_limits(env, horizon)
    )
    repaired_env.apply_time_limits(env, horizon)
    return _BarCountCheck(env, *repaired_env.count_bars(env)) if needs_check else env


def list_shared_objects(env: Env) -> list[object]:
    """Return the large attributes of a `TradingEnv` that are never mutated, for copies to share."""
    names = ("df", "_info_array", "_price_array", "historical_info") if is_trading_env(env) else ()
    return [getattr(env.unwrapped, name, None) for name in names]
