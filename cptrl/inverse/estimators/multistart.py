"""Starting points of the local optimisations, and selection of the best result."""

import contextlib

import torch
from torch import Tensor

from cptrl.errors import InputError
from cptrl.inverse.diagnostics.identifiability import compute_covariance, detect_inert_parameters
from cptrl.inverse.estimators.trust_region import OptimizationResult, minimize_loss
from cptrl.inverse.models.likelihood import Likelihood

_START_COUNT = 5
_LOSS_TOLERANCE = 1e-5


def fit_independently(likelihood: Likelihood) -> OptimizationResult:
    """Find each subject's maximum likelihood estimate, `[subjects, ...]`.

    Unless `starts` is set, each subject starts from the pooled estimate, and is restarted only if
    that run does not converge or leaves a parameter unidentified.
    """
    indices = likelihood.subject_indices
    if likelihood.settings.starts or len(indices) == 1:
        return _reset_inert_parameters(likelihood, run_multistart(likelihood, indices))
    result = minimize_loss(likelihood, fit_pooled(likelihood).expand(len(indices), -1), indices)
    if len(restart_indices := indices[~result.converged | _detect_confounding(result)]):
        restarted = run_multistart(likelihood, restart_indices)
        threshold = result.loss[restart_indices] + _LOSS_TOLERANCE * restarted.converged
        improved = restarted.loss < threshold
        for field, restarted_field in zip(result, restarted, strict=True):
            field[restart_indices[improved]] = restarted_field[improved]
    return _reset_inert_parameters(likelihood, result)


@torch.no_grad()
def _create_starts(likelihood: Likelihood) -> Tensor:
    """Return starting points, `[starts, size]`. β defaults to 1 / the mean value difference."""
    settings, space = likelihood.settings, likelihood.space
    starts = space.sample_starts(settings.starts or _START_COUNT, settings.seed)
    if settings.beta is None and "beta" in space.indices:
        largest_subject = likelihood.data.counts.sum((1, 2)).argmax().expand(len(starts))
        with contextlib.suppress(InputError):  # the optimiser discards a start that overflows
            values = likelihood.predict(starts, largest_subject).values
            gaps = (values.amax(-1, keepdim=True) - values).nan_to_num(0.0, 0.0).flatten(1)
            log_betas = (gaps.count_nonzero(-1) / gaps.sum(-1)).log().nan_to_num(0.0, 0.0, 0.0)
            starts[:, space.indices["beta"]] = log_betas
    return starts


def run_multistart(likelihood: Likelihood, indices: Tensor) -> OptimizationResult:
    """Return the best run of each subject in `indices`. Ties go to the first that converged."""
    likelihood.check_batch_memory(len(indices) * (likelihood.settings.starts or _START_COUNT))
    starts = _create_starts(likelihood)
    run_subjects = indices.repeat_interleave(len(starts))
    result = minimize_loss(likelihood, starts.repeat(len(indices), 1), run_subjects)
    losses, converged = (x.view(len(indices), -1) for x in (result.loss, result.converged))
    best_mask = losses <= losses.amin(-1, keepdim=True) + 10 * _LOSS_TOLERANCE
    best_starts = (best_mask.int() + (best_mask & converged)).argmax(-1)
    rows = best_starts + len(starts) * torch.arange(len(indices), device=indices.device)
    return OptimizationResult._make(field[rows] for field in result)


def fit_pooled(likelihood: Likelihood) -> Tensor:
    """Return the estimate from all subjects' data, `[size]`, or the first start if it diverged."""
    result = fit_independently(likelihood.pool_subjects())
    diverged = _detect_confounding(result) or not result.converged
    return _create_starts(likelihood)[0] if diverged else result.theta[0]


def _detect_confounding(result: OptimizationResult) -> Tensor:
    """Flag the runs with an unidentified parameter that affects some run's predictions."""
    _, unidentified_mask = compute_covariance(result.information)
    return (unidentified_mask & ~detect_inert_parameters(result.information).all(0)).any(-1)


def _reset_inert_parameters(
    likelihood: Likelihood, result: OptimizationResult
) -> OptimizationResult:
    """Restore the initial value of each parameter that has no effect on the loss."""
    if not (inert_mask := detect_inert_parameters(result.information)).any():
        return result
    theta = likelihood.space.initial_theta.where(inert_mask, result.theta)
    loss = likelihood.approximate_loss(theta, likelihood.subject_indices, None, False).loss
    return result._replace(theta=theta.where((loss < result.loss + 1e-9)[:, None], result.theta))
