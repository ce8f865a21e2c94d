"""Action heads: distributions with parameters `[..., parameter_count, episodes]`.

A raw action, `[..., action_dim, episodes]`, is a sample before its conversion to the action space.
Sampling inverts the distribution function at uniform noise of that shape, from the caller.
"""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from cptrl.envs.spaces import get_discrete_ranges
from cptrl.errors import InputError

_MASKED_LOGIT = -1e9  # probability 0, and unlike -inf it leaves the entropy finite


class ActionEvaluation(NamedTuple):
    """`[..., episodes]` each."""

    log_prob: Tensor
    entropy: Tensor
    exploration_term: Tensor
    """The regulariser that the setting `exploration` multiplies."""


class Categorical(nn.Module):
    """One independent choice for each component of a Discrete, MultiDiscrete or MultiBinary space.

    A `mask` has the shape of the logits, and is true where a choice is allowed.
    """

    starts: Tensor

    def __init__(self, space: Space[Any]) -> None:
        super().__init__()
        starts, self.choice_counts = map(list, zip(*get_discrete_ranges(space), strict=True))
        self.parameter_count, self.action_dim = sum(self.choice_counts), len(starts)
        self.shape, self.has_offset = space.shape or (), any(starts)
        self.logit_ranges = list(itertools.pairwise([0, *itertools.accumulate(self.choice_counts)]))
        self.register_buffer("starts", torch.tensor(starts, device="cpu"), persistent=False)

    def sample_actions(self, logits: Tensor, mask: Tensor | None, noise: Tensor | None) -> Tensor:
        """Return raw actions: samples, or the mode if `noise` is None."""
        raw_actions = []
        for index, component in enumerate(self._split_logits(logits, mask)):
            if noise is None:
                raw_actions.append(component.argmax(-2, keepdim=True))
                continue
            cumulative = component.softmax(-2).cumsum(-2)
            uniform = noise if self.action_dim == 1 else noise.narrow(-2, index, 1)
            # Rounding moves the sum off 1. Scaling by it keeps a masked last choice unreachable.
            threshold = uniform * cumulative.narrow(-2, -1, 1)
            raw_actions.append((cumulative <= threshold).sum(-2, keepdim=True))
        return raw_actions[0] if self.action_dim == 1 else torch.cat(raw_actions, -2)

    def convert_actions(self, raw_actions: Tensor) -> Tensor:
        """Return elements of the action space, `[episodes, *shape]`, leading axes flattened."""
        actions = (raw_actions.mT if self.shape else raw_actions).reshape(-1, *self.shape)
        return actions + self.starts.view(self.shape) if self.has_offset else actions

    def evaluate_actions(
        self, logits: Tensor, mask: Tensor | None, raw_actions: Tensor
    ) -> ActionEvaluation:
        components = [x.log_softmax(-2) for x in self._split_logits(logits, mask)]
        chosen = [x.gather(-2, raw_actions.narrow(-2, i, 1)) for i, x in enumerate(components)]
        log_probs = torch.cat(components, -2)
        entropy = -(log_probs.detach().exp() * log_probs.detach()).sum(-2)
        # A log-barrier: unlike the entropy's, its gradient does not vanish at probability 0.
        barrier = (log_probs if mask is None else log_probs * mask).mean(-2) * self.action_dim
        return ActionEvaluation(torch.cat(chosen, -2).sum(-2), entropy, barrier)

    def get_parameters(self, logits: Tensor, mask: Tensor | None) -> Tensor:
        """Return the probability of each choice, `[episodes, parameter_count]`."""
        return torch.cat([x.softmax(-2) for x in self._split_logits(logits, mask)], -2).T

    def _split_logits(self, logits: Tensor, mask: Tensor | None) -> list[Tensor]:
        logits = logits if mask is None else logits.where(mask, _MASKED_LOGIT)
        if self.action_dim == 1:
            return [logits]
        return [logits[..., start:stop, :] for start, stop in self.logit_ranges]


class Gaussian(nn.Module):
    """A normal distribution, with learned mean and standard deviation, for each part of a Box.

    Where both bounds are finite, raw actions of -1 and 1 map to them. Actions are clipped, not
    squashed, so that a bound can be chosen exactly. The methods are those of `Categorical`.
    """

    low: Tensor
    high: Tensor
    center: Tensor
    radius: Tensor
    log_std_offset: Tensor

    def __init__(self, space: spaces.Box) -> None:
        super().__init__()
        self.action_dim, self.shape = spaces.flatdim(space), space.shape
        self.parameter_count = 2 * self.action_dim
        low, high = (
            torch.tensor(bound.ravel(), dtype=torch.float32, device="cpu")
            for bound in (space.low, space.high)
        )
        bounded = (high - low).isfinite()
        center = ((low + high) / 2).where(bounded, torch.zeros_like(low).clamp(low, high))
        radius = ((high - low) / 2).where(bounded, 1.0)
        offset = -bounded.float().unsqueeze(1)  # so that few initial samples are clipped
        constants = {"low": low, "high": high, "center": center, "radius": radius}
        for name, value in {**constants, "log_std_offset": offset}.items():
            self.register_buffer(name, value, persistent=False)

    def sample_actions(self, moments: Tensor, mask: Tensor | None, noise: Tensor | None) -> Tensor:
        mean, log_std = self._split_moments(moments)
        if noise is None:
            return mean
        return mean.addcmul(log_std.exp(), torch.special.ndtri(noise.clamp(min=2**-25)))

    def convert_actions(self, raw_actions: Tensor) -> Tensor:
        actions = self.center.addcmul(self.radius, raw_actions.mT).clamp(self.low, self.high)
        return actions.reshape(-1, *self.shape)

    def evaluate_actions(
        self, moments: Tensor, mask: Tensor | None, raw_actions: Tensor
    ) -> ActionEvaluation:
        mean, log_std = self._split_moments(moments)
        log_normalizer = log_std + math.log(2 * math.pi) / 2
        z_score = (raw_actions - mean) * (-log_std).exp()
        entropy = (log_normalizer + 0.5).sum(-2)
        return ActionEvaluation(-(z_score.square() / 2 + log_normalizer).sum(-2), entropy, entropy)

    def get_parameters(self, moments: Tensor, mask: Tensor | None) -> Tensor:
        """Return the mean and standard deviation before clipping, `[episodes, 2, *shape]`."""
        mean, log_std = self._split_moments(moments)
        parameters = [self.center + self.radius * mean.T, self.radius * log_std.exp().T]
        return torch.stack(parameters, 1).reshape(-1, 2, *self.shape)

    def _split_moments(self, moments: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = moments.chunk(2, -2)
        return mean, (log_std + self.log_std_offset).clamp(-7, 7)


def create_head(space: Space[Any]) -> Categorical | Gaussian:
    """Create the distribution for an action space."""
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return Categorical(space)
    if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
        return Gaussian(space)
    raise InputError(
        f"Actions must be Discrete, MultiDiscrete, MultiBinary or a Box of floats, not {space}."
    )
