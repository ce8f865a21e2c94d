"""The reference backend: each member's own module, differentiated by autograd."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cptrl.policies.actor_critic import Policy
from cptrl.rollouts.backend import RolloutBackend


class EagerBackend(RolloutBackend):
    name = "eager"

    @staticmethod
    def supports(policy: Policy) -> bool:
        return True

    def start_rollout(self, step_capacity: int, episode_count: int) -> None:
        self._link_parameters()
        self._hidden_states: list[Any] = [None] * len(self.policies)
        self._readouts: Tensor | None = None

    def forward_step(self, inputs: Tensor) -> Tensor:
        readouts = []
        for index, policy in enumerate(self.policies):
            member_inputs = inputs[index : index + 1]
            output, self._hidden_states[index] = policy(member_inputs, self._hidden_states[index])
            readouts.append(output.pack())
        return readouts[0] if len(readouts) == 1 else torch.cat(readouts)

    @torch.enable_grad()
    def forward_sequence(self, inputs: Tensor) -> Tensor:
        self._link_parameters()
        outputs = [policy(inputs[:, index])[0] for index, policy in enumerate(self.policies)]
        self._readouts = torch.stack([output.pack() for output in outputs], 1)
        return self._readouts.detach()

    def backpropagate(self, inputs: Tensor, readout_gradients: Tensor) -> Sequence[Tensor]:
        if self._readouts is None:  # a rollout builds no autograd graph
            self.forward_sequence(inputs)
        readouts, self._readouts = self._readouts, None
        assert readouts is not None
        parameters = [x for policy in self.policies for x in policy.parameters()]
        trainable = [x for x in parameters if x.requires_grad]
        # A scalar, because passing grad_outputs imports sympy, which takes a second.
        with torch.enable_grad():
            product = (readouts * readout_gradients).sum()
        results = iter(torch.autograd.grad(product, trainable, materialize_grads=True))
        gradients = [next(results) if x.requires_grad else torch.zeros_like(x) for x in parameters]
        self._link_parameters()
        count = len(parameters) // len(self.policies)
        return [torch.stack(gradients[index::count]) for index in range(count)]

    def _link_parameters(self) -> None:
        """Restore weights that a `forward` moved out of the stack, as `flatten_parameters` does."""
        for index, policy in enumerate(self.policies if self.stacked.kind == "custom" else ()):
            for parameter, stacked in zip(
                policy.parameters(), self.stacked.parameters(), strict=True
            ):
                if parameter.data_ptr() != (row := stacked.data[index]).data_ptr():
                    parameter.data = row
