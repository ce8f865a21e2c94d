"""`nn.GRU` and its output layer, with backpropagation through time."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cptrl.policies.actor_critic import Policy
from cptrl.rollouts.backends.manual_backprop.base import ManualBackprop, append_bias


class _Activations(NamedTuple):
    """Views of one step, `[tiles, rows, tile size]` each."""

    features: Tensor  # the inputs, a row of ones and the hidden state: one product gives the gates
    inputs_and_one: Tensor
    one_and_hidden: Tensor
    hidden: Tensor
    gates: Tensor  # reset and update
    reset: Tensor
    update: Tensor
    reset_term: Tensor  # reset * (W_hn hidden + b_hn)
    candidate: Tensor


class ManualGRU(ManualBackprop):
    """candidate = tanh(W_in x + b_in + reset_term); hidden = lerp(candidate, hidden, update)."""

    @staticmethod
    def supports(policy: Policy) -> bool:
        return policy.kind == "gru" and policy.critic is None

    def _count_rows(self) -> int:
        return self.input_size + 1 + 5 * self.hidden_size

    def _create_views(self, activations: Tensor) -> None:
        size, one = self.hidden_size, self.input_size
        features, gates, *rest = activations.split([one + 1 + size, 2 * size, size, size], 2)
        parts = (features[:, :, : one + 1], features[:, :, one:], features[:, :, one + 1 :])
        views = (features, *parts, gates, *gates.chunk(2, 2), *rest)
        self._steps = [_Activations(*step) for step in zip(*views, strict=True)]
        self._ones, (_, tile_count, _, tile_size) = features[:, :, one], features.shape
        self._linear, self._doubled = (
            features.new_empty(tile_count, x, tile_size) for x in (3 * size, size)
        )
        self._gate_terms, self._hidden_term = self._linear.split([2 * size, size], 1)

    def _initialize(self, *parameters: Tensor) -> None:
        input_weight, hidden_weight, input_bias, hidden_bias, readout_weight, readout_bias = (
            parameters
        )
        gate_rows, one = 2 * self.hidden_size, self.input_size
        from_input = append_bias(input_weight, input_bias)
        self._doubled_candidate_weights = 2 * from_input[:, gate_rows:]
        from_input[:, gate_rows:].zero_()
        from_input[..., one].add_(hidden_bias)
        # Here and in the gradients, the layout is the one for which MKL is fastest.
        self._weights = torch.cat([from_input.mT, hidden_weight.mT], 1).mT
        self._readout = torch.cat([readout_bias.unsqueeze(-1), readout_weight], 2)
        self._minus_one = from_input.new_full((), -1)
        self._steps[0].hidden.zero_()
        self._ones.fill_(1)

    def _forward_tiles(self, index: int) -> Tensor:
        current, following = self._steps[index], self._steps[(index + 1) % len(self._steps)]
        torch.bmm(self._weights, current.features, out=self._linear)
        torch.sigmoid(self._gate_terms, out=current.gates)
        torch.mul(current.reset, self._hidden_term, out=current.reset_term)
        # tanh(x) = 2 sigmoid(2x) - 1, which is several times faster than torch's tanh on a CPU.
        doubled = torch.bmm(
            self._doubled_candidate_weights, current.inputs_and_one, out=self._doubled
        )
        doubled.add_(current.reset_term, alpha=2).sigmoid_()
        torch.add(self._minus_one, doubled, alpha=2, out=current.candidate)
        torch.lerp(current.candidate, current.hidden, current.update, out=following.hidden)
        return self._readout.bmm(following.one_and_hidden)

    def _backpropagate_tiles(self, readout_gradients: Tensor) -> Sequence[Tensor]:
        step_count, tile_count, output_size, tile_size = readout_gradients.shape
        size, one, steps = self.hidden_size, self.input_size, self._steps
        # The gradient in everything that is linear in a step's hidden state. That includes the
        # previous step's readout, so the output layer needs no products of its own.
        d_linear = readout_gradients.new_zeros(tile_count, 3 * size + output_size, tile_size)
        d_reset, d_update, d_hidden_term, d_readout = d_linear.split(
            [size, size, size, output_size], 1
        )
        to_hidden = torch.cat(
            [self._weights[..., one + 1 :], self._readout[..., 1:]], 1
        ).mT.contiguous()
        to_hidden[..., -1].zero_()  # the critic does not train the feature extractor
        d_weights = d_linear.new_zeros(tile_count, one + 1 + size, d_linear.shape[1])
        d_candidate_weights = d_linear.new_zeros(tile_count, one + 1, size)
        d_hidden, d_carried, d_candidate = d_linear.new_zeros(3, tile_count, size, tile_size)
        tanh_backward = torch.ops.aten.tanh_backward.grad_input
        steps[step_count].features[:, :one].zero_()
        for time in reversed(range(step_count)):
            current, following = steps[time], steps[time + 1]
            d_readout.copy_(readout_gradients[time])
            d_weights.baddbmm_(following.features, d_linear.mT)
            d_hidden, d_carried = d_carried.baddbmm_(to_hidden, d_linear), d_hidden
            torch.mul(d_hidden, current.update, out=d_carried)
            d_new = d_hidden.sub_(d_carried)
            torch.sub(following.hidden, current.candidate, out=d_update).mul_(d_new)
            tanh_backward(d_new, current.candidate, grad_input=d_candidate)
            torch.mul(d_candidate, current.reset, out=d_hidden_term)
            torch.sub(d_candidate, d_hidden_term, out=d_reset).mul_(current.reset_term)
            d_candidate_weights.baddbmm_(current.inputs_and_one, d_candidate.mT)
        d_readout.zero_()
        d_weights = d_weights.baddbmm_(steps[0].features, d_linear.mT).mT
        from_hidden, readout = d_weights[..., one:].split([3 * size, output_size], 1)
        from_input = torch.cat([d_weights[:, : 2 * size, : one + 1], d_candidate_weights.mT], 1)
        weights = (from_input[..., :one], from_hidden[..., 1:])
        return (
            *weights,
            from_input[..., one],
            from_hidden[..., 0],
            readout[..., 1:],
            readout[..., 0],
        )
