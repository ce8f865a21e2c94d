"""The typical parameters of independently fitted subjects."""

import torch
from torch import Tensor

from cptrl.inverse.estimators.independent import Estimate
from cptrl.inverse.estimators.trust_region import minimize_loss
from cptrl.inverse.models.likelihood import Likelihood

_MAX_STIMULI, _MAX_SUBJECTS = 1000, 200


@torch.no_grad()
def compute_median_theta(estimate: Estimate) -> Tensor:
    """Return each parameter's median over the subjects with an estimate of it, `[size]`."""
    medians = estimate.theta.where(~estimate.no_estimate_mask, torch.nan).nanquantile(0.5, 0)
    valid_theta = estimate.theta[[not failure for failure in estimate.failures]]
    return medians.where(medians.isfinite(), valid_theta.quantile(0.5, 0))


@torch.no_grad()
def compute_typical_theta(likelihood: Likelihood, estimate: Estimate) -> Tensor:
    """Return the median parameters, or if some are missing, those of the median behaviour.

    Subjects without estimates are often the extreme ones, so the other subjects' median is biased.
    Their choice probabilities are still identified, so the parameters are then fitted to the
    median over subjects of the probabilities for each stimulus.
    """
    medians, mask = compute_median_theta(estimate), estimate.no_estimate_mask
    is_valid = [failure in ("", "separable") for failure in estimate.failures]
    if (mask == mask.all(0))[is_valid].all() or likelihood.model.shape[1] == 1:
        return medians
    pooled, theta = likelihood.pool_subjects(), estimate.theta[is_valid]
    theta = theta[:: 1 + len(theta) // _MAX_SUBJECTS]
    step = 1 + pooled.data.stimuli.shape[1] // _MAX_STIMULI
    stimuli, visits = pooled.data.stimuli[0, ::step], pooled.data.counts[0, ::step].sum(-1)
    parameters = likelihood.space.build_parameters(theta)
    policies = likelihood.model(parameters, stimuli.expand(len(theta), -1), None).precisions
    policy = policies.sort(0).values[[(len(theta) - 1) // 2, len(theta) // 2]].mean(0)
    target = pooled.with_counts(stimuli, visits[:, None] * policy)
    return minimize_loss(target, medians[None], target.subject_indices).theta[0]
