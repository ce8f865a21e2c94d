"""Strategies, which choose a target position for each episode in a batch."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from cptrl.envs.batched import Step
from cptrl.policies.actor_critic import Policy
from cptrl.trading.prices.bars import get_timestamps_us
from cptrl.trading.simulator.market import Market

Strategy = Callable[[Step, int], Tensor]
"""Maps the latest step and its index in the episode to target positions, `[episodes]`."""


class PolicyStrategy:
    """A policy as a `Strategy`. With `seed=None` it takes the mode instead of sampling."""

    hidden_state: Any
    action_parameters: Tensor
    """The action distribution's parameters at the latest call."""

    def __init__(self, policy: Policy, market: Market, seed: int | None) -> None:
        self.policy, self.market = policy, market
        times = get_timestamps_us(market.prices)
        self.noise = None if seed is None else torch.from_numpy(generate_noise(seed, times))

    def __call__(self, step: Step, step_index: int) -> Tensor:
        if step.reward is None:
            self.cumulative_reward = step.observation.new_zeros(len(step.observation))
            self.hidden_state = None
        else:
            self.cumulative_reward = self.cumulative_reward + step.reward
        inputs = self.policy.build_inputs(step.observation, step_index, self.cumulative_reward)
        outputs, self.hidden_state = self.policy(inputs, self.hidden_state)
        self.action_parameters, head = outputs.action_parameters[0], self.policy.head
        noise = None if self.noise is None else self.noise[step.state.bar_index].unsqueeze(0)
        return self.market.decode_action(
            head.convert_actions(head.sample_actions(self.action_parameters, None, noise))
        )


def generate_noise(seed: int, timestamps_us: NDArray[np.int64]) -> NDArray[np.float32]:
    """Hash the seed and each timestamp to a uniform sample in [0, 1), with SplitMix64."""
    bits = timestamps_us.view(np.uint64) + np.random.SeedSequence(seed).generate_state(1, np.uint64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(factor)
    return (bits >> np.uint64(40)).astype(np.float32) / np.float32(2**24)


def create_scheduled_strategy(targets: ArrayLike) -> Strategy:
    """Return the strategy that follows precomputed target positions, `[bars]`."""
    schedule = torch.from_numpy(np.array(targets, dtype=np.float32))
    return lambda step, step_index: schedule[step.state.bar_index]


def create_trend_strategy(market: Market) -> Strategy:
    """Return the strategy that is long above the trailing mean price and short below it."""
    allowed = np.array(market.settings.positions)
    short, long = (allowed[np.abs(allowed - side).argmin()] for side in (-1, 1))
    return create_scheduled_strategy(np.where(market.features["trend"] > 0, long, short))
