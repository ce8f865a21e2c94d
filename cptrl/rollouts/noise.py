"""Counter-based action noise: a pure function of the seed, the episode and the step."""

from typing import NamedTuple

import torch
from torch import Tensor


class ActionNoise(NamedTuple):
    """Uniform noise that does not depend on the device, the batch size or other members."""

    seeds: Tensor
    """One int64 for each member."""
    first_episode: int = 0

    def generate(self, steps: range, action_dim: int, episode_count: int) -> Tensor:
        """Return float32 values in [0, 1), `[steps, members, action_dim, episodes]`."""
        device, seeds = self.seeds.device, _hash(self.seeds).view(-1, 1, 1)
        rows = torch.arange(steps.start * action_dim, steps.stop * action_dim, device=device)
        episodes = torch.arange(
            self.first_episode, self.first_episode + episode_count, device=device
        )
        # Multiply-shift hashing: the top 24 bits of the product of two independent 64-bit hashes.
        multipliers = _hash(seeds + rows.view(-1, 1, action_dim, 1)) | 1
        products = multipliers * _hash(seeds - 1 - episodes)
        return products.bitwise_right_shift_(40).float().mul_(2**-24).add_(0.5)


def _hash(values: Tensor) -> Tensor:
    """SplitMix64's mixing function, on signed integers that wrap around."""
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 2**64 + 1)):
        values = (values ^ ((values >> shift) & (2 ** (64 - shift) - 1))) * (multiplier - 2**64)
    return values
