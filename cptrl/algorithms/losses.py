"""The surrogate loss whose gradient is the CPT policy gradient, and the value loss."""

from typing import NamedTuple

import torch
from torch import Tensor

from cptrl.policies.actor_critic import PolicyOutput
from cptrl.policies.distributions import Categorical, Gaussian
from cptrl.rollouts.batch import RolloutBatch, mask_inactive

LOSS_METRICS = (
    "loss",
    "policy_gradient_loss",
    "value_loss",
    "entropy_loss",
    "approx_kl",
    "clip_fraction",
)


class PolicyTargets(NamedTuple):
    """`[steps, members, episodes]` each, at a scale of about 1."""

    advantages: Tensor
    value_targets: Tensor | None
    """None if there is no critic."""
    old_log_probs: Tensor | None
    """Of each action under the policy that sampled it. None unless the batch is reused."""


def compute_loss_sums(
    head: Categorical | Gaussian,
    readouts: Tensor,
    batch: RolloutBatch,
    targets: PolicyTargets,
    exploration_coefficient: Tensor,
    clip_range: float,
) -> tuple[Tensor, Tensor | None]:
    """Sum the losses over steps and episodes. A reused batch gets PPO's clipped surrogate.

    Args:
        head: The action distribution.
        readouts: The current policy's packed outputs for `batch`.
        batch: The episodes.
        targets: Their advantages and value targets.
        exploration_coefficient: The weight of the exploration term, `[members, 1]`.
        clip_range: The limit on the probability ratio's distance from 1.

    Returns:
        The sums of `LOSS_METRICS`, `[metrics, members]`, and for a reused batch each episode's log
        importance weight, `[members, episodes]`.
    """

    def sum_steps(values: Tensor) -> Tensor:
        return mask_inactive(values, batch.active_mask).sum(0).sum(-1)

    output = PolicyOutput.unpack(readouts)
    evaluation = head.evaluate_actions(
        output.action_parameters, batch.action_mask, batch.raw_actions
    )
    value_loss = approx_kl = clip_count = readouts.new_zeros(readouts.shape[1])
    if targets.old_log_probs is None:
        surrogate, log_weights = evaluation.log_prob * targets.advantages, None
    else:
        log_ratio = evaluation.log_prob - targets.old_log_probs
        log_ratio = mask_inactive(log_ratio, batch.active_mask).clamp(max=20)
        ratio = log_ratio.exp()
        clipped = ratio.clamp(1 - clip_range, 1 + clip_range)
        surrogate = torch.minimum(ratio * targets.advantages, clipped * targets.advantages)
        with torch.no_grad():
            approx_kl, clip_count = sum_steps(ratio - 1 - log_ratio), sum_steps(clipped != ratio)
            log_weights = log_ratio.sum(0)
    if targets.value_targets is not None:
        errors = mask_inactive(output.value - targets.value_targets, batch.active_mask)
        value_loss = errors.square().sum(0).sum(-1)
    policy_loss, entropy_loss = -sum_steps(surrogate), -sum_steps(evaluation.entropy.detach())
    bonus = exploration_coefficient[:, 0].float() * sum_steps(evaluation.exploration_term)
    loss = policy_loss + value_loss / 2 - bonus
    sums = [loss, policy_loss, value_loss, entropy_loss, approx_kl, clip_count]
    return torch.stack(sums), log_weights
