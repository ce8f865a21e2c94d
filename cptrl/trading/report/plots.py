"""The report's plots, as SVG data URIs. None contains user-supplied text."""

import base64
import io
import math
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib import dates, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from cptrl.ranking import RankedBranch
from cptrl.trading.evaluation.backtests import Backtest
from cptrl.trading.evaluation.ledger import compute_episode_outcomes
from cptrl.trading.evaluation.metrics import compute_drawdown, compute_equity
from cptrl.weighting import apply_with_exact_endpoints

_BLUE, _ORANGE, _GREEN, _RED, _GREY = "#1d5fbf", "#e08a1e", "#2a9d78", "#c8453b", "#6b7280"
_COLOURS = {"cash": "#111827", "holding": _ORANGE, "best constant": _GREY, "trend": _GREEN}
_COLOURS |= {"neutral": "#9b59b6", "markov": "#d6669b"}
_MAX_POINTS = 800


def plot_equity(test: Backtest, seeds: list[Backtest]) -> str:
    """Plot wealth and drawdown of the agent and its baselines, and each seed's wealth."""
    figure, (top, bottom) = _create_panels(4.8, wealth=2.2, drawdown=1)
    times = _get_times(test)
    for index, seed in enumerate(seeds):
        curve = _downsample(times, compute_equity(seed.ledger))
        top.plot(
            *curve, color=_BLUE, alpha=0.25, linewidth=0.8, label="_" if index else "each seed"
        )
    for name, ledger in {"agent": test.ledger, **test.baselines}.items():
        if name == "best constant" and test.segments[0].trader.best_constant in (0, 1):
            continue  # it would hide cash or holding
        style: dict[str, Any] = {"color": _COLOURS.get(name, _BLUE), "linewidth": 0.9}
        if name == "agent":
            style |= {"linewidth": 1.7, "zorder": 3}
        top.plot(*_downsample(times, compute_equity(ledger)), label=name, **style)
        bottom.plot(*_downsample(times, compute_drawdown(ledger)), **style)
    for segment in test.segments[1:]:
        top.axvline(times[segment.start_index], color=_GREY, linewidth=0.7, linestyle=":")
    low, high = top.dataLim.intervaly
    if high > 8 * low > 0:
        top.set_yscale("log")
        top.minorticks_off()
        top.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if high < 500 * low else (1,)))
    top.yaxis.set_major_formatter("{x:g}")
    top.legend(frameon=False, ncols=8, loc="lower left", bbox_to_anchor=(0, 1), borderpad=0)
    bottom.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    return _encode_time_plot(figure, bottom)


def plot_positions(test: Backtest) -> str:
    """Plot the close above the agent's position."""
    figure, (top, bottom) = _create_panels(3.8, close=1.6, position=1)
    times, positions = _get_times(test), test.ledger["position"].to_numpy()
    top.plot(*_downsample(times, test.market.prices["close"].to_numpy()), color="#111827", lw=0.9)
    groups = np.arange(len(positions)) * min(len(positions), _MAX_POINTS // 2) // len(positions)
    edges = np.append(times[:-1][np.diff(groups, prepend=-1) > 0], times[-1])
    for side, colour in ((positions.clip(min=0), _GREEN), (positions.clip(max=0), _RED)):
        means = np.bincount(groups, side) / np.bincount(groups)
        bottom.stairs(means, dates.date2num(edges), fill=True, color=colour)  # type: ignore[no-untyped-call]
    limit = 1.1 * max(0.1, *map(abs, test.market.settings.positions))
    bottom.set_ylim(min(-limit, bottom.get_ylim()[0]), limit)
    return _encode_time_plot(figure, bottom)


def plot_outcomes(test: Backtest) -> str:
    """Plot histograms of episode outcomes, by frequency and by decision weight."""
    figure = Figure(figsize=(9.6, 2.9), layout="none")  # type: ignore[arg-type]
    figure.subplots_adjust(0.08, 0.17, 0.99, 0.84, wspace=0.06)
    baseline = "cash" if test.market.settings.reference == "holding" else "holding"
    rankings = {
        name: test.preference.rank(_compute_finite_outcomes(test, ledger))
        for name, ledger in (("agent", test.ledger), (baseline, test.baselines[baseline]))
    }
    pooled = torch.cat([ranking.outcomes for ranking in rankings.values()]).numpy()
    edges = np.histogram_bin_edges(pooled, int(np.clip(2 * np.sqrt(len(pooled)), 9, 41)))
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    unit = "money" if test.market.settings.capital else "log return"
    for axes, (name, ranking) in zip(panels, rankings.items(), strict=True):
        gains, losses = map(_compute_decision_weights, (ranking.gains, ranking.losses))
        weights = gains.where(ranking.utilities >= 0, losses.flip(0)).numpy()
        outcomes, frequencies = ranking.outcomes.numpy(), np.full(len(weights), 1 / len(weights))
        axes.hist(
            [outcomes, outcomes],
            edges,
            weights=[frequencies, weights],
            color=["#b9c0cc", _COLOURS.get(name, _BLUE)],
            label=["fraction of periods", "decision weight"],
        )
        _style_axes(axes, xlabel=f"outcome of a period, in {unit}")
        axes.yaxis.set_major_formatter(ticker.PercentFormatter(1, 0))
        axes.set_title(name, loc="left", fontsize=11)
        axes.legend(frameon=False, ncols=2, loc="lower right", bbox_to_anchor=(1, 1), borderpad=0)
    return _encode_data_uri(figure)


def _compute_finite_outcomes(test: Backtest, ledger: pd.DataFrame) -> torch.Tensor:
    """Return the episode outcomes, with a bankruptcy's -inf at or below ln(`ruin_floor`)."""
    outcomes = compute_episode_outcomes(test.market, ledger)
    floor = math.log(test.market.settings.ruin_floor)
    return outcomes.nan_to_num(neginf=min(floor, outcomes.nan_to_num(neginf=0).min().item()))


def _compute_decision_weights(branch: RankedBranch) -> torch.Tensor:
    """w(P(at least as extreme)) - w(P(more extreme)), for each ranked outcome."""
    probabilities = torch.nn.functional.pad(branch.tail_probabilities, (0, 1))
    return -apply_with_exact_endpoints(branch.weight, probabilities).diff()


def _get_times(test: Backtest) -> NDArray[Any]:
    return test.market.prices.index.to_numpy("datetime64[us]")


def _downsample(times: NDArray[Any], values: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Downsample a curve, keeping its endpoints and each group's extrema."""
    groups = pd.Series(values).groupby(np.arange(len(values)) * (_MAX_POINTS // 2) // len(values))
    indices = np.unique([0, len(values) - 1, *groups.idxmin(), *groups.idxmax()])
    return times[indices], values[indices]


def _create_panels(height: float, **height_ratios: float) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(9.6, height), layout="none")  # type: ignore[arg-type]
    figure.subplots_adjust(0.08, 0.45 / height, 0.99, 1 - 0.35 / height, hspace=0.1)
    panels = figure.subplots(2, sharex=True, height_ratios=list(height_ratios.values()))
    return figure, [_style_axes(x, ylabel=y) for x, y in zip(panels, height_ratios, strict=True)]


def _style_axes(axes: Axes, **properties: Any) -> Axes:
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(length=0, labelcolor="#374151", which="both")
    axes.grid(axis="y", color="#e5e7eb")
    axes.set(axisbelow=True, xmargin=0.01, **properties)
    return axes


def _encode_time_plot(figure: Figure, axes: Axes) -> str:
    locator = axes.xaxis.get_major_locator()
    axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]
    return _encode_data_uri(figure)


def _encode_data_uri(figure: Figure) -> str:
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
