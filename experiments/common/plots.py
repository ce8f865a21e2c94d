"""The plot style shared by the studies."""

from typing import Any

from cycler import cycler
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from experiments.common.intervals import compute_mean_interval

# The Okabe-Ito colour-blind-safe palette. C0 is cptrl, and C1 the baseline.
_COLORS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#666666"]
STYLE: Any = {
    "axes.prop_cycle": cycler(color=_COLORS),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "figure.constrained_layout.use": True,
    "font.size": 10,
    "image.cmap": "cividis",
    "legend.fontsize": 9,
    "legend.frameon": False,
    "savefig.dpi": 100,
}
EXACT_STYLE: Any = {"color": "black", "linestyle": "--", "linewidth": 1}
"""The line style of exact values, as opposed to learned ones."""
_WIDTH_INCHES = 11


def create_subplots(
    rows: int, columns: int, height: float = 3.3, **options: Any
) -> tuple[Figure, Any]:
    """Return a figure of the standard width, `height` inches per row, and its axes."""
    figure = Figure(figsize=(_WIDTH_INCHES, rows * height))
    return figure, figure.subplots(rows, columns, **options)


def plot_mean_band(axes: Axes, x: ArrayLike, values: ArrayLike, **style: Any) -> None:
    """Plot the mean of `values`, `[points, seeds]`, with a band for its 95% interval."""
    mean, low, high = compute_mean_interval(values)
    (mean_line,) = axes.plot(x, mean, **style)
    axes.fill_between(x, low, high, color=mean_line.get_color(), alpha=0.2, linewidth=0)


def plot_mean_errorbars(axes: Axes, x: ArrayLike, values: ArrayLike, **style: Any) -> None:
    """Plot the mean of `values`, `[points, seeds]`, with error bars for its 95% interval."""
    mean, _, high = compute_mean_interval(values)
    axes.errorbar(x, mean, high - mean, **{"fmt": "o", "markersize": 4, "capsize": 2, **style})
