"""Detection of responses that give no estimate, or an unreliable one."""

from dataclasses import replace

import torch
from scipy import special
from torch import Tensor

from cptrl.inverse.estimators.multistart import run_multistart
from cptrl.inverse.estimators.trust_region import OptimizationResult
from cptrl.inverse.models.likelihood import Likelihood

FAILURE_MESSAGES = {
    "reversed": "the choices fit far better with a negative beta, so they appear to be coded the"
    " wrong way round. Swap the codes: for a gamble, 1 means that it was accepted",
    "separable": "the choices are perfectly separable, so beta has no finite estimate and a range"
    " of preferences fits equally well. Add decisions nearer to indifference, fix beta, or set"
    " pooling to partial with other subjects",
    "exact": "the responses fit without any noise, so the uncertainty cannot be estimated. Add more"
    " responses, or free fewer parameters",
    "not converged": "the optimiser did not converge. Raise max_iterations or starts, give better"
    " initial values, or free fewer parameters",
}
_LOG_PRECISION_SHIFTS = (1.0, -30.0)
_TABLE_EVIDENCE = 1.0  # nats; lenient, since a table that reaches it by chance is noise anyway
_SIGNIFICANCE_LEVEL = 0.001  # strict, since optimising from many starts overfits noise


@torch.no_grad()
def detect_separation(likelihood: Likelihood, result: OptimizationResult) -> Tensor:
    """Flag the subjects whose loss rises with more noise but not with less, `[subjects]`."""
    space, indices = likelihood.space, likelihood.subject_indices
    name, sign = ("noise", -1) if "noise" in space.indices else ("beta", 1)
    if (index := space.indices.get(name)) is None:
        return torch.zeros_like(result.converged)
    losses = []
    for shift in _LOG_PRECISION_SHIFTS:
        theta = result.theta.clone()
        theta[:, index] += sign * shift
        losses.append(likelihood.compute_loss(likelihood.predict(theta, indices), indices))
    separated_mask = (losses[0] < result.loss + 1e-3) & (losses[1] > result.loss + 0.1)
    if name == "noise":  # at rounding error, less noise does raise the loss
        separated_mask |= result.theta[:, index] < space.initial_theta[index] - 15
    return separated_mask


@torch.no_grad()
def compute_initial_values(likelihood: Likelihood) -> Tensor:
    """Value each response at the initial parameters, `[subjects, stimuli, responses]`."""
    parameters = likelihood.space.build_parameters(likelihood.space.initial_theta[None])
    stimuli, inverse_indices = likelihood.data.stimuli.unique(return_inverse=True)
    return likelihood.model(parameters, stimuli[None], None).values[0, inverse_indices]


@torch.no_grad()
def detect_reversed_coding(
    likelihood: Likelihood, initial_values: Tensor, losses: Tensor | None = None
) -> Tensor:
    """Flag the subjects whose choices fit better with a negative β, `[subjects]`.

    That fit must beat both the subject's own fit and a constant response distribution. It is run
    only for subjects whose responses correlate negatively with `initial_values`. A coding error
    usually affects the whole table, so if most subjects are such, their evidence is also summed.

    Args:
        initial_values: From `compute_initial_values`.
        losses: Each subject's minimum loss without a prior, if it is known.
    """
    counts = likelihood.data.weighted_counts
    base_rates = counts.sum(1, keepdim=True) / counts.sum((1, 2), keepdim=True)
    residuals = counts - base_rates * counts.sum(-1, keepdim=True)
    advantages = (initial_values - initial_values.amax(-1, keepdim=True)).nan_to_num(neginf=0.0)
    mask = (residuals * advantages).sum((1, 2)) < 0
    if not len(candidates := likelihood.subject_indices[mask]):
        return mask
    null_losses, critical_value = (
        -counts.xlogy(base_rates).sum((1, 2)),
        _compute_critical_value(likelihood),
    )
    loss = run_multistart(likelihood, candidates).loss if losses is None else losses[candidates]
    reversed_loss = run_multistart(replace(likelihood, negates_beta=True), candidates).loss
    evidence = loss.minimum(null_losses[candidates]) - reversed_loss
    if (
        2 * len(candidates) > len(mask)
        and evidence.sum() > _TABLE_EVIDENCE * len(candidates) ** 0.5
    ):
        return mask if losses is None else mask | (null_losses - losses < critical_value)
    mask[candidates] = evidence > critical_value
    return mask


@torch.no_grad()
def detect_random_responders(
    likelihood: Likelihood, theta: Tensor, log_likelihoods: Tensor
) -> Tensor:
    """Flag the subjects for whom a likelihood-ratio test does not reject uniform choice."""
    values = likelihood.predict(theta, likelihood.subject_indices).values
    log_option_counts = (~values.isneginf()).sum(-1).clamp(min=1).double().log()
    uniform_log_likelihoods = -(likelihood.data.counts.sum(-1) * log_option_counts).sum(-1)
    return log_likelihoods - uniform_log_likelihoods < _compute_critical_value(likelihood)


def _compute_critical_value(likelihood: Likelihood) -> float:
    """Return the log-likelihood difference at which a likelihood-ratio test rejects."""
    return float(special.chdtri(likelihood.space.size, _SIGNIFICANCE_LEVEL)) / 2
