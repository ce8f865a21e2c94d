"""Partial pooling: subjects' parameters follow one normal distribution, which is also fitted."""

from typing import NamedTuple

import torch
from torch import Tensor

from cptrl.errors import InputError
from cptrl.inverse.estimators.multistart import fit_pooled
from cptrl.inverse.estimators.trust_region import OptimizationResult, Prior, minimize_loss
from cptrl.inverse.models.likelihood import Likelihood

_MAX_ROUNDS, _EM_STEPS = 50, 30
_STEP_TOLERANCE = 0.02  # in standard errors
_MIN_SCATTER = 0.05  # keeps the population covariance from collapsing with few subjects


class Population(NamedTuple):
    """The fitted distribution of theta across subjects."""

    prior: Prior
    mean_covariance: Tensor
    """The sampling covariance of `prior.mean`, `[size, size]`."""

    def compute_covariances(self, information: Tensor, score_covariance: Tensor | None) -> Tensor:
        """Return posterior covariances, `[subjects, size, size]`, including the mean's error."""
        precision = self.prior.precision
        meat = information if score_covariance is None else score_covariance + precision
        meat = meat + precision @ self.mean_covariance @ precision
        bread = information.inverse()
        return bread @ meat @ bread


def fit_empirical_bayes(likelihood: Likelihood) -> tuple[OptimizationResult, Population]:
    """Run EM on a Laplace approximation to each subject's likelihood.

    Returns:
        Each subject's posterior mode, and the population distribution.
    """
    if len(indices := likelihood.subject_indices) < 3:
        raise InputError(f'pooling="partial" needs at least 3 subjects, got {len(indices)}.')
    initial_mean = fit_pooled(likelihood)
    prior = Prior(initial_mean, identity := torch.eye(len(initial_mean)).to(initial_mean))
    result = minimize_loss(likelihood, initial_mean.expand(len(indices), -1), indices, prior)
    for _ in range(_MAX_ROUNDS):
        prior, previous_theta = _update_prior(prior, result, identity), result.theta
        result = minimize_loss(likelihood, previous_theta, indices, prior)
        step = (result.theta - previous_theta).unsqueeze(-1)
        if (step.mT @ result.information @ step).mean() < _STEP_TOLERANCE**2:
            break
    else:
        result = result._replace(converged=torch.zeros_like(result.converged))
    information = _compute_mean_information(prior, result.information.inverse())
    return result, Population(prior, torch.linalg.pinv(information, atol=1e-7, hermitian=True))


def _compute_mean_information(prior: Prior, covariances: Tensor) -> Tensor:
    return (prior.precision - prior.precision @ covariances @ prior.precision).sum(0)


def _update_prior(prior: Prior, result: OptimizationResult, identity: Tensor) -> Prior:
    """Take EM steps on the quadratic approximation, which needs no model evaluation."""
    data_information = result.information - prior.precision
    evidence = (result.information @ result.theta.unsqueeze(-1)).squeeze(-1)
    evidence = evidence - prior.precision @ prior.mean
    initial_mean = prior.mean
    for _ in range(_EM_STEPS):
        covariances = (data_information + prior.precision).inverse()
        modes = (covariances @ (evidence + prior.precision @ prior.mean).unsqueeze(-1)).squeeze(-1)
        deviations = modes - modes.mean(0)
        scatter = deviations.T @ deviations + covariances.sum(0) + _MIN_SCATTER * identity
        # EM converges slowly on weak data, so the mean takes a Newton step, with a proximal term
        # that keeps it where the approximation holds.
        gradient = prior.precision @ (modes - prior.mean).sum(0) - (prior.mean - initial_mean)
        hessian = _compute_mean_information(prior, covariances) + identity
        step = torch.linalg.solve(hessian, gradient)
        prior = Prior(prior.mean + step, (scatter / (len(modes) + 1)).inverse())
    return prior
