"""Two ReLU layers and their output layer."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cptrl.policies.actor_critic import Policy
from cptrl.rollouts.backends.manual_backprop.base import ManualBackprop, append_bias

_MIN_STEPWISE_WIDTH = 256  # with fewer episodes, all steps are processed as one


class ManualMLP(ManualBackprop):
    """Each step stores each layer's inputs, followed by a row of ones."""

    @staticmethod
    def supports(policy: Policy) -> bool:
        return policy.kind == "mlp" and policy.critic is None

    def forward_sequence(self, inputs: Tensor) -> Tensor:
        if inputs.shape[-1] >= _MIN_STEPWISE_WIDTH:
            return super().forward_sequence(inputs)
        readouts = super().forward_sequence(_fold_steps(inputs))[0]
        return readouts.view(*readouts.shape[:2], len(inputs), -1).movedim(2, 0)

    def backpropagate(self, inputs: Tensor, readout_gradients: Tensor) -> Sequence[Tensor]:
        is_folded = self._layout[1] != inputs.shape[-1]
        return super().backpropagate(
            inputs, _fold_steps(readout_gradients) if is_folded else readout_gradients
        )

    def _count_rows(self) -> int:
        return self.input_size + 2 * self.hidden_size + 3

    def _create_views(self, activations: Tensor) -> None:
        layers = activations.split([self.input_size + 1, *[self.hidden_size + 1] * 2], 2)
        self._ones = [layer[:, :, -1] for layer in layers]
        self._linear = (
            torch.empty_like(activations[:2, :, : self.hidden_size]).contiguous().unbind()
        )
        self._augmented = list(zip(*layers, strict=True))
        self._layer_inputs = list(zip(*(layer[:, :, :-1] for layer in layers), strict=True))

    def _initialize(self, *parameters: Tensor) -> None:
        self._weights = list(map(append_bias, parameters[::2], parameters[1::2]))
        for ones in self._ones:
            ones.fill_(1)

    def _forward_tiles(self, index: int) -> Tensor:
        layer_inputs, augmented = self._layer_inputs[index], self._augmented[index]
        for layer in (0, 1):
            linear = torch.bmm(self._weights[layer], augmented[layer], out=self._linear[0])
            torch.clamp_min(linear, 0, out=layer_inputs[layer + 1])
        return self._weights[2].bmm(augmented[2])

    def _backpropagate_tiles(self, readout_gradients: Tensor) -> Sequence[Tensor]:
        # MKL is fastest if a product's longer side is its columns, so the hidden layers' gradients
        # are accumulated transposed.
        d_weights = [x.new_zeros(x.mT.shape) for x in self._weights[:2]]
        d_readout = torch.zeros_like(self._weights[2])
        transposed = [
            weights[..., :-1].mT.clone(memory_format=torch.contiguous_format)
            for weights in self._weights
        ]
        transposed[2][..., -1].zero_()  # the critic does not train the feature extractor
        relu_backward = torch.ops.aten.threshold_backward.grad_input
        steps = zip(readout_gradients, self._layer_inputs, self._augmented, strict=False)
        for d_linear, layer_inputs, augmented in steps:
            d_readout.baddbmm_(d_linear, augmented[2].mT)
            for layer in (1, 0):
                d_linear = torch.bmm(transposed[layer + 1], d_linear, out=self._linear[layer])
                relu_backward(d_linear, layer_inputs[layer + 1], 0, grad_input=d_linear)
                d_weights[layer].baddbmm_(augmented[layer], d_linear.mT)
        gradients = (d_weights[0].mT, d_weights[1].mT, d_readout)
        return [part for d in gradients for part in (d[..., :-1], d[..., -1])]


def _fold_steps(tensor: Tensor) -> Tensor:
    """Reshape `[steps, members, rows, episodes]` to one step of `steps * episodes` episodes."""
    return tensor.movedim(0, 2).flatten(2).unsqueeze(0)
