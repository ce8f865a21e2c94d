"""Local minimisation of the loss: batched Fisher scoring in a trust region, or L-BFGS."""

from collections.abc import Callable
from typing import Any, NamedTuple

import scipy.optimize
import torch
from torch import Tensor

from cptrl.inverse.models.likelihood import Likelihood, QuadraticApproximation

_MIN_DAMPING = 1e-8
# Tolerances on the Newton decrement: the squared distance to the optimum, in standard errors.
_STRICT_TOLERANCE, _LOOSE_TOLERANCE = 1e-7, 0.1
_MIN_IMPROVEMENT, _MAX_STALLED_STEPS = 1e-4, 8
_MAX_RADIUS = 3.0


class Prior(NamedTuple):
    """A normal distribution of theta."""

    mean: Tensor
    precision: Tensor


class OptimizationResult(NamedTuple):
    """The end of each run, `[runs, ...]`. The loss and information include the prior, if any."""

    theta: Tensor
    loss: Tensor
    information: Tensor
    converged: Tensor


def minimize_loss(
    likelihood: Likelihood, theta: Tensor, subject_indices: Tensor, prior: Prior | None = None
) -> OptimizationResult:
    """Run one local optimisation from each row of `theta`.

    Args:
        theta: Starting points, `[runs, size]`. It is not modified.
        subject_indices: The subject whose data each run fits, `[runs]`.
        prior: If given, the result is the posterior mode.
    """

    def evaluate(point: Tensor, rows: Any, *options: Any) -> QuadraticApproximation:
        result = likelihood.approximate_loss(point, subject_indices[rows], *options)
        if prior is None:
            return result
        prior_gradient = (point - prior.mean) @ prior.precision
        loss = result.loss + (prior_gradient * (point - prior.mean)).sum(-1) / 2
        gradient, hessian = result.gradient + prior_gradient, result.information + prior.precision
        return QuadraticApproximation(loss, gradient, hessian, result.warm_start)

    max_iterations = likelihood.settings.max_iterations
    if likelihood.settings.method == "natural":
        return _run_fisher_scoring(evaluate, theta.clone(), subject_indices, max_iterations)
    runs = [_run_lbfgs(evaluate, start, row, max_iterations) for row, start in enumerate(theta)]
    theta, terminated = (torch.stack(column) for column in zip(*runs, strict=True))
    final = evaluate(theta, slice(None))
    tolerance = torch.where(terminated, 1, _LOOSE_TOLERANCE)
    converged = final.loss.isfinite() & (_compute_decrement(final) < tolerance)
    return OptimizationResult(theta, final.loss, final.information, converged)


def _run_fisher_scoring(
    evaluate: Callable[..., QuadraticApproximation],
    theta: Tensor,
    subject_indices: Tensor,
    max_iterations: int,
) -> OptimizationResult:
    """Take trust-region natural gradient steps. Runs leave the batch as they terminate."""
    current = QuadraticApproximation._make(x.clone() for x in evaluate(theta, slice(None)))
    radius, stalled_steps = torch.ones_like(current.loss), torch.zeros_like(subject_indices)
    mean_reduction = torch.zeros_like(radius)  # a moving average of each step's loss reduction
    for iteration in range(max_iterations + 1):
        decrement, is_last = _compute_decrement(current), iteration == max_iterations
        # The gradient does not vanish at a kink, where the best action changes, so test for stalls.
        stopped = (decrement < _STRICT_TOLERANCE) | (stalled_steps >= _MAX_STALLED_STEPS)
        stopped |= current.loss.isinf()
        near_optimum = (stopped & (decrement < 1)) | (is_last & (decrement < _LOOSE_TOLERANCE))
        converged = near_optimum & current.loss.isfinite()
        best_loss = radius.new_full((int(subject_indices.max()) + 1,), torch.inf)
        best_loss.scatter_reduce_(0, subject_indices[converged], current.loss[converged], "amin")
        # Prune runs that are not projected to reach their subject's best converged loss.
        projected_loss = current.loss - decrement.minimum(2 * _MAX_STALLED_STEPS * mean_reduction)
        pruned = projected_loss > best_loss[subject_indices] - _MIN_IMPROVEMENT
        (rows,) = (~stopped & ~(pruned & (iteration >= 2 * _MAX_STALLED_STEPS))).nonzero().T
        if not len(rows) or is_last:
            break
        step, predicted = _solve_step(current, radius, rows)
        trial = evaluate(theta[rows] + step, rows, current.warm_start[rows])
        reduction, norm = current.loss[rows] - trial.loss, step.norm(dim=-1)
        expanded = radius[rows].maximum(2 * norm * (reduction > 0.75 * predicted))
        radius[rows] = expanded.clamp(max=_MAX_RADIUS).where(reduction > 0.25 * predicted, norm / 3)
        stalled_steps[rows] = (stalled_steps[rows] + 1) * (reduction < _MIN_IMPROVEMENT)
        mean_reduction[rows] = mean_reduction[rows].lerp(reduction.clamp(min=0), 0.25)
        accepted = reduction > 0
        theta[rows[accepted]] += step[accepted]
        for current_field, trial_field in zip(current, trial, strict=True):
            current_field[rows[accepted]] = trial_field[accepted]
    return OptimizationResult(theta, current.loss, current.information, converged)


def _solve_step(point: QuadraticApproximation, radius: Tensor, rows: Any) -> tuple[Tensor, Tensor]:
    """Return the least damped step within `radius`, and its predicted loss reduction."""
    gradient, radius = point.gradient[rows], radius[rows]
    eigenvalues, eigenvectors = torch.linalg.eigh(point.information[rows])
    eigenvalues, rotated = eigenvalues.clamp(min=0), (gradient[:, None] @ eigenvectors).squeeze(-2)
    max_damping = (rotated.norm(dim=-1) / radius)[:, None, None]
    dampings = max_damping * torch.logspace(-9, 0, 60).to(rotated)[:, None] + _MIN_DAMPING
    steps = -rotated[:, None] / (eigenvalues[:, None] + dampings)
    first_feasible = (steps.norm(dim=-1) > radius[:, None])[:, :-1].sum(-1)
    step = steps.take_along_dim(first_feasible[:, None, None], 1).squeeze(1)
    predicted_reduction = -(step * (rotated + eigenvalues * step / 2)).sum(-1)
    return (eigenvectors @ step.unsqueeze(-1)).squeeze(-1), predicted_reduction


def _compute_decrement(point: QuadraticApproximation) -> Tensor:
    """Return gᵀ I⁻¹ g restricted to a unit step, so that it vanishes at a parameter's bound."""
    return 2 * _solve_step(point, torch.ones_like(point.loss), slice(None))[1]


def _run_lbfgs(
    evaluate: Callable[..., QuadraticApproximation], start: Tensor, row: int, max_iterations: int
) -> tuple[Tensor, Tensor]:
    """Return the final theta, and whether L-BFGS terminated before `max_iterations`."""
    initial = evaluate(start[None], [row], None, False)
    if initial.loss.isinf():
        return start, start.new_zeros((), dtype=torch.bool)
    warm_start = initial.warm_start

    def compute_loss_and_gradient(point: Any) -> tuple[float, Any]:
        nonlocal warm_start
        theta = start.new_tensor(point)[None]
        loss, gradient, _, warm_start = evaluate(theta, [row], warm_start, False)
        # The line search backtracks from a large loss, but aborts at an infinite one.
        return min(float(loss), 2 * abs(float(initial.loss)) + 1e3), gradient[0].numpy(force=True)

    options: Any = {"maxiter": max_iterations, "ftol": 1e-14, "gtol": 1e-7}
    result = scipy.optimize.minimize(
        compute_loss_and_gradient, start.cpu().numpy(), jac=True, method="L-BFGS-B", options=options
    )
    terminated = start.new_tensor(result.nit < max_iterations, dtype=torch.bool)
    return start.new_tensor(result.x), terminated
