"""Result tables of the attitudes study. Returns are in log percent per period."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

import cptrl
from experiments.common.intervals import FloatArray, Interval, compute_mean_interval
from experiments.common.study import Study
from experiments.common.tables import Row

SPANS = ("in sample", "out of sample")
SIDES = {"short": -1, "flat": 0, "long": 1}


class PeriodResults(NamedTuple):
    """The complete, consecutive periods of one span."""

    log_returns: FloatArray
    """`[periods]`, net of fees."""
    targets: FloatArray
    """`[periods, bars]`."""

    @classmethod
    def from_ledger(cls, ledger: pd.DataFrame, horizon: int) -> Self:
        complete = ledger[["log_return", "target"]][: len(ledger) // horizon * horizon]
        log_returns, targets = complete.to_numpy().T.reshape(2, -1, horizon)
        return cls(log_returns.sum(1), targets)


class Run(NamedTuple):
    span_results: list[PeriodResults]
    """For each of `SPANS`."""
    steps: int = 0
    seconds: float = 0.0
    edge: bool | None = None
    """Whether the out-of-sample edge is significant. None for the baselines."""


AgentRuns = dict[str, dict[str, list[Run]]]
"""Each seed's run, by market and agent."""


def stack_returns(runs: list[Run], span: int) -> FloatArray:
    """Return the log returns of `SPANS[span]` in percent, `[seeds, periods]`."""
    return 100 * np.array([run.span_results[span].log_returns for run in runs])


def compute_period_interval(runs: list[Run]) -> Interval:
    """Return the out-of-sample mean with an interval over periods.

    All seeds trade the same prices, so an interval over seeds omits their sampling error.
    """
    return compute_mean_interval(stack_returns(runs, 1).mean(0))


def compute_exposure(runs: list[Run]) -> dict[str, float]:
    """Return the percentage of out-of-sample bars on each of `SIDES`."""
    targets = np.array([run.span_results[1].targets for run in runs])
    return {name: 100 * float((targets == side).mean()) for name, side in SIDES.items()}


def add_returns(study: Study, agent_runs: AgentRuns) -> None:
    """Add each agent's mean return in each span to `study.results`."""
    for market, agent, runs in _iterate_agents(agent_runs):
        for span, name in enumerate(SPANS):
            means = stack_returns(runs, span).mean(1)
            study.add_result(f"{market}, {agent}: % a period {name}", means)
        _, low, high = map(float, compute_period_interval(runs))
        study.results[-1] |= {"over periods from": low, "over periods to": high}


def summarize_agents(agent_runs: AgentRuns) -> list[Row]:
    return [
        {
            "market": market,
            "agent": agent,
            "steps": round(np.median([run.steps for run in runs])),
            "seconds": float(np.median([run.seconds for run in runs])),
            **{f"% {side}": percent for side, percent in compute_exposure(runs).items()},
            "seeds with an edge": None if runs[0].edge is None else sum(bool(x.edge) for x in runs),
        }
        for market, agent, runs in _iterate_agents(agent_runs)
    ]


def compute_scores(
    agent_runs: AgentRuns, preferences: Mapping[str, cptrl.Preference]
) -> pd.DataFrame:
    """Return certainty equivalents under every preference, averaged over seeds. Cash scores 0."""
    return pd.DataFrame(
        {"market": market, "span": name, "agent": agent}
        | {
            attitude: 100 * x.certainty_equivalent(stack_returns(runs, span) / 100).mean().item()
            for attitude, x in preferences.items()
        }
        for span, name in enumerate(SPANS)
        for market, agent, runs in _iterate_agents(agent_runs)
    )


def list_periods(agent_runs: AgentRuns, seeds: range) -> list[Row]:
    return [
        {"market": market, "span": span, "agent": agent, "seed": seed, "period": period}
        | {"% log return": 100 * log_returns, "mean target": targets.mean()}
        for market, agent, runs in _iterate_agents(agent_runs)
        for seed, run in zip(seeds, runs, strict=False)  # buy-and-hold has one run
        for span, result in zip(SPANS, run.span_results, strict=True)
        for period, (log_returns, targets) in enumerate(zip(*result, strict=True))
    ]


def _iterate_agents(agent_runs: AgentRuns) -> Iterator[tuple[str, str, list[Run]]]:
    return ((market, *item) for market, agents in agent_runs.items() for item in agents.items())
