"""Input normalisation, kept inside the policy so that it is saved and loaded with it."""

import torch
from torch import Tensor, nn

CLIP_LIMIT = 10.0  # in standard deviations


class RunningNormalizer(nn.Module):
    """Standardises each input by its moments over the training episodes so far.

    Inputs are `[steps, size, episodes]`, or `[steps, members, size, episodes]` once stacked.
    """

    sums: Tensor
    scale: Tensor
    shift: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("sums", torch.zeros(3, size, 1, dtype=torch.float64, device="cpu"))
        self.register_buffer("scale", torch.ones(size, 1, dtype=torch.float32, device="cpu"))
        self.register_buffer("shift", torch.zeros(size, 1, dtype=torch.float32, device="cpu"))

    def forward(self, inputs: Tensor, out: Tensor | None = None) -> Tensor:
        normalized = torch.addcmul(self.shift, inputs, self.scale, out=out)
        return normalized.clamp_(-CLIP_LIMIT, CLIP_LIMIT)

    @staticmethod
    def compute_moments(inputs: Tensor, active_mask: Tensor | None) -> Tensor:
        """Return each input's count, sum and sum of squares, `[..., 3, size, 1]`."""
        inputs = inputs.to(torch.float64, copy=True)
        weights = inputs.new_ones(()) if active_mask is None else active_mask.double()
        weights = weights.expand_as(inputs[..., 0, :]).unsqueeze(-2)
        sums = inputs.mul_(weights).sum((0, -1))
        moments = [weights.sum((0, -1)).expand_as(sums), sums, inputs.square_().sum((0, -1))]
        return torch.stack(moments, -2).unsqueeze(-1)

    def update(self, moments: Tensor) -> None:
        """Accumulate a result of `compute_moments`, unless it is not finite."""
        self.sums += moments.where(moments.sum((-3, -2), keepdim=True).isfinite(), 0.0)
        count, *totals = self.sums.unbind(-3)
        mean, mean_square = (total / count.clamp(min=1) for total in totals)
        variance = mean_square - mean * mean
        scale = variance.rsqrt().where(variance > 1e-12 * mean_square, 1.0)
        self.scale.copy_(scale)
        self.shift.copy_(-mean * scale)
