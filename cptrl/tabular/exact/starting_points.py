"""Diverse deterministic policies from which to start a search.

At a point mass, such as never betting, the gradient of the CPT value does not show which skewed
gamble is better. Starting points must therefore cover the shapes of the return distribution.
"""

import math
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.random import Generator

from cptrl.tabular.exact.local_search import normalize, rank_distinct, sample_smoothing
from cptrl.tabular.exact.objective import Objective
from cptrl.tabular.exact.unrolled_mdp import Array, UnrolledMDP, select_greedy_actions

THRESHOLD_BATCH_COUNT, TARGET_BATCH_COUNT = 8, 4
TIE_BREAK_WEIGHT = 1e-9


def generate_threshold_rules(
    tree: UnrolledMDP, feature: Array, batch_size: int, rng: Generator
) -> Iterator[Array]:
    """Yield batches of policies that take one action inside an interval, and another outside.

    Args:
        tree: The unrolled problem.
        feature: The number that the rules compare with their thresholds, `[nodes]`.
        batch_size: Maximum number of policies in a batch.
        rng: Samples the rules, where they are too many to enumerate.
    """
    # Rounding merges totals that differ only by the order of their summation.
    rounded = (feature / (np.abs(feature).max() or 1)).round(10)
    levels, ranks = np.unique(rounded, return_inverse=True)
    action_count, level_count = len(tree.available), len(levels)
    actions = np.arange(action_count)[:, None, None]
    for is_one_sided in (True, False):
        shape = action_count, action_count - 1, level_count, 1 if is_one_sided else level_count // 2
        for inner, shift, low, width in _sample_grid(shape, batch_size, THRESHOLD_BATCH_COUNT, rng):
            offsets = ranks[:, None] - low
            # A cyclic interval over half the range is the complement of a shorter one.
            inside = offsets >= 0 if is_one_sided else offsets % level_count <= width
            chosen = np.where(inside, inner, (inner + shift + 1) % action_count)
            yield select_greedy_actions(tree.available * (np.int8(1) + (chosen == actions)))


def generate_target_policies(
    tree: UnrolledMDP, utilities: Array, batch_size: int, rng: Generator
) -> Iterator[Array]:
    """Yield batches of policies that each optimise one tail around a target outcome.

    Over all targets, these include an optimal policy for every CVaR and every VaR.
    """
    for kind, target in _sample_grid((3, len(utilities)), batch_size, TARGET_BATCH_COUNT, rng):
        excess = utilities[:, None] - utilities[target]
        indicator = (excess >= 0) * (utilities[-1] - utilities[0])
        payoffs = np.choose(kind, [excess.clip(max=0), indicator, excess.clip(min=0)])
        yield tree.compute_greedy_policies(payoffs + TIE_BREAK_WEIGHT * excess)


def sample_payoffs(utilities: Array, lottery: Array, count: int, rng: Generator) -> Array:
    """Sample increasing payoffs whose greedy policies have skewed, truncated returns.

    Args:
        utilities: The utility of each outcome, in increasing order.
        lottery: The payoffs vary most around its outcomes, `[outcomes, 1]`.
        count: Number of payoffs.
        rng: Source of randomness.
    """
    ranks = np.arange(len(utilities))[:, None]
    center = rng.choice(len(utilities), count, p=normalize(lottery[:, 0] ** 0.5))
    low, high = len(utilities) ** rng.random((2, count)) - 1
    distance = ranks - center - 0.5
    # Log slopes: a convex or concave trend, a kink at the center, a stop-loss and a take-profit.
    trend = np.arcsinh(distance / len(utilities) ** rng.random(count)) * rng.normal(2, 3, count)
    log_slopes = trend + (distance > 0) * rng.normal(0, 1, count)
    log_slopes += (distance < -low) * rng.exponential(8, count)
    log_slopes -= (distance > high) * rng.exponential(8, count) * (rng.random(count) < 0.3)
    return _rescale_increments(utilities[:, None], log_slopes.clip(-15, 15))


def perturb_gradient(objective: Objective, lottery: Array, count: int, rng: Generator) -> Array:
    """Return φ at `lottery`, `[outcomes, 1]`, with `count` smooth random changes of slope."""
    lotteries = lottery.repeat(count, 1)
    _, phi = objective.compute_gradients(lotteries, sample_smoothing(count, rng))
    # The factors vary most across the outcomes that have probability mass.
    positions = normalize(lotteries ** rng.uniform(0.1, 1, count) + 0.3 / len(lottery)).cumsum(0)
    frequencies, phases = rng.uniform(0, 20, (2, count, 4))
    waves = np.sin(positions[..., None] * frequencies + phases).sum(-1)
    return _rescale_increments(phi, waves * rng.uniform(0.1, 1, count))


def select_starts(
    tree: UnrolledMDP, objective: Objective, batches: Iterable[Array], count: int, rng: Generator
) -> Array:
    """Return up to `count` distinct policies of `batches`: the best half, then a random half."""
    policies, values = np.zeros((*tree.available.shape[:2], 0), bool), np.zeros(0)
    for batch in batches:
        batch_values = objective.compute_values(tree.compute_lotteries(batch))
        policies, values = np.dstack([policies, batch]), np.r_[values, batch_values]
        order = rank_distinct(values)
        rng.shuffle(order[(count + 1) // 2 :])
        policies, values = policies.take(order[:count], 2), values[order[:count]]
    return policies


def _rescale_increments(payoffs: Array, log_factors: Array) -> Array:
    increments: Array = np.diff(payoffs, axis=0, prepend=payoffs[:1]) * np.exp(log_factors)
    return increments.cumsum(0)


def _sample_grid(
    shape: tuple[int, ...], batch_size: int, batch_count: int, rng: Generator
) -> Iterator[tuple[Array, ...]]:
    """Yield the multi-indices of `shape` in batches, or a random subset if they do not fit."""
    size = math.prod(shape)
    indices = rng.choice(size, min(size, batch_size * batch_count), replace=False)
    for start in range(0, len(indices), batch_size):
        yield np.unravel_index(indices[start : start + batch_size], shape)
