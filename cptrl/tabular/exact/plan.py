"""A policy that depends on the time, the state and the cumulative reward."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from cptrl.errors import InputError
from cptrl.utils.tensors import Numbers, as_float_tensor
from cptrl.utils.validation import validate_integer


class DecisionRule(NamedTuple):
    """The reachable (state, total) nodes at one time, sorted, and the policy at each."""

    states: Tensor
    totals: Tensor
    probabilities: Tensor
    """`[nodes, actions]`."""


@dataclass(frozen=True, eq=False)
class Plan:
    """The result of `optimal_plan`, callable as `plan(time, states, totals)`."""

    value: float
    """The exact CPT value of following the plan."""
    steps: list[DecisionRule] = field(repr=False)

    def __call__(self, time: int, states: Numbers, totals: Numbers = 0.0) -> Tensor:
        """Return action probabilities, `[..., actions]`.

        Args:
            time: Number of steps already taken.
            states: State indices, `[...]`.
            totals: Cumulative discounted rewards, `[...]`. Each is rounded to the nearest
                reachable one.
        """
        validate_integer("time", time, 0, len(self.steps) - 1)
        rule, states = self.steps[time], as_float_tensor(states)
        queries = states.to(rule.states), as_float_tensor(totals).to(rule.totals)
        indices = self._find_nearest_nodes(time, *torch.broadcast_tensors(*queries))
        return rule.probabilities[indices].to(states.device, copy=True)

    def _find_nearest_nodes(self, time: int, states: Tensor, totals: Tensor) -> Tensor:
        rule = self.steps[time]
        levels, level_indices = rule.totals.unique(return_inverse=True)
        keys = rule.states * len(levels) + level_indices
        queries = states * len(levels) + torch.searchsorted(levels, totals.contiguous())
        upper = torch.searchsorted(keys, queries)
        neighbors = torch.stack([upper - 1, upper], -1).clamp(0, len(keys) - 1)
        distances = (rule.totals[neighbors] - totals.unsqueeze(-1)).abs()
        distances[rule.states[neighbors] != states.unsqueeze(-1)] = torch.inf
        distance, nearest = distances.min(-1, keepdim=True)
        if len(unreachable := states[distance.squeeze(-1).isinf()]):
            raise InputError(f"No active episode reaches state {unreachable[0]} at time {time}.")
        return neighbors.gather(-1, nearest).squeeze(-1)
