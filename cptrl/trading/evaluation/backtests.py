"""Backtests of an agent and its baselines, on the same bars and costs."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from cptrl.errors import InputError
from cptrl.preference import Preference
from cptrl.tables.reader import Source
from cptrl.trading.evaluation.ledger import (
    compute_episode_outcomes,
    find_bankruptcy,
    simulate_constant_position,
    simulate_strategy,
    stop_at_bankruptcy,
)
from cptrl.trading.evaluation.metrics import compute_equity, compute_metrics, replace_non_finite
from cptrl.trading.evaluation.significance import (
    DifferenceEstimate,
    SignificanceResult,
    assess_significance,
    estimate_value_difference,
)
from cptrl.trading.evaluation.strategies import create_trend_strategy
from cptrl.trading.prices.bars import find_bar_index, get_time_range
from cptrl.trading.prices.settings import ReadSettings
from cptrl.trading.simulator.market import Market
from cptrl.trading.simulator.market_data import validate_bar_count
from cptrl.trading.trader import Trader, TraderSource, resolve_trader

# Each is a cost multiplier and an extra delay in bars.
_COST_SCENARIOS = {"no costs": (0.0, 0), "double costs": (2.0, 0), "one bar late": (1.0, 1)}
_NO_EDGE = "No edge shown"


class BacktestSegment(NamedTuple):
    """A trader, and the index of the first bar that it trades."""

    trader: Trader
    start_index: int = 0


@dataclass(eq=False)
class Backtest:
    """The results of `segments` trading `market` in sequence. Each is computed on first access."""

    market: Market
    segments: Sequence[BacktestSegment]
    name: str = "prices"
    notes: Sequence[str] = ()
    """The price reader's notes."""
    extra_baselines: dict[str, pd.DataFrame] = field(default_factory=dict)
    """Ledgers of additional baselines, by name."""

    def __post_init__(self) -> None:
        validate_bar_count(len(self.market.prices), self.market.horizon)

    @property
    def preference(self) -> Preference:
        """The preference that every ledger is valued under."""
        return self.segments[0].trader.preference

    @cached_property
    def ledger(self) -> pd.DataFrame:
        """The agent's ledger, one row for each decision."""
        return self._simulate_segments(self.market)

    @cached_property
    def baselines(self) -> dict[str, pd.DataFrame]:
        """The ledger of each baseline, by name."""
        best_constant = self.segments[0].trader.best_constant
        positions = {"cash": 0.0, "holding": 1.0}
        if best_constant != "unknown":
            positions["best constant"] = best_constant
        ledgers = {
            name: simulate_constant_position(self.market, x) for name, x in positions.items()
        }
        ledgers["trend"] = simulate_strategy(self.market, create_trend_strategy(self.market))
        return ledgers | self.extra_baselines

    @cached_property
    def variants(self) -> dict[str, pd.DataFrame]:
        """The agent's ledger with argmax actions, and under each cost scenario."""
        return {"argmax": self._simulate_segments(self.market, deterministic=True)} | {
            name: self._simulate_segments(self.market.with_cost_scenario(*scenario))
            for name, scenario in _COST_SCENARIOS.items()
        }

    @cached_property
    def verdict(self) -> SignificanceResult:
        """Whether the agent's excess return is statistically significant, out of sample."""
        if (index := find_bankruptcy(self.ledger)) is not None:
            reason = (
                f"The account lost all its wealth at {self.market.prices.index[index + 1]} and"
                f" stopped trading, with a return of {compute_equity(self.ledger)[-1] - 1:.1%}."
            )
            differences = dict.fromkeys(("cash", "same exposure"), DifferenceEstimate(-math.inf))
            return SignificanceResult(False, _NO_EDGE, reason, differences)
        verdict = assess_significance(self.market, self.ledger)
        for trader, start, end in self._list_segments():
            time_range = get_time_range(self.market.prices[start : end + 1])
            if problem := trader.check_out_of_sample(time_range):
                return verdict._replace(edge=False, headline=_NO_EDGE, reason=problem)
        return verdict

    @cached_property
    def value_differences(self) -> dict[str, DifferenceEstimate]:
        """CPT value less that of cash and of buy-and-hold. It can be positive without skill."""
        is_finite = compute_episode_outcomes(self.market, self.ledger).isfinite().all()
        return {
            name: estimate_value_difference(
                self.market, self.ledger, self.baselines[name], self.preference
            )
            if is_finite
            else DifferenceEstimate(-math.inf)
            for name in ("cash", "holding")
        }

    @cached_property
    def metrics(self) -> dict[str, Any]:
        """All results, JSON-serialisable: the `test` entry of a run's metrics.json."""
        return self.summarize_metrics() | {
            "edge": self.verdict.edge,
            "verdict": f"{self.verdict.headline}. {self.verdict.reason}",
            "log_return_lead": _serialize_differences(self.verdict.leads),
            "cpt_value_lead": _serialize_differences(self.value_differences),
            "variants": {name: self.compute_metrics(x) for name, x in self.variants.items()},
        }

    def summarize_metrics(self) -> dict[str, Any]:
        """Return the time range, and the metrics of the agent and its baselines."""
        times = self.market.prices.index
        return {
            **{"start": times[0].isoformat(), "end": times[-1].isoformat(), "bars": len(times)},
            "periods": len(self.ledger) // self.market.horizon,
            **self.compute_metrics(self.ledger),
            "baselines": {name: self.compute_metrics(x) for name, x in self.baselines.items()},
        }

    def compute_metrics(self, ledger: pd.DataFrame) -> dict[str, float | None]:
        """Return the metrics of a ledger on this market, under this preference."""
        return compute_metrics(self.market, ledger, self.preference)

    def _simulate_segments(self, market: Market, deterministic: bool = False) -> pd.DataFrame:
        ledgers = (
            trader.simulate_ledger(market.between(start, end + 1), deterministic)
            for trader, start, end in self._list_segments()
        )
        return stop_at_bankruptcy(pd.concat(ledgers))

    def _list_segments(self) -> list[tuple[Trader, int, int]]:
        """Return each trader with its first and last bar. Consecutive segments share a bar."""
        ends = [*(x.start_index for x in self.segments[1:]), len(self.market.prices) - 1]
        return [
            (*x, end) for x, end in zip(self.segments, ends, strict=True) if x.start_index < end
        ]


def _serialize_differences(differences: dict[str, DifferenceEstimate]) -> dict[str, Any]:
    return {name: replace_non_finite(x._asdict()) for name, x in differences.items()}


def backtest(
    run: TraderSource,
    prices: Source | Market,
    *,
    start: str | None = None,
    end: str | None = None,
    reading: ReadSettings | None = None,
) -> Backtest:
    """Backtest an agent and its baselines.

    Args:
        run: A run directory, a `Trader`, or an agent whose environment is a `Market`.
        prices: A price file or DataFrame, traded under the agent's settings; or a `Market`,
            which keeps its own costs and delay.
        start: ISO 8601 time of the first bar, inclusive. Features still use earlier bars.
        end: ISO 8601 time of the last bar, exclusive.
        reading: Reader options that override those of the run.

    Returns:
        The results, each computed on first access.
    """
    trader, notes = resolve_trader(run), tuple[str, ...]()
    if isinstance(prices, Market):
        market = prices
        trader.read_prices(market.prices)
        if not trader.is_compatible(market):
            raise InputError(
                "The market's features, positions, horizon, reference and capital must be the"
                " agent's. Pass market.prices instead."
            )
    else:
        inspection = trader.read_prices(prices, reading)
        market, notes = Market(inspection.prices, trader.settings), inspection.notes
    first = find_bar_index(market.prices, start) if start else 0
    stop = find_bar_index(market.prices, end) if end else len(market.prices)
    name = Path(prices).name if isinstance(prices, str | os.PathLike) else "prices"
    return Backtest(market.between(first, stop).cpu(), [BacktestSegment(trader)], name, notes)
