"""Confidence intervals for a CPT value, by a Bayesian bootstrap with extrapolated tails.

docs/intervals.md derives the method and gives its measured coverage.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from cptrl.preference import Preference
from cptrl.ranking import RankedBranch
from cptrl.utils.bootstrap import Array, compute_bin_means, sample_bayesian_bootstrap
from cptrl.utils.tails import sample_upper_tail

MIN_SAMPLE_SIZE = 8
UNBOUNDED = (-math.inf, math.inf)
_DRAW_COUNT = 1000
_CONSTANT_TOLERANCE = 1e-6  # relative; float32 rewards summed in another order differ by less
_TIE_TOLERANCE = 1e-5  # relative to the largest deviation from the median
_MAX_UTILITY_EXPONENT = 4
_SIGNS = np.array([-1, 1])
# The extrapolated tail is discretised in depth, -ln(probability / that of exceeding the sample).
_DEPTH_EDGES = 24 * np.linspace(0, 1, 25) ** 2
_DEPTHS = (_DEPTH_EDGES[1:] + _DEPTH_EDGES[:-1]) / 2
_DEPTH_PROBABILITIES = -np.diff(np.exp(-_DEPTH_EDGES))


class Interval(NamedTuple):
    """A 95% confidence interval. `open_reason` says why a bound is infinite, if one is."""

    low: float
    high: float
    open_reason: str | None = None


class SamplingModel(NamedTuple):
    """What is known about the source of a sample of returns, apart from the sample."""

    return_bounds: tuple[float, float] = UNBOUNDED
    """The smallest and largest possible return, each infinite if unknown."""
    rare_event_size: float = math.inf
    """How far one rare event moves a return towards a finite bound."""
    independent_count: int | None = None
    """If episodes are windows of historical data, the number of them that do not overlap."""


@torch.no_grad()
def estimate_value_interval(
    preference: Preference, returns: Array, model: SamplingModel | None = None
) -> Interval:
    """Estimate a 95% interval for the CPT value of the distribution that generated `returns`.

    Args:
        preference: An unbatched preference on the CPU.
        returns: Finite episode returns, `[n]`.
        model: If None, the returns are independent and have no known bounds.

    Returns:
        Bounds in units of utility. They are a deterministic function of the arguments.
    """
    model, value = model or SamplingModel(), preference.value(returns).item()
    size = len(returns)
    if model.independent_count is not None:  # the variances of the two sampling stages add
        size = round(size * model.independent_count / (size + model.independent_count))
    if size < MIN_SAMPLE_SIZE:
        reason = f"the effective sample size is {size}, and at least {MIN_SAMPLE_SIZE} is required"
        return Interval(*UNBOUNDED, reason)
    returns = np.sort(returns).astype(np.float64)
    is_constant = returns[-1] - returns[0] <= _CONSTANT_TOLERANCE * abs(returns[0])
    unseen = _compute_unseen_ranges(returns, model, is_constant)
    weightings = preference.gain_weight, preference.loss_weight

    def utility(outcomes: Array) -> Array:
        utilities = preference.utilities(torch.tensor(outcomes + preference.reference.item()))
        return np.where(utilities.isnan(), outcomes, utilities)  # u(±inf) can be inf · 0

    def mirrored_utility(outcomes: Array) -> Array:
        return -utility(-outcomes)

    outcomes, unseen = (x - preference.reference.item() for x in (returns, unseen))
    # Mirroring the outcomes and the utility, and swapping the weightings, negates the value.
    low = -_estimate_bound(-outcomes[::-1], size, -unseen[0], mirrored_utility, weightings[::-1])
    high = _estimate_bound(outcomes, size, unseen[1], utility, weightings)
    sides = [side for side, bound in (("lower", low), ("upper", high)) if math.isinf(bound)]
    if is_constant:
        reason = f"all returns equal {returns[0]:.4g}, so the size of a rare outcome is unknown"
    else:
        reason = f"the {' or '.join(sides)} tail may be heavy enough to make the value infinite"
    return Interval(min(low, value), max(high, value), reason if sides else None)


def _compute_unseen_ranges(returns: Array, model: SamplingModel, is_constant: bool) -> Array:
    """The nearest and farthest position of the mass below, then above, sorted `returns`."""
    extremes, bounds = returns[[0, -1]], np.array(model.return_bounds, np.float64)
    deviations = np.abs(returns - (mode := returns[len(returns) // 2]))
    # If most returns tie, the rest are rare events, and the next one may be on either side.
    if np.median(deviations) <= _TIE_TOLERANCE * deviations.max():
        extremes = np.where(np.isinf(bounds), mode + deviations.max() * _SIGNS, extremes)
    jumps = np.where(np.isinf(bounds), 0, model.rare_event_size)
    nearest = bounds if is_constant else np.clip(extremes + jumps * _SIGNS, *bounds)
    return np.stack([nearest, bounds], 1)


def _estimate_bound(
    outcomes: Array,
    size: int,
    limits: Array,
    utility: Callable[[Array], Array],
    weightings: tuple[nn.Module, nn.Module],
) -> float:
    """The 97.5% quantile of the value, with one more observation's mass above sorted `outcomes`.

    That mass follows the fitted tail, clipped to `limits`. The outcomes are relative to the
    reference, and count as `size` observations.
    """
    near, far = utility((np.abs(outcomes).max() or 1.0) * np.array([1e3, 1e4])).tolist()
    utility_exponent = math.log10(far / near) if 0 < near <= far < math.inf else math.inf
    if utility_exponent > _MAX_UTILITY_EXPONENT:
        # Any Pareto tail of outcomes has an infinite exponential utility, so fit the utilities.
        outcomes, limits = utility(outcomes), utility(limits)
        utility, utility_exponent = np.array, 1
    rng, edges = np.random.default_rng(0), np.arange(size + 1) * len(outcomes) // size
    utilities = compute_bin_means(utility(outcomes), edges)
    outcomes = outcomes[(edges[:-1] + edges[1:]) // 2]
    bin_means, weights = sample_bayesian_bootstrap(utilities, _DRAW_COUNT, rng)
    tail_weight = rng.standard_exponential((_DRAW_COUNT, 1))
    weights = np.hstack([weights, tail_weight * _DEPTH_PROBABILITIES])
    tail = sample_upper_tail(outcomes, _DRAW_COUNT, rng)
    extremes = (outcomes[-1] + tail.compute_excess(tail_weight, _DEPTHS)).clip(*limits)
    extremes = utility(extremes).clip(min=utilities[-1])
    if np.isinf(extremes).any():  # the value is infinite unless the weighting ignores that mass
        tail_probabilities = torch.from_numpy(tail_weight[:, 0] / weights.sum(1))
        diverges, extremes[:] = weightings[0](tail_probabilities).numpy() > 0, utilities[-1]
    else:
        exponents = tail.shape[:, 0] * utility_exponent
        diverges = np.isinf(limits[1]) & (exponents >= _compute_power_exponent(weightings[0]))
    utilities = np.hstack([np.tile(bin_means, (_DRAW_COUNT, 1)), extremes])
    values = np.where(diverges, np.inf, _compute_values(utilities, weights, *weightings))
    return float(np.quantile(values, 0.975, method="higher"))


def _compute_values(
    utilities: Array, weights: Array, gain_weight: nn.Module, loss_weight: nn.Module
) -> Array:
    """`Preference.value` of sorted rows, skipping the columns that do not affect each branch."""
    totals, values = weights.sum(1, keepdims=True), np.zeros(len(weights))
    for sign, weighting in ((1, gain_weight), (-1, loss_weight)):
        magnitudes = (sign * utilities[:, ::sign]).clip(min=0)
        count = np.count_nonzero(magnitudes.any(0))
        tails = weights[:, ::-sign][:, :count].cumsum(1)[:, ::-1] / totals
        if count == weights.shape[1]:
            tails[:, 0] = 1  # exactly, since a weighting can be infinitely steep there
        magnitudes, tails = magnitudes[:, weights.shape[1] - count :], tails.clip(max=1)
        branch = RankedBranch(torch.from_numpy(magnitudes), torch.from_numpy(tails), weighting)
        values += sign * branch.value().numpy()
    return values


def _compute_power_exponent(weighting: nn.Module) -> float:
    """The g with w(p) ~ p^g near 0. A tail of utilities with shape >= g has an infinite value."""
    inner, outer = weighting(torch.tensor([1e-10, 1e-12], dtype=torch.float64)).tolist()
    return math.log(inner / outer, 100) if outer > 0 else math.inf
