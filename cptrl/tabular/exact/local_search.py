"""Steps shared by the history-dependent and the Markov search."""

from collections.abc import Callable

import numpy as np
from scipy.optimize import Bounds, minimize

from cptrl.tabular.exact.objective import Objective, Smoothing
from cptrl.tabular.exact.unrolled_mdp import Array

# The product of the two fields stays far above the resolution of float64 at probability 1.
REFINEMENT_SCHEDULE = (
    Smoothing(3e-2, 1e-9),
    Smoothing(3e-3, 1e-9),
    Smoothing(2e-4, 1e-8),
    Smoothing(2e-5, 1e-7),
    Smoothing(2e-6, 1e-6),
)
# Geometric towards both ends, since an optimal mixture can give a policy a tiny weight.
_SMALL_STEPS = np.array([0, 1e-8, 1e-6, 1e-4, 1e-3, 0.006, 0.025, 0.08, 0.18, 0.33])
STEP_SIZES = np.r_[_SMALL_STEPS, 0.5, 1 - _SMALL_STEPS[[9, 8, 6, 4, 0]]]
MIN_WEIGHT = 1e-14


def sample_smoothing(count: int, rng: np.random.Generator) -> Smoothing:
    """Sample a smoothing for each of `count` lotteries, so that directions cover every scale."""
    return Smoothing(10 ** rng.uniform(-2, 0, count), 0.1 ** (9 ** rng.random(count)))


def search_line(objective: Objective, lotteries: Array, targets: Array) -> Array:
    """Return the step size from each lottery towards its target that has the best exact value."""
    line = interpolate(lotteries[..., None], targets[..., None], STEP_SIZES)
    step_sizes: Array = STEP_SIZES[objective.compute_values(line).argmax(-1)]
    return step_sizes


def interpolate(start: Array, end: Array, step_sizes: Array) -> Array:
    """Return the convex combination, which is exact at step sizes 0 and 1."""
    result: Array = start * (1 - step_sizes) + end * step_sizes
    return result


def rank_distinct(values: Array) -> Array:
    """Return the indices of the distinct `values`, largest first. Near ties count as one."""
    order = np.argsort(-values, kind="stable")
    gaps = -np.diff(values[order], prepend=np.inf)
    indices: Array = order[gaps > 1e-9 * np.abs(values[order])]
    return indices


def maximize_on_simplex(
    weights: Array, compute_gradient: Callable[[Array], tuple[float, Array]], max_evaluations: int
) -> Array:
    """Run L-BFGS-B on `weights`, which sum to 1 along their first dimension.

    `compute_gradient` maps weights to the objective and its gradient.
    """
    # Curvature grows as a weight shrinks, so each variable is scaled to its initial value.
    scales = np.sqrt(weights + 1e-8)
    initial_value, gradient = compute_gradient(weights)
    # The solver's tolerances are absolute, and utilities have any scale.
    deviations = np.abs(gradient - (gradient * weights).sum(0)) * weights
    unit = float(deviations.sum() + abs(initial_value)) or 1.0

    def compute_loss(variables: Array) -> tuple[float, Array]:
        unnormalized = variables.reshape(weights.shape) * scales + 1e-300
        point = normalize(unnormalized)
        value, gradient = compute_gradient(point)
        projected = (gradient - (gradient * point).sum(0)) / unnormalized.sum(0).clip(MIN_WEIGHT)
        return -value / unit, (-projected * scales / unit).ravel()

    variables: Array = minimize(
        compute_loss,
        (weights / scales).ravel(),
        jac=True,
        method="L-BFGS-B",
        bounds=Bounds(0, np.inf),
        options={"maxfun": max_evaluations, "maxcor": 20, "ftol": 1e-11, "gtol": 1e-8},
    ).x
    solution = normalize(variables.reshape(weights.shape) * scales + 1e-300)
    return normalize(solution * (solution > MIN_WEIGHT))


def normalize(amounts: Array) -> Array:
    """Scale `amounts` to sum to 1 along the first dimension."""
    weights: Array = amounts / amounts.sum(0)
    # Removes floors that only prevent 0 / 0: a Prelec weighting gives even 1e-200 some weight.
    weights[weights < 1e-100] = 0
    return weights
