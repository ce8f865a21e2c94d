"""The studentised bootstrap of a sum, and the Bayesian bootstrap of a distribution."""

import math

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

type Array = NDArray[np.float64]

_UNMERGED_COUNT = 16


def compute_sum_margins(sample: Array) -> tuple[float, float]:
    """Return the margins of the 95% interval below and above the sum of `sample`, `[n]`."""
    count, std = len(sample), float(sample.std(ddof=1))
    resamples = np.random.default_rng(0).choice(sample, (2000, count))
    # A sample of mostly equal values gives resamples with zero variance.
    stds = resamples.std(1, ddof=1).clip(min=std / 10 or 1)
    scores = (resamples.mean(1) - sample.mean()) / stds * math.sqrt(count)
    # Never narrower than Student's interval: resamples contain no value beyond the sample's range.
    factors = (np.quantile(scores, [0.975, 0.025]) * [1, -1]).clip(min=stdtrit(count - 1, 0.975))
    return tuple((factors * std * math.sqrt(count)).tolist())


def sample_bayesian_bootstrap(
    values: Array, draw_count: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Draw an independent standard exponential weight for each of `values`, sorted, `[n]`.

    Neighbouring values are merged into about 3√n bins, each as wide as the standard error of
    its quantile, so the cost is sublinear. The extreme values keep bins of their own.

    Returns:
        The mean of each bin, `[bins]`, and its total weight in each draw, `[draws, bins]`.
    """
    edges = compute_bin_edges(len(values))
    weights = rng.standard_gamma(np.diff(edges), (draw_count, len(edges) - 1))
    return compute_bin_means(values, edges), weights


def compute_bin_edges(count: int) -> NDArray[np.int64]:
    """Return indices from 0 to `count`, evenly spaced on the variance-stabilising arcsine scale."""
    angles = np.linspace(0, math.pi / 2, 3 * math.isqrt(count))
    ends = np.arange(min(count, _UNMERGED_COUNT) + 1)
    inner = (count * np.sin(angles) ** 2).round().astype(np.int64)
    return np.unique(np.concatenate([ends, inner, count - ends]))


def compute_bin_means(values: Array, edges: NDArray[np.int64]) -> Array:
    """Average sorted `values` between consecutive indices `edges`, which run from 0 to n."""
    means: Array = np.add.reduceat(values, edges[:-1]) / np.diff(edges)
    # The clip undoes rounding errors, so that ties stay exact and the means stay sorted.
    return means.clip(values[edges[:-1]], values[edges[1:] - 1])
