"""Adam in the eigenbasis of each layer's gradients: one-sided SOAP (Vyas et al., 2024).

A policy's inputs and features are strongly correlated, so plain Adam converges slowly along the
directions that decide the last few percent of value. Before `update_eigenbasis`, this is Adam.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

_BETA_1, _BETA_2, _EPSILON = 0.9, 0.99, 1e-7
_MAX_EIGENBASIS_SIZE = 512  # a wider layer keeps plain Adam, as its eigenbasis would cost too much
_TIE_BREAK = 1e-9  # relative to the covariance's trace


class _Moments(nn.Module):
    """One parameter's running moments. Adam's two are in its eigenbasis, if it has one."""

    mean: Tensor
    square: Tensor
    covariance: Tensor | None
    basis: Tensor | None

    def __init__(self, parameter: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros_like(parameter))
        self.register_buffer("square", torch.zeros_like(parameter))
        has_basis = parameter.ndim == 2 and parameter.shape[1] <= _MAX_EIGENBASIS_SIZE
        identity = parameter.new_ones(parameter.shape[1]).diag() if has_basis else None
        self.register_buffer("basis", identity)
        self.register_buffer("covariance", None if identity is None else 0 * identity.double())

    def compute_direction(self, gradient: Tensor, epsilon: Tensor) -> Tensor:
        if self.basis is not None and self.covariance is not None:
            precise = gradient.double()
            self.covariance.baddbmm_(precise.mT, precise, beta=_BETA_2, alpha=1 - _BETA_2)
            gradient = gradient.bmm(self.basis)
        self.mean.lerp_(gradient, 1 - _BETA_1)
        self.square.lerp_(gradient * gradient, 1 - _BETA_2)
        direction = self.mean / self.square.sqrt().add_(epsilon)
        return direction if self.basis is None else direction.bmm(self.basis.mT)

    def update_eigenbasis(self) -> None:
        if self.basis is None or self.covariance is None:
            return
        # Equal eigenvalues would let rounding choose the basis, so that results depend on the
        # device and on a population's size. A tiny diagonal separates them.
        diagonal = self.covariance.diagonal(0, 1, 2)
        trace = diagonal.sum(-1).clamp(min=1e-100).view(-1, 1, 1)
        offsets = (
            torch.ones_like(diagonal).cumsum(-1).diag_embed() * _TIE_BREAK / diagonal.shape[-1]
        )
        basis = torch.linalg.eigh(self.covariance / trace + offsets).eigenvectors.float()
        rotation = self.basis.mT @ basis
        self.mean.copy_(self.mean @ rotation)
        self.square.copy_(self.square @ rotation.square())
        self.basis.copy_(basis)


class SOAP(nn.Module):
    """The optimiser state of one policy. Its methods need the member axis of `stack_modules`.

    Args:
        parameters: The policy's trainable parameters.
        learning_rate_multipliers: Each parameter's factor on the learning rate.
    """

    steps: Tensor

    def __init__(
        self, parameters: Sequence[Tensor], learning_rate_multipliers: Sequence[float]
    ) -> None:
        super().__init__()
        self._multipliers = learning_rate_multipliers
        self._moments = [_Moments(parameter) for parameter in parameters]
        self.moments = nn.ModuleList(self._moments)
        self.register_buffer("steps", parameters[0].new_zeros(()))

    @torch.no_grad()
    def step(self, parameters: Sequence[Tensor], gradient: Tensor, learning_rate: Tensor) -> None:
        """Descend `gradient`, `[members, all parameters]`, without reading the device."""
        self.steps += 1
        correction = (1 - _BETA_2**self.steps).sqrt()
        step_size = learning_rate.float().view(-1) * correction / (1 - _BETA_1**self.steps)
        epsilon = _EPSILON * correction
        gradients = gradient.split([parameter[0].numel() for parameter in parameters], 1)
        for parameter, moments, multiplier, part in zip(
            parameters, self._moments, self._multipliers, gradients, strict=True
        ):
            shape = (-1, *[1] * (parameter.ndim - 1))
            direction = moments.compute_direction(part.view_as(parameter), epsilon.view(shape))
            parameter.addcmul_(direction, step_size.view(shape), value=-multiplier)

    @torch.no_grad()
    def update_eigenbasis(self) -> None:
        """Align each basis with the recent gradients. This synchronises with a GPU."""
        for moments in self._moments:
            moments.update_eigenbasis()
