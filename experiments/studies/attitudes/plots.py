"""The plots of the attitudes study, with one row per market."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from experiments.common import plots
from experiments.common.intervals import compute_mean_interval
from experiments.studies.attitudes import results
from experiments.studies.attitudes.results import SPANS, AgentRuns, Run

_SIDE_COLORS = {"short": "C3", "flat": "0.88", "long": "C2"}
_BASELINE_COLORS = {"PPO": "C1", "holding": "black"}
_SPAN_STYLES = ((-0.18, 0.35), (0.18, 1.0))  # each span's offset and opacity


def plot_behavior(agent_runs: AgentRuns) -> Figure:
    figure, rows = plots.create_subplots(len(agent_runs), 3, 3.6, squeeze=False, sharey=True)
    for (market, agents), (sides, quantiles, means) in zip(agent_runs.items(), rows, strict=True):
        for index, (agent, runs) in enumerate(agents.items()):
            _plot_exposure(sides, index, runs)
            _plot_returns(quantiles, means, index, runs, _BASELINE_COLORS.get(agent, "C0"))
        sides.set_yticks(range(len(agents)), agents)
        sides.set_ylim(len(agents) - 0.5, -1.4)
        sides.set(title="Exposure out of sample", xlabel="bars (%)", ylabel=market, xlim=(0, 100))
        quantiles.set(title="Periods: 5% to 95%, and quartiles", xlabel="log return a period (%)")
        means.set(title="Mean: 95% by seed (thick), by period", xlabel="log return a period (%)")
        for axes in (quantiles, means):
            axes.axvline(0, ymax=0.9, **plots.EXACT_STYLE)
        for axes in (sides, quantiles, means):
            axes.legend(loc="upper left", ncols=3, borderaxespad=0, columnspacing=1)
    return figure


def plot_scores(scores: pd.DataFrame) -> Figure:
    markets = scores.set_index("agent").groupby("market", sort=False)
    figure, rows = plots.create_subplots(len(markets), 2, 3.6, squeeze=False, sharey=True)
    figure.suptitle("Certainty equivalent (log % a period). Cash is 0; a column's best is bold")
    for (market, market_scores), row in zip(markets, rows, strict=True):
        for span, axes in zip(SPANS, row, strict=True):
            _plot_score_matrix(
                axes, market_scores[market_scores["span"] == span].select_dtypes("number")
            )
            axes.set(title=f"{market}, {span}", xlabel="scored under")
        row[0].set_ylabel("agent")
    return figure


def _plot_exposure(axes: Axes, index: int, runs: list[Run]) -> None:
    left = 0.0
    for side, percent in results.compute_exposure(runs).items():
        axes.barh(
            index, percent, 0.7, left, color=_SIDE_COLORS[side], label=None if index else side
        )
        left += percent


def _plot_returns(quantiles: Axes, means: Axes, index: int, runs: list[Run], color: str) -> None:
    for span, (offset, alpha) in enumerate(_SPAN_STYLES):
        returns = results.stack_returns(runs, span)
        y, label = index + offset, "" if index else SPANS[span]
        bottom, lower, median, upper, top = np.percentile(returns, [5, 25, 50, 75, 95])
        quantiles.hlines(y, bottom, top, color, alpha=alpha, lw=1)
        quantiles.hlines(y, lower, upper, color, alpha=alpha, lw=5, label=label)
        quantiles.plot(median, y, "o", color="white", markeredgecolor=color, markersize=4, zorder=3)
        mean, low, high = compute_mean_interval(returns.mean(1))
        means.hlines(y, low, high, color, alpha=alpha, lw=3.5)
        means.plot(mean, y, "o", color=color, alpha=alpha, markersize=5, label=label)
    _, low, high = results.compute_period_interval(runs)
    means.plot([low, high], [y, y], "|-", color=color, lw=1, markersize=9)


def _plot_score_matrix(axes: Axes, scores: pd.DataFrame) -> None:
    values = scores.to_numpy()
    color_limit = 1.6 * np.abs(values).max()  # pale enough for black text
    axes.imshow(values, cmap="RdBu", vmin=-color_limit, vmax=color_limit, aspect="auto")
    for (row, column), value in np.ndenumerate(values):
        weight = "bold" if value == values[:, column].max() else "normal"
        axes.text(column, row, f"{value:z.2f}", ha="center", va="center", size=9, weight=weight)
    axes.set_yticks(range(len(scores)), scores.index)
    names = [name.replace(" ", "\n", 1) for name in scores.columns]
    axes.set_xticks(range(len(names)), names, size=8)
