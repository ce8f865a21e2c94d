"""Each subject's parameter estimate and its covariance."""

from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import special
from torch import Tensor

from cptrl.errors import InputError
from cptrl.inverse.data.observations import Integers
from cptrl.inverse.diagnostics.cluster_errors import compute_cluster_score_covariance
from cptrl.inverse.diagnostics.failures import (
    compute_initial_values,
    detect_reversed_coding,
    detect_separation,
)
from cptrl.inverse.diagnostics.identifiability import (
    compute_covariance,
    detect_inert_parameters,
    detect_large_variance,
)
from cptrl.inverse.estimators.empirical_bayes import Population, fit_empirical_bayes
from cptrl.inverse.estimators.multistart import fit_independently
from cptrl.inverse.estimators.trust_region import OptimizationResult
from cptrl.inverse.models.likelihood import Likelihood, compute_fisher_information

_BOUNDED_SCALE = 10  # maps a range of 0 to 1 to about the scale of theta


class Estimate(NamedTuple):
    """Results in the unconstrained parameters, each `[subjects, ...]`."""

    theta: Tensor
    covariance: Tensor
    no_estimate_mask: Tensor
    """True where a parameter is unidentified or its subject has a failure."""
    error_dof: Tensor
    """The degrees of freedom of the standard errors: infinite for normal intervals."""
    log_likelihoods: Tensor
    failures: list[str]
    """Keys of `FAILURE_MESSAGES`, or empty strings."""
    population: Population | None

    def select(self, index: int) -> "Estimate":
        """Return the estimate of one subject, with a subject axis of length 1."""
        fields: list[Any] = [field[index : index + 1] for field in self[:-1]]
        return Estimate._make([*fields, None])


def estimate_parameters(likelihood: Likelihood, clusters: Integers | None = None) -> Estimate:
    """Maximise the likelihood under `settings.pooling`, and diagnose each subject's result.

    Args:
        clusters: Under complete pooling, each row's original subject index.
    """
    indices, data, population = likelihood.subject_indices, likelihood.data, None
    likelihood.check_batch_memory(len(indices))
    initial_values = compute_initial_values(likelihood)  # raises if the user's values are invalid
    if likelihood.settings.pooling == "partial":
        result, population = fit_empirical_bayes(likelihood)
    else:
        result = fit_independently(likelihood)

    with torch.enable_grad():
        theta = result.theta.clone().requires_grad_()
        prediction, scores = likelihood.predict(theta, indices), None
        if not torch.allclose(data.squared_weights, data.counts.sum(-1)):
            scores = compute_fisher_information(prediction, theta, data.squared_weights)
    dof = torch.full_like(result.loss, torch.inf)
    noise_index = likelihood.space.indices.get("noise")
    if population is None:
        covariance, mask = _compute_own_covariance(likelihood, result, scores)
        if clusters is not None:
            covariance, dof = _compute_cluster_covariance(likelihood, result, clusters, covariance)
        elif noise_index is not None:  # its maximum likelihood estimate is biased downwards
            response_counts = data.counts.sum((1, 2))
            dof = (response_counts - (~mask).sum(-1) + ~mask[:, noise_index]).clamp(min=1)
            covariance = covariance * (response_counts / dof)[:, None, None]
    else:
        covariance = population.compute_covariances(result.information, scores)
        mask = detect_large_variance(covariance)
        mask |= _detect_unidentified(likelihood, result, population)
    failure_masks = [
        detect_reversed_coding(likelihood, initial_values, None if population else result.loss),
        detect_separation(likelihood, result) if population is None else indices < 0,
        ~result.converged,
    ]
    names = ["reversed", "separable" if noise_index is None else "exact", "not converged"]
    failures = np.select([x.numpy(force=True) for x in failure_masks], names, "").tolist()
    mask = mask | torch.stack(failure_masks).any(0)[:, None]
    log_likelihoods = (data.counts * prediction.log_densities.detach()).sum((1, 2))
    return Estimate(result.theta, covariance, mask, dof, log_likelihoods, failures, population)


def _detect_unidentified(
    likelihood: Likelihood, result: OptimizationResult, population: Population
) -> Tensor:
    """Use the data's information at the population mean, where subjects share one null space."""
    theta = population.prior.mean.expand_as(result.theta)
    information = likelihood.approximate_loss(theta, likelihood.subject_indices).information.sum(0)
    _, unidentified_mask = compute_covariance(information)
    names = likelihood.space.select_names(unidentified_mask & ~detect_inert_parameters(information))
    if names and not result.converged.any():  # the mean drifts in the null space
        raise InputError(
            f"There is no estimate: the data do not identify {', '.join(names)}, so the optimiser"
            " did not converge. Fix one by leaving it out of free, or add other kinds of decision."
        )
    return unidentified_mask


def _compute_cluster_covariance(
    likelihood: Likelihood, result: OptimizationResult, clusters: Integers, model_covariance: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the cluster-robust covariance and its degrees of freedom."""
    scores, dof = compute_cluster_score_covariance(likelihood, result.theta, clusters)
    covariance, _ = _compute_own_covariance(likelihood, result, scores)
    # A few subjects can agree by chance, so no interval is narrower than for identical subjects.
    level = (1 + likelihood.settings.confidence) / 2
    min_variances = (
        model_covariance * (special.ndtri(level) / special.stdtrit(float(dof), level)) ** 2
    )
    deficits = (min_variances - covariance).diagonal(0, -2, -1).clamp(min=0)
    return covariance + deficits.diag_embed(), dof


def _compute_own_covariance(
    likelihood: Likelihood, result: OptimizationResult, score_covariance: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Invert the information with bounded parameters constrained, as it vanishes at a bound."""
    space = likelihood.space
    scale = (_BOUNDED_SCALE * space.compute_derivatives(result.theta)).clamp(min=1e-100)
    scale = scale.where(space.bounded_mask, 1.0)
    outer = scale.unsqueeze(-1) * scale.unsqueeze(-2)
    scaled_scores = None if score_covariance is None else score_covariance / outer
    covariance, unidentified_mask = compute_covariance(result.information / outer, scaled_scores)
    if (lapse := space.indices.get("lapse")) is not None:
        # The rule of three: no lapse in n responses is compatible with a rate of up to 3 / n.
        max_rates = 3 / likelihood.data.counts.sum((1, 2))
        covariance[:, lapse, lapse] += (_BOUNDED_SCALE * max_rates) ** 2
    return covariance / outer, unidentified_mask
