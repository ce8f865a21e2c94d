"""Greedy and softmax policies over a Q-table."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from cptrl.errors import InputError
from cptrl.policies.actor_critic import Policy, PolicyOutput
from cptrl.tabular.q_learning.space_indexing import count_states, to_state_indices
from cptrl.utils.tensors import Numbers, as_float_tensor

TIE_TOLERANCE = 1e-9
GREEDY_LOGIT_RANGE = 1e8  # its negative still exceeds the logit of a masked action
MAX_TABLE_ENTRIES = 50_000_000


def compute_action_probabilities(q: Tensor, beta: Numbers | None) -> Tensor:
    """Return softmax(β Q), or the uniform distribution over greedy actions if `beta` is None.

    Args:
        q: Action values, `[..., actions]`, with -∞ for unavailable actions.
        beta: Inverse temperature, broadcast against `q`.
    """
    return _compute_logits(q, beta).softmax(-1)


def _compute_logits(q: Tensor, beta: Numbers | None) -> Tensor:
    max_q = q.amax(-1, keepdim=True)
    if beta is None:
        return torch.zeros_like(q).masked_fill(q < max_q - TIE_TOLERANCE * max_q.abs(), -torch.inf)
    beta = as_float_tensor(beta).to(q)
    if not (beta.isfinite() & (beta >= 0)).all():
        raise InputError(f"beta must be a number of at least 0, got {beta.tolist()}.")
    return (beta * (q - max_q).nan_to_num(neginf=0.0)).masked_fill(q.isneginf(), -torch.inf)


class TablePolicy(Policy):
    """A `Policy` whose logits come from Q, `[states, actions]` or `[time, states, actions]`."""

    q: Tensor

    def __init__(
        self, env: Any, beta: float | None, finite_horizon: bool, device: torch.device
    ) -> None:
        state_count = count_states(env.observation_space)
        shape = [*[env.horizon] * finite_horizon, state_count, int(env.action_space.n)]
        if math.prod(shape) > MAX_TABLE_ENTRIES:
            raise InputError(f"Q{shape} exceeds {MAX_TABLE_ENTRIES:,} entries. Use CPTPG.")
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            super().__init__(
                env.observation_space, env.action_space, env.horizon, nn.Identity(), 1, True
            )
        self.beta, self.state_count, self.input_size = beta, state_count, 1  # the row index
        self.register_buffer("q", torch.zeros(shape, dtype=torch.float64, device="cpu"))
        self.to(device).requires_grad_(False)

    def build_inputs(
        self, observation: Any, time: int | Tensor, cumulative_reward: Tensor
    ) -> Tensor:
        """Return the table row of each episode, `[1, 1, episodes]`."""
        states = to_state_indices(self.observation_space, observation, cumulative_reward.device)
        return (states + time * self.state_count * (self.q.ndim == 3)).view(1, 1, -1)

    def forward(self, inputs: Tensor, hidden_state: Any = None) -> tuple[PolicyOutput, Any]:
        """Return the logits, and values of zero."""
        q = self.q.flatten(0, -2)[inputs[:, 0]]
        # Greedy is a low-temperature softmax, so masking the best action selects the second best.
        q_range = (q.amax(-1, keepdim=True) - q).nan_to_num(posinf=0.0).amax(-1, keepdim=True)
        beta = GREEDY_LOGIT_RANGE / q_range.clamp(min=1e-290) if self.beta is None else self.beta
        logits = _compute_logits(q, beta).clamp(min=-2 * GREEDY_LOGIT_RANGE)
        return PolicyOutput.unpack(pad(logits.float(), (0, 1)).mT), None
