"""Expansion of all histories by one step, and merging of those that reach the same node.

A node is a (state, total) pair at one time, where the total is the cumulative discounted reward.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from cptrl.envs.finite import FiniteMDP
from cptrl.errors import InputError
from cptrl.utils.devices import check_memory

MAX_BRANCHES = 6_000_000
BYTES_PER_BRANCH = 200
MEMORY_ADVICE = "Shorten the horizon, round the rewards, or lower max_histories of value_bounds."
MIN_BRANCHES_PER_STEP = 500  # the fixed cost of a step, in branches
REWARD_TOLERANCE, TOTAL_TOLERANCE = 1e-11, 1e-14  # relative rounding errors of equal totals


class Branches(NamedTuple):
    """The edges out of a set of nodes: one entry for each node, action and outcome."""

    parents: Tensor
    actions: Tensor
    probabilities: Tensor
    """The probability of the outcome, given the action."""
    states: Tensor
    rewards: Tensor
    totals: Tensor

    def select(self, indices: Tensor) -> "Branches":
        return Branches(*(column.index_select(0, indices) for column in self))


class TreeExpander:
    """Unrolls an MDP step by step, and raises with `advice` after `max_branches` in total."""

    def __init__(
        self, mdp: FiniteMDP, max_branches: float, advice: str, branch_bytes: int = BYTES_PER_BRANCH
    ) -> None:
        if not isinstance(mdp, FiniteMDP):
            raise InputError(f"mdp must be a FiniteMDP, got {type(mdp).__name__}.")
        if mdp.horizon is None:
            raise InputError("The episodes of mdp have unbounded length. Set its horizon.")
        self.mdp, self.horizon = mdp, mdp.horizon
        self.start_states = mask_to_indices(mdp.start > 0)
        self._support = mdp.probabilities > 0
        # The median, so that a prohibitive penalty on some actions merges no ordinary totals.
        magnitudes = mdp.rewards[self._support & (mdp.rewards != 0)].abs().unique()
        self._tolerance = REWARD_TOLERANCE * float(magnitudes.median()) if len(magnitudes) else 0.0
        self._remaining_branches, self._branch_bytes = max_branches, branch_bytes
        self._limit_message = f"The problem unrolls into over {max_branches:,} branches. {advice}"

    def expand_nodes(
        self, time: int, states: Tensor, totals: Tensor, action_mask: Tensor
    ) -> tuple[Branches, Branches]:
        """Return the terminal and the continuing branches of the actions in `action_mask`.

        Args:
            time: Time step of the nodes.
            states, totals: The nodes, each `[nodes]`.
            action_mask: The actions to expand, `[nodes, actions]`.
        """
        mdp = self.mdp
        support = self._support.index_select(0, states) & action_mask.unsqueeze(-1)
        branch_count = int(support.count_nonzero())
        self._remaining_branches -= max(branch_count, MIN_BRANCHES_PER_STEP)
        if self._remaining_branches < 0:
            raise InputError(self._limit_message)
        check_memory(branch_count * self._branch_bytes, states.device, MEMORY_ADVICE)
        parents, actions, outcomes = support.nonzero().T
        index = (states.take(parents) * mdp.actions + actions) * support.shape[-1] + outcomes
        rewards = mdp.rewards.take(index) * mdp.discount**time
        states, totals = mdp.next_states.take(index), totals.take(parents) + rewards
        edges = Branches(parents, actions, mdp.probabilities.take(index), states, rewards, totals)
        done = mdp.terminal.take(states) | (time + 1 == self.horizon)
        return edges.select(mask_to_indices(done)), edges.select(mask_to_indices(~done))

    def merge_totals(self, totals: Tensor) -> tuple[Tensor, Tensor]:
        """Return the sorted unique `totals`, up to rounding, and the inverse index."""
        levels, inverse = totals.unique(return_inverse=True)
        gaps = levels.diff(prepend=levels.new_full((1,), -torch.inf))
        is_new = gaps > self._tolerance + TOTAL_TOLERANCE * levels.abs()
        return levels[is_new], (is_new.cumsum(0) - 1).take(inverse)

    def merge_nodes(self, branches: Branches) -> tuple[Tensor, Tensor, Tensor]:
        """Return the states and totals of the sorted unique child nodes, and the inverse index."""
        levels, level_indices = self.merge_totals(branches.totals)
        keys, inverse = (branches.states * len(levels) + level_indices).unique(return_inverse=True)
        return keys // len(levels), levels.take(keys % len(levels)), inverse


def mask_to_indices(mask: Tensor) -> Tensor:
    """Return the indices of the true entries of the one-dimensional `mask`."""
    return mask.nonzero().squeeze(-1)
