"""The generalised Pareto model of a sample's upper tail, with parameter uncertainty."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln, logsumexp, softmax

from cptrl.utils.bootstrap import Array

_SHAPE_GRID = np.linspace(-2, 3, 500)  # excludes 0, where the quantile formula divides by the shape


class ParetoTail(NamedTuple):
    """Posterior draws of a tail in which dQ / d(-ln p) = scale · (n p)^-shape, each `[draws, 1]`.

    Q(p) is the value that is exceeded with probability p, and n is the sample size.
    """

    shape: Array
    scale: Array

    def compute_excess(self, count: Array, depth: Array) -> Array:
        """Compute Q(p e^-depth) - Q(p) where n p = `count`."""
        growth = np.expm1(self.shape * depth) / self.shape
        return self.scale * count**-self.shape * growth


def sample_upper_tail(values: Array, draw_count: int, rng: np.random.Generator) -> ParetoTail:
    """Draw from the posterior of the tail, given about 3√n of the largest values.

    j times the gap below the j-th largest value is exponential with mean scale · j^-shape. The
    shape has a normal prior, and the logarithm of the scale a flat one.

    Args:
        values: The sample in increasing order, `[n]`. If it is constant, the scale is 0.
        draw_count: The number of posterior draws.
        rng: The source of randomness.
    """
    gaps = np.diff(values)[::-1]
    ranks = np.flatnonzero(gaps > 0) + 1
    if not len(ranks):
        return ParetoTail(np.full((draw_count, 1), -1.0), np.zeros((draw_count, 1)))
    # The tail ends at a positive gap, so that it never splits a group of ties.
    tail_size = min(3 * math.sqrt(len(values)), len(values) / 2)
    ranks = ranks[: np.searchsorted(ranks, tail_size) + 1]
    spacings = ranks * gaps[ranks - 1]
    # The smaller the tail, the more its shape is inferred from the whole sample's skewness.
    prior_mean = 0.05 + 4 * np.clip(_compute_l_skewness(values), 0, 0.5) / math.sqrt(tail_size)
    # A dominant gap separates two mixture components, and only the outer one is extrapolated.
    if 2 * spacings.max() > spacings.sum():
        stop = spacings.argmax() + 1
        ranks, spacings = ranks[:stop], spacings[:stop]
        if ranks[-1] > 1:  # the skewness is the mixture's; one repeated value suggests a bound
            prior_mean = -1.0 if len(ranks) == 1 else 0.05
    log_sums = logsumexp(np.log(spacings) + np.outer(_SHAPE_GRID, np.log(ranks)), axis=1)
    log_likelihood = _SHAPE_GRID * gammaln(ranks[-1] + 1) - ranks[-1] * log_sums
    # The prior widens with the sample, so that it stabilises small ones without biasing large ones.
    log_prior = -(((_SHAPE_GRID - prior_mean) / (0.1 * tail_size**0.25)) ** 2) / 2
    posterior = softmax(log_likelihood + log_prior)
    indices = rng.choice(len(_SHAPE_GRID), (draw_count, 1), p=posterior)
    precisions = rng.standard_gamma(ranks[-1], (draw_count, 1))
    return ParetoTail(_SHAPE_GRID[indices], np.exp(log_sums[indices]) / precisions)


def _compute_l_skewness(values: Array) -> float:
    """The ratio of the third to the second L-moment: 0 if symmetric, 1/3 if exponential."""
    fractions, gaps = np.arange(1, len(values)) / len(values), np.diff(values)
    return float(np.average(2 * fractions - 1, weights=gaps * fractions * (1 - fractions)))
