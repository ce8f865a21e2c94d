"""Per-state errors of a fitted policy, and the expected variance reduction from more data."""

import math
from typing import Any

import torch
from torch import Tensor

from cptrl.inverse.estimators.independent import Estimate
from cptrl.inverse.models.likelihood import Likelihood, compute_fisher_information, compute_jacobian

_RIDGE = 0.1  # added to the information, so that unidentified directions have finite variance


@torch.enable_grad()
def compute_state_errors(
    likelihood: Likelihood, estimate: Estimate, stimuli: Tensor
) -> dict[str, Any]:
    """Compute the columns of `MDPFit.states` for `stimuli`, `[subjects, stimuli]`.

    Returns:
        Flat arrays. `gap` is ‖fitted - empirical‖₁. `bound` (Ratliff and Mazumdar) and
        `tight_bound` (Weissman's inequality) bound ‖fitted - true‖₁ for any true policy.
        `expected_error` is the expected total variation if the model is correct. `usefulness` is
        the fraction of the whole policy's variance that one more decision there would remove.
    """
    theta, data = estimate.theta.clone().requires_grad_(), likelihood.data
    prediction = likelihood.model(likelihood.space.build_parameters(theta), stimuli, None)
    policy, log_jacobian = prediction.precisions, compute_jacobian(prediction.moments, theta)
    indices = data.stimuli.unsqueeze(-1).expand_as(data.counts)
    counts = torch.zeros_like(policy).scatter_add_(1, indices, data.counts)
    visits, action_counts = counts.sum(-1), (~prediction.values.isneginf()).sum(-1).double()
    gap = (policy - counts / visits.unsqueeze(-1)).abs().sum(-1)
    log_delta = math.log(1 - likelihood.settings.confidence)
    widths = {
        "bound": action_counts * (2 * ((2 * action_counts).log() - log_delta) / visits).sqrt(),
        "tight_bound": (2 * ((2**action_counts - 2).log() - log_delta).clamp(0) / visits).sqrt(),
    }

    information = compute_fisher_information(prediction, theta, visits)
    if estimate.population is not None:
        information = information + estimate.population.prior.precision
    identity = torch.eye(theta.shape[-1]).to(policy)
    covariance = (information + _RIDGE * identity).inverse()
    jacobian = log_jacobian * policy.unsqueeze(-1)  # of the probabilities
    variances = (jacobian @ covariance[:, None] * jacobian).sum(-1).clamp(min=0)
    sensitivity = covariance @ jacobian.flatten(1, 2).mT @ jacobian.flatten(1, 2) @ covariance
    unit_information = jacobian.mT @ log_jacobian  # of one decision
    update = torch.linalg.solve(identity + unit_information @ covariance[:, None], unit_information)
    variance_reductions = (update * sensitivity[:, None]).sum((-2, -1))
    columns = {
        "visits": visits.long(),
        "gap": gap,
        **{name: (gap + width).nan_to_num(2.0).clamp(max=2) for name, width in widths.items()},
        "expected_error": variances.sqrt().sum(-1) / math.sqrt(2 * math.pi),
        "usefulness": variance_reductions / variances.sum((1, 2))[:, None].clamp(min=1e-300),
    }
    return {name: column.flatten().numpy(force=True) for name, column in columns.items()}
