"""The batched market: a `BatchedEnv` composed of market data, accounting and rewards."""

import copy
import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from cptrl.envs.batched import Step
from cptrl.errors import InputError
from cptrl.tables.reader import Source
from cptrl.trading.features.indicators import compute_features
from cptrl.trading.features.lookahead import check_lookahead_bias
from cptrl.trading.prices import bars, read_prices
from cptrl.trading.settings import MarketSettings
from cptrl.trading.simulator import accounting, market_data, rewards


class Account(NamedTuple):
    """The state of a batch of episodes. Every tensor is `[episodes]`."""

    bar_index: Tensor
    end_index: Tensor
    """The index of the bar at which the episode ends and its position is closed."""
    target: Tensor
    """The position last traded to."""
    exposure: Tensor
    """The fraction of wealth in the asset, which drifts from `target` as the price moves."""
    min_log_return: Tensor
    """ln(liquidation threshold / wealth)."""
    is_liquidated: Tensor
    pending_orders: tuple[Tensor, ...]
    """The targets of the last `delay` steps, oldest first."""
    cumulative_log_returns: tuple[Tensor, ...]
    """Those of the account and the reference. Empty if the outcome is the plain log return."""


class Fill(NamedTuple):
    """The result of one bar, with the values that a ledger records. Each is `[episodes]`."""

    step: Step
    position: Tensor
    """The fraction of wealth in the asset after the trade."""
    gross_return: Tensor
    """The simple return before trading costs."""
    position_value: Tensor
    """The position's value after the bar, as a fraction of the wealth before it."""


class Market(nn.Module):
    """Episodes of `horizon` bars, which start flat at a random bar and pay to close at the end.

    An action selects a target position, which is traded at the bar's close if it has changed. The
    reward is ln(wealth after / wealth before), so an episode's outcome is its log return; with a
    reference or capital, the rewards sum to `rewards.compute_outcome`. An observation is the bar's
    features, the latest target and the exposure.

    Args:
        prices: A price file or DataFrame.
        settings: The trading rules.
        **overrides: Fields of `MarketSettings` that replace those of `settings`.
    """

    assets: tuple[market_data.AssetData, ...]
    bar_data: Tensor
    """Each bar's features and, in the last row, its simple return: `[features + 1, bars]`."""
    valid_start_indices: Tensor

    def __init__(
        self, prices: Source, settings: MarketSettings | None = None, **overrides: Any
    ) -> None:
        super().__init__()
        settings = dataclasses.replace(settings or MarketSettings(), **overrides)
        prices = read_prices(prices)
        if settings.check_leaks:
            check_lookahead_bias(prices)
        self.horizon = settings.horizon or bars.get_default_horizon(prices)
        self.settings = dataclasses.replace(settings, horizon=self.horizon)
        self.cost_rate = settings.fee + settings.spread / 2 + settings.slippage
        self.delay = settings.delay
        self.positions = nn.Buffer(torch.tensor(settings.positions, device="cpu").float())
        price_returns = prices["close"].pct_change().fillna(0.0)
        self._set_assets(
            market_data.AssetData(prices, compute_features(prices), price_returns, prices)
        )
        self.observation_space: Space[Any] = spaces.Box(
            -math.inf, math.inf, (len(self.bar_data) + 1,)
        )
        self.action_space: Space[Any] = spaces.Discrete(len(self.positions))
        if settings.continuous:
            self.action_space = spaces.Box(min(settings.positions), max(settings.positions), (1,))

    def between(self, first: int, stop: int) -> Self:
        """Return the market on bars `first` to `stop - 1`. Features keep their look-back."""
        return copy.copy(self)._set_assets(self.assets[0].select_bars(first, stop))

    def split(self, train: float = 0.6, validation: float = 0.2) -> tuple[Self, Self, Self]:
        """Return consecutive training, validation and test markets, by fractions of the bars."""
        bar_count, min_fraction = len(self.prices), min(train, validation, 1 - train - validation)
        if min_fraction <= 0:
            raise InputError(f"{train=} and {validation=} must be positive, with a sum below 1.")
        market_data.validate_bar_count(bar_count, self.horizon, min_fraction)
        first, second = round(bar_count * train), round(bar_count * (train + validation))
        return self.between(0, first), self.between(first, second), self.between(second, bar_count)

    def concatenate_assets(self, others: Sequence["Market"]) -> Self:
        """Return a training market whose episodes come from this asset or any of `others`."""
        if any(list(other.features) != list(self.features) for other in others):
            raise InputError("Markets that are trained together must have the same features.")
        if others and (len(self.assets) > 1 or any(len(x.assets) > 1 for x in others)):
            raise InputError("Concatenate all the markets in one call.")
        return copy.copy(self)._set_assets(*self.assets, *(other.assets[0] for other in others))

    def with_cost_scenario(self, cost_multiplier: float, extra_delay: int) -> Self:
        """Return a copy with scaled trading costs, and `extra_delay` more bars of delay."""
        market = copy.copy(self)._set_assets(*self.assets)
        market.cost_rate, market.delay = self.cost_rate * cost_multiplier, self.delay + extra_delay
        return market

    def reset(self, episodes: int, generator: torch.Generator) -> Step:
        """Start `episodes` episodes at uniformly random bars."""
        market_data.validate_bar_count(max(len(x.prices) for x in self.assets), self.horizon)
        starts = self.valid_start_indices
        samples = torch.randint(len(starts), (episodes,), generator=generator, device=starts.device)
        return self.reset_at(starts.index_select(0, samples))

    def reset_at(self, bar_index: Tensor, step_count: int | None = None) -> Step:
        """Start an episode at each `bar_index`, of `step_count` steps or by default `horizon`."""
        settings, zeros = self.settings, self.bar_data.new_zeros(len(bar_index))
        end_index, orders = bar_index + (step_count or self.horizon), (zeros,) * self.delay
        floor = zeros + math.log(settings.ruin_floor)
        totals = (zeros, zeros) if settings.reference or settings.capital else ()
        account = Account(bar_index, end_index, zeros, zeros, floor, zeros.bool(), orders, totals)
        return Step(account, _build_observation(self.bar_data.index_select(1, bar_index), account))

    def step(self, state: Account, action: Tensor, generator: torch.Generator) -> Step:
        """Advance every episode by one bar."""
        return self.execute_bar(state, self.decode_action(action)).step

    def count_data_steps(self) -> int:
        """Count distinct bar times after the first. Simultaneous assets are not independent."""
        return (
            len(np.unique(np.hstack([bars.get_timestamps_us(x.prices) for x in self.assets]))) - 1
        )

    def require_unit(self, unit: str | None) -> None:
        """Raise `InputError` unless the outcomes are in a preference's `unit`."""
        self.settings.require_unit(unit)

    def get_data_ranges(self) -> list[tuple[str, str]]:
        """Return the first and last timestamp of each asset, as ISO 8601 text."""
        return [bars.get_time_range(asset.prices) for asset in self.assets if len(asset.prices)]

    def decode_action(self, action: Tensor) -> Tensor:
        """Convert a batch of actions to target positions, `[episodes]`."""
        if self.settings.continuous:
            return action[:, 0].clamp(min(self.settings.positions), max(self.settings.positions))
        return self.positions.index_select(0, action)

    def execute_bar(self, account: Account, order: Tensor) -> Fill:
        """Queue an order, fill the order placed `delay` bars ago, and advance one bar.

        The last bar of an episode also charges the cost of closing the position.

        Args:
            account: The state before the bar. It is not modified.
            order: The target position, as a fraction of wealth, `[episodes]`.

        Returns:
            The next `Step`, the position held, and the bar's result before costs.
        """
        settings, rate, orders = self.settings, self.cost_rate, (*account.pending_orders, order)
        index, end_index = account.bar_index + 1, account.end_index
        bar = self.bar_data.index_select(1, index)
        target = orders[0].masked_fill(account.is_liquidated, 0)
        position = torch.where(target == account.target, account.exposure, target)
        gross_return, value = accounting.apply_price_return(position, bar[-1], settings.interest)
        net_return = accounting.subtract_closing_cost(gross_return, value, index == end_index, rate)
        log_return, min_log_return, is_liquidated = accounting.apply_liquidation(
            net_return.clamp_(min=accounting.MIN_RETURN).log1p_()
            + accounting.compute_trade_return(account.exposure, position, rate).log1p_(),
            account.min_log_return,
        )
        exposure = accounting.compute_exposure(value, gross_return, is_liquidated)
        reward, totals = log_return, account.cumulative_log_returns
        if totals:
            previous_outcome = rewards.compute_outcome(settings, *totals)
            reference_return = rewards.compute_reference_return(settings, bar[-1], self.horizon)
            totals = (totals[0] + log_return, totals[1] + reference_return)
            reward = rewards.compute_outcome(settings, *totals) - previous_outcome
        state = Account(
            index, end_index, target, exposure, min_log_return, is_liquidated, orders[1:], totals
        )
        step = Step(state, _build_observation(bar, state), reward)
        return Fill(step, position, gross_return, value)

    def _set_assets(self, *assets: market_data.AssetData) -> Self:
        self.assets, self.prices, self.features = assets, assets[0].prices, assets[0].features
        starts = market_data.find_valid_start_indices(assets, self.horizon)
        # A new dict, because `copy.copy` shares `_buffers` with the original.
        self._buffers = self._buffers | {
            "bar_data": market_data.stack_bar_data(assets).to(self.positions),
            "valid_start_indices": starts.to(self.positions.device),
        }
        return self


def _build_observation(bar: Tensor, account: Account) -> Tensor:
    target = account.pending_orders[-1] if account.pending_orders else account.target
    return torch.cat([bar[:-1], torch.stack([target, account.exposure])]).T
