"""The metrics of a training batch, under Stable-Baselines3's tags where it has them."""

import torch
from torch import Tensor

from cptrl.algorithms.cptpg.update import UpdateResult
from cptrl.algorithms.losses import LOSS_METRICS
from cptrl.policies.distributions import Categorical, Gaussian
from cptrl.rollouts.batch import mask_inactive

_MAX_SUMMARIZED_EPISODES = 1024


def compute_update_metrics(head: Categorical | Gaussian, result: UpdateResult) -> dict[str, Tensor]:
    """Return the loss and action metrics, `[members]` each."""
    episodes = slice(_MAX_SUMMARIZED_EPISODES)
    batch = result.batch.select_episodes(episodes)
    step_counts = batch.compute_lengths().sum(-1)

    def compute_mean(values: Tensor) -> Tensor:
        return mask_inactive(values, batch.active_mask).sum((0, -1)) / step_counts

    metrics = {
        f"train/{name}": x for name, x in zip(LOSS_METRICS, result.loss_metrics, strict=True)
    }
    if result.targets.value_targets is not None:
        unexplained, total = (
            compute_mean((x - compute_mean(x).unsqueeze(-1)).square())
            for x in (
                result.targets.advantages[..., episodes],
                result.targets.value_targets[..., episodes],
            )
        )
        metrics["train/explained_variance"] = 1 - unexplained / total
    if isinstance(head, Gaussian):
        actions = head.convert_actions(batch.raw_actions).reshape(*batch.rewards.shape, -1)
        return metrics | {
            f"actions/mean_{i}": compute_mean(x) for i, x in enumerate(actions.unbind(-1))
        }
    weights = mask_inactive(torch.ones_like(batch.values), batch.active_mask)
    for index, choice_count in enumerate(head.choice_counts):
        prefix = "actions/share" if head.action_dim == 1 else f"actions/share_{index}"
        counts = weights.new_zeros(*weights.shape[:2], choice_count)
        counts = counts.scatter_add_(-1, batch.raw_actions[:, :, index], weights).sum(0)
        metrics |= {f"{prefix}_{i}": x for i, x in enumerate(counts.T / step_counts)}
    return metrics
