"""Metrics of sampled returns, under Stable-Baselines3's tags where it has them."""

import torch
from torch import Tensor

from cptrl.ranking import Ranking

_PERCENTILES = (1, 5, 25, 50, 75, 95, 99)


def compute_rollout_metrics(ranking: Ranking, mean_lengths: Tensor) -> dict[str, Tensor]:
    """Summarise ranked returns, `[members, episodes]`. Each metric is `[members]`."""
    returns = ranking.outcomes
    metrics = {
        "rollout/cpt_value": ranking.value(),
        "rollout/ep_rew_mean": returns.mean(-1),
        "rollout/ep_len_mean": mean_lengths,
    }
    for percentile in _PERCENTILES:
        index, remainder = divmod(percentile * (returns.shape[-1] - 1), 100)
        quantile = returns[:, index].lerp(returns[:, index + (remainder > 0)], remainder / 100)
        metrics[f"returns/q{percentile:02}"] = quantile
    return metrics


def split_member_metrics(metrics: dict[str, Tensor]) -> list[dict[str, float]]:
    """Convert `[members]` tensors to one dict a member, with one read of the device."""
    rows = torch.stack([values.double() for values in metrics.values()], 1).tolist()
    return [dict(zip(metrics, row, strict=True)) for row in rows]
