"""The interface through which rollouts and updates run the members' networks."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from cptrl.policies.actor_critic import Policy


class RolloutBackend(ABC):
    """Forward and backward passes of a population of policies with one architecture.

    Inputs are `[members, input_size, episodes]` a step. A readout is the output layer's result,
    `[members, head.parameter_count + 1, episodes]`, which `PolicyOutput.unpack` splits.

    Args:
        policies: Each member's policy.
        stacked: The same weights with a leading member axis, from `stack_modules`.
    """

    name: ClassVar[str]

    def __init__(self, policies: Sequence[Policy], stacked: Policy) -> None:
        self.policies, self.stacked = policies, stacked

    @staticmethod
    @abstractmethod
    def supports(policy: Policy) -> bool:
        """Return whether this backend can run `policy` on its device."""

    @abstractmethod
    def start_rollout(self, step_capacity: int, episode_count: int) -> None:
        """Read the weights and reset the hidden state. `step_capacity` steps are recorded."""

    @abstractmethod
    def forward_step(self, inputs: Tensor) -> Tensor:
        """Advance one step, and return its readout."""

    @torch.inference_mode()
    def forward_sequence(self, inputs: Tensor) -> Tensor:
        """Record whole episodes, `[steps, members, input_size, episodes]`. Returns the readouts."""
        self.start_rollout(len(inputs), inputs.shape[-1])
        return torch.stack([self.forward_step(step) for step in inputs])

    @abstractmethod
    def backpropagate(self, inputs: Tensor, readout_gradients: Tensor) -> Sequence[Tensor]:
        """Return the gradient, `[members, ...]`, of each of the policy's parameters.

        Args:
            inputs: The inputs of the episodes that were last recorded.
            readout_gradients: The loss's gradient in each step's readout.
        """
