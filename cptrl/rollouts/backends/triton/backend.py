"""The backend that launches the Triton kernels: weight packing, buffers and launch grids."""

import math
import os
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from cptrl.policies.actor_critic import Policy
from cptrl.rollouts.backend import RolloutBackend

_MAX_WIDTH = 64  # a wider layer's gradient sums do not fit in registers
_MAX_GRADIENT = 64.0  # leaves float16 a factor of 1,000 for growth through time
FORWARD_LAUNCH = {"BLOCK": 64, "num_warps": 4, "num_stages": 1, "enable_fp_fusion": True}
# The largest tile whose gradient sums stay in registers on sm_90.
BACKWARD_LAUNCH = {"BLOCK": 32, "num_warps": 8, "num_stages": 2, "enable_fp_fusion": True}


class TritonBackend(RolloutBackend):
    """One kernel launch a step, and one for the backward pass. Only hidden states are stored."""

    name = "triton"
    dtype = torch.float16
    """Of weights, activations and their gradients. Sums are float32."""

    def __init__(self, policies: Sequence[Policy], stacked: Policy) -> None:
        super().__init__(policies, stacked)
        self._kernels = import_module(f"{__package__}.{stacked.kind}_kernels")
        self._gate_count = 3 if stacked.recurrent else 1
        self._widths = [max(16, 1 << (size - 1).bit_length()) for size in _get_sizes(stacked)]

    @staticmethod
    def supports(policy: Policy) -> bool:
        if policy.device.type == "cuda":
            is_available = torch.cuda.get_device_capability(policy.device) >= (8, 0)
        else:
            is_available = os.environ.get("TRITON_INTERPRET") == "1"
        is_built_in = policy.kind in ("gru", "mlp") and policy.critic is None
        return is_available and is_built_in and max(_get_sizes(policy)) <= _MAX_WIDTH

    @torch.inference_mode()
    def start_rollout(self, step_capacity: int, episode_count: int) -> None:
        self._weights, self._time = self._pack_weights(), 0
        step_count = step_capacity + 1 if self.stacked.recurrent else 1
        shape = (step_count, len(self.policies), episode_count, self._widths[1])
        self._hidden = self._weights[0].new_empty(shape)
        self._hidden[0].zero_()

    def forward_step(self, inputs: Tensor) -> Tensor:
        index, self._time = self._time, self._time + 1
        hidden = (self._hidden[x % len(self._hidden)] for x in (index, index + 1))
        return self._run_forward(inputs.unsqueeze(0), *hidden)[0]

    def forward_sequence(self, inputs: Tensor) -> Tensor:
        self.start_rollout(len(inputs), inputs.shape[-1])
        return self._run_forward(inputs, self._hidden[0], self._hidden[1 % len(self._hidden)])

    @torch.inference_mode()
    def backpropagate(self, inputs: Tensor, readout_gradients: Tensor) -> Sequence[Tensor]:
        (input_width, width, output_width), gates = self._widths, self._gate_count
        tile_count = math.ceil(inputs.shape[-1] / BACKWARD_LAUNCH["BLOCK"])
        shapes = (
            (gates, width, input_width),
            (gates, width, width),
            (width, input_width),
            (width, output_width),
        )
        partial_sums = [inputs.new_empty(len(self.policies), tile_count, *x) for x in shapes]
        # Loss scaling keeps each member's gradients within float16's range.
        largest = readout_gradients.abs().amax(-1, keepdim=True).amax((0, 2), keepdim=True)[0]
        scale = (largest / _MAX_GRADIENT).clamp(min=1e-30)
        scaled = (readout_gradients / scale).contiguous()
        self._launch(
            self._kernels.backward_kernel,
            BACKWARD_LAUNCH,
            inputs,
            self._hidden,
            scaled,
            *partial_sums,
        )
        d_input, d_hidden, d_bias, d_output = (x.sum(1) for x in partial_sums)
        bias_index, size, output_size = self.stacked.input_size, *_get_sizes(self.stacked)[1:]
        d_input, d_hidden = (x[:, :, :size].flatten(1, 2) * scale for x in (d_input, d_hidden))
        d_input_weight, d_input_bias = d_input[..., :bias_index], d_input[..., bias_index]
        d_hidden_weight, d_hidden_bias = (
            d_hidden[..., :size],
            d_bias[:, :size, bias_index] * scale[:, 0],
        )
        d_readout = d_output[:, :size, :output_size].mT * scale, readout_gradients.sum(-1).sum(0)
        if not self.stacked.recurrent:
            return d_input_weight, d_input_bias, d_hidden_weight, d_hidden_bias, *d_readout
        d_hidden_bias = torch.cat([d_input_bias[:, : 2 * size], d_hidden_bias], 1)
        return d_input_weight, d_hidden_weight, d_input_bias, d_hidden_bias, *d_readout

    def _pack_weights(self) -> list[Tensor]:
        """Return the kernels' five weight arguments: transposed, split by gate and padded."""
        (input_width, width, output_width), policy = self._widths, self.stacked
        input_bias: Tensor
        hidden_bias: Tensor
        if policy.recurrent:  # the two biases of the reset and update gates act as their sum
            input_weight, hidden_weight, input_bias, both_biases = policy.body.parameters()
            size = policy.readout.in_features
            input_bias = input_bias + pad(both_biases[:, :-size], (0, size))
            hidden_bias = both_biases[:, -size:]
        else:
            input_weight, input_bias, hidden_weight, hidden_bias = policy.body.parameters()

        def pack(weight: Tensor, gate_count: int, row_count: int, column_count: int) -> Tensor:
            weight = weight.unflatten(1, (gate_count, -1)).mT
            padding = (0, column_count - weight.shape[-1], 0, row_count - weight.shape[-2])
            return pad(weight, padding).contiguous()

        augmented = torch.cat([input_weight, input_bias.unsqueeze(-1)], -1)
        return [
            pack(augmented, self._gate_count, input_width, width).to(self.dtype),
            pack(hidden_weight, self._gate_count, width, width).to(self.dtype),
            pack(hidden_bias.unsqueeze(-1), 1, 1, width),
            pack(policy.readout.weight, 1, width, output_width).to(self.dtype),
            pack(policy.readout.bias.unsqueeze(-1), 1, 1, output_width),
        ]

    def _run_forward(self, inputs: Tensor, hidden: Tensor, next_hidden: Tensor) -> Tensor:
        readouts = inputs.new_empty(
            *inputs.shape[:2], self.stacked.readout.out_features, inputs.shape[-1]
        )
        self._launch(
            self._kernels.forward_kernel, FORWARD_LAUNCH, inputs, hidden, next_hidden, readouts
        )
        return readouts

    def _launch(
        self, kernel: Any, options: dict[str, int], inputs: Tensor, *tensors: Tensor
    ) -> None:
        inputs, policy = inputs if inputs.stride(-1) == 1 else inputs.contiguous(), self.stacked
        step_count, member_count, input_size, episode_count = inputs.shape
        grid = (math.ceil(episode_count / options["BLOCK"]), member_count)
        with torch.cuda.device_of(inputs):
            kernel[grid](
                *(inputs, *inputs.stride()[:3], policy.scaler.scale, policy.scaler.shift),
                *(*self._weights, *tensors, step_count, episode_count),
                *(input_size, policy.readout.out_features, *self._widths),
                **options,
            )


def _get_sizes(policy: Policy) -> tuple[int, int, int]:
    """Return the widths of the inputs with their constant 1, the hidden layers and the readout."""
    return policy.input_size + 1, policy.readout.in_features, policy.readout.out_features
