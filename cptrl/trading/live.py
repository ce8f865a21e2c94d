"""Live decisions for the newest bar. No orders are placed."""

import hashlib
import json
import math
import os
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from cptrl.errors import InputError
from cptrl.storage import files, migrations
from cptrl.tables.reader import Source
from cptrl.trading import live_bars
from cptrl.trading.evaluation.ledger import record_bar
from cptrl.trading.evaluation.strategies import PolicyStrategy
from cptrl.trading.features.indicators import FEATURE_WINDOW
from cptrl.trading.prices.anomalies import find_jumps
from cptrl.trading.prices.bars import get_timestamps_us
from cptrl.trading.prices.settings import ReadSettings
from cptrl.trading.simulator.market import Account, Market
from cptrl.trading.trader import TraderSource, resolve_trader
from cptrl.utils.formatting import format_count

_LOCK_TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class Decision:
    """The agent's decision for one bar. Positions are fractions of wealth in the asset."""

    time: str
    close: float
    target: float
    """The position to hold, from `delay` bars after this one."""
    probabilities: dict[str, float]
    """Of each position; for continuous positions, the `mean` and `spread` of the Gaussian."""
    position: float
    """The position at this close, if the decisions of all earlier bars were executed."""
    trade: float
    """The change of position to make at this close: positive to buy, negative to sell."""
    period_bar: int
    """Bars elapsed in this period."""
    period_log_return: float | None
    """Net of costs. None once the account has no wealth left."""
    notes: list[str]


class _LiveState(NamedTuple):
    """The stored state, from which the hidden state, position and return are replayed."""

    bars: pd.DataFrame
    """The bars of `targets`, preceded by the features' look-back window."""
    targets: list[float]
    """One for each bar of this period. At its first bar, the previous period's come first."""
    decision: dict[str, Any]


class LiveTrader:
    """Makes one decision for each new bar, with the same code as a backtest.

    Args:
        run: A run directory, a `Trader`, or an agent whose environment is a `Market`.
        state: A JSON file that keeps the state between processes. If None, it stays in memory.
    """

    def __init__(self, run: TraderSource, state: str | os.PathLike[str] | None = None) -> None:
        self.trader, self.state = resolve_trader(run), None if state is None else Path(state)
        identity = migrations.select_fingerprint_fields(self.trader.get_config())
        digest = hashlib.sha256(json.dumps(identity).encode())
        for tensor in self.trader.policy.state_dict().values():
            digest.update(tensor.numpy().tobytes())
        self._fingerprint = digest.hexdigest()
        self._memory_state: _LiveState | None = None

    def act(self, prices: Source, reading: ReadSettings | None = None) -> Decision:
        """Return the decision for the last bar of `prices`. A revised bar is decided again.

        Args:
            prices: The whole history, or any part of it that ends with the newest bar.
            reading: Reader options that override those of the run.
        """
        inspection = self.trader.read_prices(prices, reading)
        bar_length = pd.Timedelta(seconds=self.trader.bar_seconds)
        bars = inspection.prices.set_axis(
            pd.to_datetime(get_timestamps_us(inspection.prices), unit="us")
        )
        with files.acquire_lock(self.state, _LOCK_TIMEOUT_SECONDS) if self.state else nullcontext():
            state = self._load_state()
            if state and bar_length >= pd.Timedelta(hours=23):
                stored_bars, bars = live_bars.align_daily_times(state.bars, bars)
                state = state._replace(bars=stored_bars)
            bars, notes = live_bars.merge_bars(state.bars if state else None, bars, bar_length)
            time = bars.index[-1].tz_localize(inspection.prices.index[-1].tz)
            decision = self._update_state(state, bars, time, notes)
        # These notes describe one call, so they are not stored.
        notes = [x for x in inspection.notes if x.kind == "dropped_rows"] + decision.notes
        notes += live_bars.check_staleness(bars, bar_length)
        return replace(decision, notes=list(dict.fromkeys(map(str, notes))))

    def _update_state(
        self, state: _LiveState | None, bars: pd.DataFrame, time: pd.Timestamp, notes: list[str]
    ) -> Decision:
        targets, period_bar, is_bankrupt = list[float](), 0, False
        is_repeated = state is not None and state.bars.index[-1] == bars.index[-1]
        if state:
            # At a missed bar no decision was requested, so the previous target was kept.
            decided = pd.Series(state.targets, state.bars.index[-len(state.targets) :])
            filled = decided.reindex(bars.index[:-1]).ffill().dropna()
            current = filled.loc[state.bars.index[-1 - state.decision["period_bar"]] :]
            targets = (current if len(current) else filled).tolist()
            period_bar = len(current) if len(current) < self.trader.policy.horizon else 0
            if missed_count := len(current.index.difference(decided.index)):
                notes.append(f"Missed {format_count(missed_count, 'bar')}, and kept the position.")
            # Bankruptcy is final, unless the bar that caused it is being revised.
            is_bankrupt = state.decision["period_log_return"] is None
            is_bankrupt &= not (is_repeated and state.decision["position"])
        bars = bars.tail(FEATURE_WINDOW + len(targets))
        if len(bars) < FEATURE_WINDOW:
            notes.append(
                f"The features look back {FEATURE_WINDOW} bars, and there are only {len(bars)}."
            )
        notes += find_jumps(bars["close"])
        changes = _list_changes(state.bars, bars) if state and is_repeated else []
        # The action noise depends on the timestamp, which `align_daily_times` may have moved.
        stored_target = state.targets[-1] if state and is_repeated and not changes else None
        decision = self._compute_decision(
            bars, targets, period_bar, is_bankrupt, time, notes, stored_target
        )
        if state and is_repeated:
            if not changes:
                return replace(decision, notes=state.decision["notes"])
            decision.notes.insert(
                0, _describe_revision(changes, state.targets[-1], decision.target)
            )
        self._save_state(_LiveState(bars, [*targets, decision.target], asdict(decision)))
        return decision

    @torch.inference_mode()
    def _compute_decision(
        self,
        bars: pd.DataFrame,
        targets: list[float],
        period_bar: int,
        is_bankrupt: bool,
        time: pd.Timestamp,
        notes: list[str],
        stored_target: float | None,
    ) -> Decision:
        settings, policy = self.trader.settings, self.trader.policy
        market = Market(bars, replace(settings, check_leaks=False))
        strategy = PolicyStrategy(policy, market, self.trader.seed)
        newest_index, growth, position = torch.tensor([len(bars) - 1], device="cpu"), 1.0, 0.0
        # The replay is not closed at the horizon: the account holds its position until it trades.
        step = market.reset_at(newest_index - len(targets), len(targets) + 1)
        for index in range(len(targets)):
            if period_bar:
                strategy(step, index)
            # An order that would fill after the period was not placed.
            order = market.bar_data.new_tensor(
                [targets[min(index, policy.horizon - market.delay - 1)]]
            )
            fill = market.execute_bar(step.state, order)
            record = record_bar(market, step.state, order, fill)
            growth *= 1 + record["return"].item()
            step, position = fill.step, record["exposure"].item()
        if not period_bar:
            step = market.reset_at(newest_index)
        is_bankrupt |= growth <= 0
        account: Account = step.state
        sampled_target = strategy(step, period_bar).item()
        target = sampled_target if stored_target is None else stored_target
        due = account.pending_orders[0].item() if account.pending_orders else target
        trade = 0.0 if period_bar and due == account.target.item() else due - position
        if is_bankrupt or account.is_liquidated.item():
            target, trade = 0.0, -position
            notes.append(
                "The account has no wealth left and has stopped. To restart, use another --state."
                if is_bankrupt
                else "The account is liquidated until this period ends."
            )
        if period_bar + settings.delay >= policy.horizon:
            notes.append("Do not place this order: the period closes before it would fill.")
        names = (
            ["mean", "spread"] if settings.continuous else [f"{x:g}" for x in settings.positions]
        )
        probabilities = policy.head.get_parameters(strategy.action_parameters, None).flatten()
        return Decision(
            time=time.isoformat(),
            close=float(bars["close"].iloc[-1]),
            target=target + 0.0,  # no negative zero
            probabilities=dict(zip(names, probabilities.tolist(), strict=True)),
            position=position + 0.0,
            trade=trade + 0.0,
            period_bar=period_bar,
            period_log_return=None if is_bankrupt else math.log(growth) if period_bar else 0.0,
            notes=notes,
        )

    def _load_state(self) -> _LiveState | None:
        if self.state is None or not self.state.exists():
            return self._memory_state
        with files.open_versioned_json(self.state, "live") as content:
            if content.pop("checksum") != _compute_checksum(content):
                raise ValueError
            if content["trader"] != self._fingerprint:
                raise InputError("It belongs to another agent. Use another --state.")
            times = pd.to_datetime(content["times"], unit="us")
            bars = pd.DataFrame(content["bars"], times, self.trader.columns, dtype=float)
            return _LiveState(bars, content["targets"], content["decision"])

    def _save_state(self, state: _LiveState) -> None:
        if self.state is None:
            self._memory_state = state
            return
        content = {
            "trader": self._fingerprint,
            "decision": state.decision,
            "targets": state.targets,
            "times": get_timestamps_us(state.bars).tolist(),
            "bars": state.bars.to_numpy().tolist(),
        }
        content["checksum"] = _compute_checksum(content)
        files.write_versioned_json(self.state, "live", content)


def _compute_checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


def _list_changes(stored: pd.DataFrame, bars: pd.DataFrame) -> list[str]:
    """Describe each input that changed since the same bar was last decided."""
    is_changed = ~np.isclose(stored.reindex(bars.index), bars, rtol=1e-9, atol=0)
    changes = [
        f"{name} {stored[name].iloc[-1]:.10g} is now {bars[name].iloc[-1]:.10g}"
        for name in bars.columns[is_changed[-1]]
    ]
    if earlier_count := int(is_changed[:-1].any(1).sum()):
        changes.append(f"{format_count(earlier_count, 'earlier bar')} changed")
    return changes


def _describe_revision(changes: list[str], before: float, after: float) -> str:
    result = "is unchanged" if before == after else f"changed from {before:+.4g} to {after:+.4g}"
    return (
        f"Decided again on revised prices: {', '.join(changes)}. The target {result}. This"
        " replaces the earlier decision, so subtract any trade already made on this bar."
    )
