"""Corrections to gym-trading-env 0.3, whose own code still trades, records and observes."""

import copy
import math
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import gymnasium
import numpy as np

from cptrl.envs.trading_env.import_guard import import_trading_env
from cptrl.envs.wrappers import Env, count_base_steps, list_time_limits, list_wrappers
from cptrl.errors import InputError
from cptrl.utils.validation import validate_integer, validate_number

_PROBE_COUNT = 3  # more than one, since a liquidation can end a step early


class RepairedTradingEnv(
    gymnasium.Wrapper[Any, Any, Any, Any], gymnasium.utils.RecordConstructorArgs
):
    """A `TradingEnv` or `MultiDatasetTradingEnv` whose returns are those of a real account.

    An episode starts with no position, accrues interest, and pays the closing fee at its last
    step. `reset(options={"start": row})` selects the first row.

    Args:
        env: The environment to wrap. It is modified in place.
        ruin_floor: Liquidation threshold, as a fraction of the initial wealth. Reaching it
            terminates the episode with a cumulative reward of ln(`ruin_floor`).
    """

    def __init__(self, env: Env, ruin_floor: float = 0.01) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(self, ruin_floor=ruin_floor)
        gymnasium.Wrapper.__init__(self, env)
        if not isinstance(env.unwrapped, import_trading_env()) or find_repaired_env(env):
            raise InputError(f"env must be a TradingEnv that is not yet repaired, got {env}.")
        validate_number("ruin_floor", ruin_floor, 1e-12, 0.999)
        self.ruin_floor = ruin_floor
        self._base_env = base_env = cast(Any, env.unwrapped)
        base_env.verbose = 0
        self._lookback = (base_env.windows or 1) - 1
        self._duration: int | None = None
        if base_env.max_episode_duration != "max":
            validate_integer("max_episode_duration", base_env.max_episode_duration, 1)
            self._duration = int(base_env.max_episode_duration)
            # The library truncates a step early on a Python integer, and never on a NumPy one.
            base_env.max_episode_duration = np.int64(self._duration)
        self._library_duration = base_env.max_episode_duration
        self._dataset_paths = sorted(getattr(base_env, "dataset_pathes", ()))
        self._dataset_path: str | None = None
        if self._dataset_paths:
            base_env.episodes_between_dataset_switch = math.inf  # `reset` chooses, from the seed
        else:
            self._load_dataset(None)
        self._rng = np.random.default_rng()
        self.apply_time_limits(env)

    @property
    def max_bar_count(self) -> int:
        """The maximum number of bars that an episode advances."""
        return self._duration or self._max_row_count - 1 - self._lookback

    def get_data_ranges(self) -> list[tuple[str, str]]:
        """Return the first and last timestamp of each dataset that has any, in ISO 8601."""
        return self._data_ranges

    def count_data_episodes(self) -> int:
        """Count the non-overlapping episodes in the longest dataset."""
        return (self._max_row_count - 1 - self._lookback) // self.max_bar_count

    def apply_time_limits(self, env: Env, horizon: int | None = None) -> None:
        """End episodes at the first time limit, so that their last bar pays the closing fee.

        Args:
            env: A wrapper stack over the same `TradingEnv`, whose `TimeLimit` wrappers apply.
            horizon: A further limit, in steps of `env`.
        """
        for layer, limit in list_time_limits(env, horizon):
            bars_per_reset, bars_per_step = self.count_bars(layer)
            if (bar_count := bars_per_reset + limit * bars_per_step) < self.max_bar_count:
                self._duration = bar_count

    def count_bars(self, layer: Env) -> tuple[int, int]:
        """Return the number of bars that `layer` advances in a `reset` and in a `step`."""
        if not list_custom_layers(layer):
            return 0, count_base_steps(layer)
        rng, action_space, counts = self._rng, copy.deepcopy(layer.action_space), []
        action_space.seed(0)
        for seed in range(_PROBE_COUNT):
            (layer if find_repaired_env(layer) else self).reset(seed=seed)
            bars_per_reset = self._base_env._step
            layer.step(action_space.sample())
            counts.append((bars_per_reset, max(self._base_env._step - bars_per_reset, 1)))
        self._rng = rng
        return max(counts)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:  # a stream independent of `np_random`, which a subclass may draw from
            self._rng = np.random.default_rng([seed, 1])
        if self._dataset_paths:
            path = self._dataset_paths[self._rng.integers(len(self._dataset_paths))]
            if path != self._dataset_path:
                self._load_dataset(path)
        min_start, final_row = self._lookback, len(self._base_env.df) - 1
        max_start = max(min_start, final_row - (self._duration or 1))
        start = (options or {}).get("start")
        if start is None:
            start = self._rng.integers(min_start, max_start + 1) if self._duration else min_start
        validate_integer("start", start, min_start, max_start)
        self._last_row = min(final_row, int(start) + (self._duration or final_row))
        self._is_liquidated, self._cumulative_reward = False, 0.0
        self._base_env.max_episode_duration = self._library_duration
        observation, info = self._reset_at(int(start), seed, options)
        self._base_env._portfolio.update_interest = self._update_portfolio
        return copy.copy(observation), info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        base_env = self._base_env
        observation, raw_reward, terminated, truncated, info = self.env.step(action)
        reward = float(raw_reward)
        if self._is_liquidated:
            reward, terminated = self._compute_liquidation_reward(reward), True
            info["reward"] = base_env.historical_info["reward", -1] = reward
        self._cumulative_reward += reward
        truncated = base_env._idx == self._last_row or (truncated and not self._is_liquidated)
        if terminated or truncated:
            base_env.calculate_metrics()
        return copy.copy(observation), reward, terminated, truncated, info

    @cached_property
    def _data_ranges(self) -> list[tuple[str, str]]:
        from cptrl.envs.trading_env import dataset, time_range  # deferred: pandas is slow to import

        base_env, paths = self._base_env, self._dataset_paths
        tables = (dataset.read_dataset(base_env, x) for x in paths) if paths else [base_env.df]
        return list(filter(None, map(time_range.find_time_range, tables)))

    @cached_property
    def _max_row_count(self) -> int:
        return max(map(self._load_dataset, self._dataset_paths), default=len(self._base_env.df))

    def _load_dataset(self, path: str | None) -> int:
        """Load the file at `path`, or the environment's `df` if None. Return the row count."""
        from cptrl.envs.trading_env import dataset  # deferred: pandas is slow to import

        base_env, table = self._base_env, None
        if path is not None:
            table = dataset.read_dataset(base_env, path)
            base_env.name, self._dataset_path = Path(path).name, path
        dataset.load_table(base_env, table)
        bar_count = 1 if self._library_duration == "max" else self._library_duration
        row_count, required_row_count = len(base_env.df), self._lookback + bar_count + 1
        if row_count < required_row_count:
            raise InputError(
                f"An episode needs {required_row_count} rows, but {path or 'df'} has {row_count}."
            )
        return row_count

    def _reset_at(self, start: int, seed: int | None, options: Any) -> tuple[Any, dict[str, Any]]:
        """Run the library's reset at row `start`, with no position and a one-episode history.

        The library starts at row 0 and sizes the history by `df`, so it receives only this
        episode's rows. The full `df` is restored before it computes the first observation.
        """
        base_env, rows = self._base_env, slice(start - self._lookback, self._last_row + 1)
        overrides = {
            "df": base_env.df.iloc[rows],
            "_info_array": base_env._info_array[rows],
            "_price_array": base_env._price_array[rows],
            "positions": [*base_env.positions, 0],
            "initial_position": 0,
            "max_episode_duration": "max",
        }
        originals = {name: getattr(base_env, name) for name in overrides}
        base_env._obs_array[rows, base_env._nb_static_features :] = 0  # earlier episodes' positions

        def restore_attributes() -> None:
            vars(base_env).update(originals)
            vars(base_env).pop("_get_obs", None)

        def get_first_observation() -> Any:
            restore_attributes()
            base_env._idx = base_env.historical_info["idx", 0] = start
            if 0 not in base_env.positions:
                base_env.historical_info["position_index", 0] = -1
            return base_env._get_obs()

        vars(base_env).update(overrides, _get_obs=get_first_observation)
        try:
            return self.env.reset(seed=seed, options=options)
        finally:
            restore_attributes()

    def _update_portfolio(self, borrow_interest_rate: float) -> None:
        """Replaces `update_interest`, which runs between the price move and the valuation."""
        base_env = self._base_env
        portfolio, price = base_env._portfolio, base_env._get_price()
        if portfolio.asset < 0:
            portfolio.asset *= 1 + borrow_interest_rate
        if portfolio.fiat < 0:
            portfolio.fiat *= 1 + borrow_interest_rate
        threshold = self.ruin_floor * base_env.portfolio_initial_value
        if base_env._idx == self._last_row and portfolio.valorisation(price) > threshold:
            portfolio.trade_to_position(0, price, base_env.trading_fees)
        if portfolio.asset * price + portfolio.fiat <= threshold:
            portfolio.asset, portfolio.fiat, self._is_liquidated = 0.0, threshold, True
        if self._is_liquidated or base_env._idx == self._last_row:
            # Makes the library truncate, which stops a frame-skipping loop beneath this wrapper.
            base_env.max_episode_duration = 0

    def _compute_liquidation_reward(self, reward: float) -> float:
        """Bound the reward, since a custom `reward_function` may clip or ignore the loss."""
        if not reward < 0:
            raise InputError(
                f"The TradingEnv's reward_function returned {reward:g} at liquidation. "
                "It must return a negative reward when the valuation falls to ruin_floor."
            )
        return min(reward, math.log(self.ruin_floor) - self._cumulative_reward)


def list_custom_layers(env: Env) -> list[Env]:
    """Return the layers with a user-defined `step` or `reset`, which may advance several bars."""
    return [
        layer
        for layer in list_wrappers(env)
        if any(
            not method.__module__.startswith(("gymnasium.", "gym_trading_env.", "cptrl."))
            for method in (type(layer).step, type(layer).reset)
        )
    ]


def find_repaired_env(env: Env) -> RepairedTradingEnv | None:
    """Return the `RepairedTradingEnv` in the wrapper stack of `env`, or None."""
    layers = list_wrappers(env)
    return next((layer for layer in layers if isinstance(layer, RepairedTradingEnv)), None)
