"""The CPT value as a function of the outcomes' probabilities, and its smoothed gradient.

Optima often lie on a weighting's kinks, jumps or infinite derivatives. Searches therefore take
directions from a smoothed value, and compare candidates by the exact value.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor

from cptrl.preference import Preference
from cptrl.tabular.exact.unrolled_mdp import Array
from cptrl.weighting import apply_with_exact_endpoints


class Smoothing(NamedTuple):
    """A spline approximation of the weightings, with knots uniform in log((p + δ) / (1 - p + δ)).

    Knots in log odds resolve rare outcomes, which inverse-S weightings overweight without bound.
    Each field is a number, or has one entry per lottery.
    """

    spacing: Array | float
    floor: Array | float
    """δ, the scale of the step over which a derivative at probability 0 or 1 is taken."""


class Objective:
    """The CPT value of lotteries `[outcomes, ...]` over fixed, sorted outcomes."""

    def __init__(self, preference: Preference, outcomes: Tensor) -> None:
        ranking = preference.rank(outcomes)
        self.utilities: Array = ranking.utilities.numpy()
        # Each branch lists its outcomes from the most extreme, so tails are cumulative sums.
        self._branches = []
        for order, branch in ((-1, ranking.gains), (1, ranking.losses)):
            gaps = np.trim_zeros(branch.compute_gaps().numpy()[::-1], "b")
            self._branches.append((order, -order * gaps, branch.weight))

    def compute_values(self, lotteries: Array) -> Array:
        """Return the exact value of each lottery, `[...]`."""
        values = np.zeros(lotteries.shape[1:])
        for order, gaps, weighting in self._branches:
            tails = _compute_tails(lotteries[::order], len(gaps))
            values += np.einsum("i,i...", gaps, _apply_weighting(weighting, tails))
        return values

    def compute_gradients(self, lotteries: Array, smoothing: Smoothing) -> tuple[Array, Array]:
        """Return the smoothed values of `lotteries`, and their gradients: φ, up to a constant."""
        values, gradients = np.zeros(lotteries.shape[1:]), np.zeros(lotteries.shape)
        for order, gaps, weighting in self._branches:
            tails = _compute_tails(lotteries[::order], len(gaps))
            weights, derivatives = _evaluate_spline(weighting, tails, smoothing)
            values += np.einsum("i,i...", gaps, weights)
            increments = (derivatives.T * gaps).T
            gradients[::order][: len(gaps)] = increments[::-1].cumsum(0)[::-1]
        return values, gradients


def _compute_tails(lotteries: Array, count: int) -> Array:
    cumulative = lotteries.cumsum(0)
    tails: Array = cumulative[:count] / cumulative[-1]
    return tails


def _apply_weighting(weighting: Callable[[Tensor], Tensor], probabilities: Array) -> Array:
    return apply_with_exact_endpoints(weighting, torch.from_numpy(probabilities)).numpy()


def _evaluate_spline(
    weighting: Callable[[Tensor], Tensor], p: Array, smoothing: Smoothing
) -> tuple[Array, Array]:
    """A quadratic B-spline on `weighting`, and its finite, continuous derivative, at `p`."""
    spacing, floor = smoothing
    position = np.log((p + floor) / (1 - p + floor)) / spacing
    nearest = position.round()
    knots = expit(np.add.outer([-1, 0, 1], nearest) * spacing) * (1 + 2 * floor) - floor
    # Outside [0, 1], the weighting is reflected through its end point.
    clipped = knots.clip(0, 1)
    heights = _apply_weighting(weighting, 2 * clipped - knots)
    heights = np.where(knots == clipped, heights, 2 * clipped - heights)
    # A small identity component gives a gradient to outcomes of zero decision weight.
    left, center, right = heights + 1e-4 * spacing * (knots - heights)
    offset, slope, curvature = position - nearest, (right - left) / 2, right - 2 * center + left
    values = center + offset * slope + (offset**2 / 2 + 1 / 8) * curvature
    jacobian = (1 / (p + floor) + 1 / (1 - p + floor)) / spacing
    return values, (slope + offset * curvature) * jacobian
