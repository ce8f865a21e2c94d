"""A day of trading electricity from a house with solar panels and a battery."""

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from cptrl.envs.batched import Step

_CAPACITY = 15.0
_BUYING_PRICE = 0.253
_EXCESS_PENALTY = 0.1
# Every two hours from 06:00. The thirteenth entry appears only in the final observation.
_SOLAR = (0, 2.5, 4.330, 5, 4.330, 2.5, 0, 0, 0, 0, 0, 0, 0)
_SELLING_PRICE_THOUSANDTHS = (
    *(44.48, 36.95, 12.54, 2.68, 0, 5.36),
    *(47.06, 66.72, 101.53, 81.53, 56.12, 46.16, 0),
)


class Electricity(nn.Module):
    """Twelve steps. The action is the energy to sell, or if negative to buy.

    The observation, which is also the state, is (step, charge, solar, demand, selling price).
    Unmet demand is always bought, and offering more than the surplus incurs a penalty.
    """

    horizon = 12

    def __init__(self) -> None:
        super().__init__()
        high = np.array([self.horizon, _CAPACITY, max(_SOLAR), np.inf, _BUYING_PRICE], np.float32)
        self.observation_space = Box(np.zeros_like(high), high)
        self.action_space = Box(-np.inf, np.inf, (1,))
        prices = [price / 1000 for price in _SELLING_PRICE_THOUSANDTHS]
        self.schedule = nn.Buffer(torch.tensor([_SOLAR, prices], dtype=torch.float32, device="cpu"))

    def reset(self, episodes: int, generator: torch.Generator) -> Step:
        zeros = self.schedule.new_zeros(episodes)
        state = self._sample_state(zeros, zeros, generator)
        return Step(state, state)

    def step(self, state: Tensor, action: Tensor, generator: torch.Generator) -> Step:
        time, charge, solar, demand, price = state.unbind(-1)
        offered, surplus = action.squeeze(-1).to(state.dtype), charge + solar - demand
        sold = torch.minimum(offered, surplus)
        reward = sold * price.where(sold > 0, _BUYING_PRICE) - _EXCESS_PENALTY * (offered - sold)
        state = self._sample_state(time + 1, (surplus - sold).clamp(max=_CAPACITY), generator)
        return Step(state, state, reward)

    def _sample_state(self, time: Tensor, charge: Tensor, generator: torch.Generator) -> Tensor:
        solar, price = self.schedule.index_select(1, time.long())
        demand = torch.empty_like(charge).normal_(1, 1, generator=generator).clamp_(min=0)
        return torch.stack([time, charge, solar, demand, price], -1)
