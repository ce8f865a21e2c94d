"""The ledger: one row for each decision, from which all curves and metrics are derived.

A row has the time and `close` of the decision's bar, the `target`, the `position` held until the
next bar, the fraction of wealth `traded`, and the `log_return` and simple `return` up to the next
bar, net of the `cost`. The accounting is that of training, except that a loss is never truncated
at `ruin_floor`. A loss of all wealth has a `log_return` of -inf, and every later row is 0.
"""

import math

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cptrl.trading.evaluation.strategies import Strategy
from cptrl.trading.simulator import accounting, rewards
from cptrl.trading.simulator.market import Account, Fill, Market

_COLUMNS = ["target", "position", "traded", "cost", "log_return", "return"]
_MAX_BATCH_SIZE = 4096
_MIN_WEALTH = 1e-6


@torch.inference_mode()
def simulate_strategy(market: Market, strategy: Strategy) -> pd.DataFrame:
    """Simulate consecutive episodes from the first bar, in batches. The last may be shorter."""
    episode_count, remainder = divmod(len(market.prices) - 1, market.horizon)
    starts = torch.arange(episode_count + 1, device="cpu") * market.horizon
    batches = [(batch, market.horizon) for batch in starts[:-1].split(_MAX_BATCH_SIZE)]
    rows = [
        _simulate_episodes(market, strategy, batch, step_count)
        for batch, step_count in [*batches, (starts[-1:], remainder)]
        if step_count and len(batch)
    ]
    return _create_frame(market, torch.cat(rows))


@torch.inference_mode()
def simulate_constant_position(market: Market, position: float) -> pd.DataFrame:
    """Simulate a constant position, rebalanced at each bar. Position 1 is buy-and-hold."""
    # The drift in a bar does not depend on earlier bars, so each bar is one episode of a batch.
    indices = torch.arange(len(market.prices) - 1, device="cpu")
    order = market.bar_data.new_full(indices.shape, position)
    account = market.reset_at(indices).state._replace(
        end_index=torch.full_like(indices, len(indices)),
        min_log_return=torch.full_like(order, math.log(_MIN_WEALTH)),  # `ruin_floor` is per episode
        pending_orders=(),
    )
    exposure = market.execute_bar(account, order).step.state.exposure
    account = account._replace(exposure=torch.nn.functional.pad(exposure[:-1], (1, 0)))
    fill = market.execute_bar(account, order)
    return _create_frame(market, _stack_columns(record_bar(market, account, order, fill)))


def compute_episode_outcomes(market: Market, ledger: pd.DataFrame) -> Tensor:
    """Return the outcome of each complete episode, `[episodes]`. In logs, bankruptcy is -inf."""
    settings, horizon = market.settings, market.horizon
    reference = rewards.compute_reference_return(
        settings, market.bar_data[-1, 1:].double(), horizon
    )
    per_bar = torch.stack([reference.new_tensor(ledger["log_return"].to_numpy()), reference])
    outcomes = rewards.compute_outcome(settings, *per_bar.unfold(1, horizon, horizon).sum(-1))
    growth = reference.new_tensor(ledger["return"].to_numpy() + 1).unfold(0, horizon, horizon)
    debt = -growth.prod(-1).clamp(max=0)  # which a log return cannot express
    return outcomes - (settings.capital or 0) * debt


def count_liquidations(market: Market, ledger: pd.DataFrame) -> int:
    """Return the number of episodes that ended in liquidation."""
    starts = np.arange(0, len(ledger), market.horizon)
    log_returns = np.add.reduceat(ledger["log_return"].to_numpy(), starts)
    return int((log_returns <= math.log(market.settings.ruin_floor) * (1 - 1e-3)).sum())


def record_bar(market: Market, before: Account, order: Tensor, fill: Fill) -> dict[str, Tensor]:
    """Compute one bar's ledger columns, without truncating a loss.

    Args:
        market: The market that executed the bar.
        before: The state passed to `execute_bar`.
        order: The order passed to `execute_bar`, `[episodes]`.
        fill: Its result.

    Returns:
        Each column as float64 `[episodes]`, and `exposure`: the position at the next close, before
        any closing trade. If no wealth is left, that is a fraction of the wealth before the bar.
    """
    after, rate = fill.step.state, market.cost_rate
    position, gross_return, value = (x.double() for x in fill[1:])
    trade_return = accounting.compute_trade_return(before.exposure.double(), position, rate)
    is_closing = (after.bar_index == after.end_index) | after.is_liquidated
    net_return = accounting.subtract_closing_cost(gross_return, value, is_closing, rate)
    simple_return = net_return + trade_return * (1 + net_return)
    wealth = torch.where(net_return > -1, 1 + gross_return, 1)
    closing_cost = ((gross_return - net_return) / wealth).clamp(max=-accounting.MIN_RETURN)
    return {
        "target": order.masked_fill(before.is_liquidated, 0).double(),
        "position": position,
        "traded": (position - before.exposure).abs() + (value / wealth).abs() * is_closing,
        "cost": -trade_return.log1p() - (-closing_cost).log1p(),
        "log_return": simple_return.clamp(min=-1).log1p(),
        "return": simple_return,
        "exposure": value / wealth,
    }


def find_bankruptcy(ledger: pd.DataFrame) -> int | None:
    """Return the index of the row in which the account lost all its wealth, if there is one."""
    is_bankrupt = ledger["return"].to_numpy() <= -1
    return int(is_bankrupt.argmax()) if is_bankrupt.any() else None


def stop_at_bankruptcy(ledger: pd.DataFrame) -> pd.DataFrame:
    """Set every row after a bankruptcy to 0, in place, and return `ledger`."""
    if (index := find_bankruptcy(ledger)) is not None:
        ledger.loc[ledger.index[index + 1 :], _COLUMNS] = 0.0
    return ledger


def _simulate_episodes(
    market: Market, strategy: Strategy, start_indices: Tensor, step_count: int
) -> Tensor:
    step, rows = market.reset_at(start_indices, step_count), []
    for step_index in range(step_count):
        order = strategy(step, step_index)
        fill = market.execute_bar(step.state, order)
        rows.append(_stack_columns(record_bar(market, step.state, order, fill)))
        step = fill.step
    return torch.stack(rows, 1).flatten(0, 1)


def _stack_columns(record: dict[str, Tensor]) -> Tensor:
    return torch.stack([record[column] for column in _COLUMNS], 1)


def _create_frame(market: Market, rows: Tensor) -> pd.DataFrame:
    closes = market.prices["close"].iloc[:-1]
    ledger = pd.DataFrame(rows.numpy() + 0.0, closes.index, _COLUMNS)  # no negative zero
    ledger.insert(0, "close", closes)
    return stop_at_bankruptcy(ledger)
