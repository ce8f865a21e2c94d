"""A batch of whole episodes for each member of a population."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad


class RolloutBatch(NamedTuple):
    """Every field is `[steps, members, ..., episodes]`. Rewards after an episode's end are 0."""

    inputs: Tensor
    action_parameters: Tensor
    values: Tensor
    raw_actions: Tensor
    rewards: Tensor
    active_mask: Tensor | None
    """Whether the step belongs to the episode. None if no episode can end early."""
    action_mask: Tensor | None

    def compute_returns(self) -> Tensor:
        """Return each episode's total reward, `[members, episodes]`, in float64."""
        return self.rewards.sum(0, dtype=torch.float64)

    def compute_lengths(self) -> Tensor:
        """Return each episode's step count, `[members, episodes]`."""
        if self.active_mask is None:
            return torch.full_like(self.rewards[0], len(self.rewards), dtype=torch.int64)
        return self.active_mask.sum(0)

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> "RolloutBatch":
        return RolloutBatch._make(None if x is None else function(x) for x in self)

    def select_episodes(self, indices: slice) -> "RolloutBatch":
        return self.map_tensors(lambda x: x[..., indices])


def mask_inactive(values: Tensor, active_mask: Tensor | None) -> Tensor:
    """Zero `values` after each episode's end."""
    return values if active_mask is None else values.where(active_mask, 0)


def concatenate_batches(batches: Sequence[RolloutBatch]) -> RolloutBatch:
    """Join batches along the episode axis, padding them to the same step count."""
    if len(batches) == 1:
        return batches[0]
    step_count = max(len(batch.rewards) for batch in batches)

    def concatenate(tensors: tuple[Tensor, ...]) -> Tensor:
        padded = [pad(x, (0, 0) * (x.ndim - 1) + (0, step_count - len(x))) for x in tensors]
        return torch.cat(padded, -1)

    def fill_masks(batch: RolloutBatch) -> RolloutBatch:
        if batch.active_mask is None and any(x.active_mask is not None for x in batches):
            batch = batch._replace(active_mask=torch.ones_like(batch.rewards).bool())
        if batch.action_mask is None and any(x.action_mask is not None for x in batches):
            batch = batch._replace(action_mask=torch.ones_like(batch.action_parameters).bool())
        return batch

    fields = zip(*map(fill_masks, batches), strict=True)
    return RolloutBatch._make(None if x[0] is None else concatenate(x) for x in fields)
