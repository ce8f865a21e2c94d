"""An MDP as a graph of (time, state, cumulative reward) nodes, with sweeps batched over policies.

Arrays are NumPy, for SciPy's sparse products, and their last dimension indexes the policy. Policies
are probabilities, `[actions, nodes, policies]`. A payoff assigns a number to each outcome,
`[outcomes, policies]`, and a lottery a probability.
"""

from copy import deepcopy
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array
from torch import Tensor

from cptrl.envs.finite import FiniteMDP
from cptrl.tabular.exact.tree import BYTES_PER_BRANCH, MEMORY_ADVICE, TreeExpander
from cptrl.utils.devices import check_memory

type Array = NDArray[Any]


class UnrolledMDP:
    """The graph of all nodes that any policy can reach in `mdp`, on the CPU.

    Attributes:
        times, states, totals: The nodes, each `[nodes]`, sorted in that order.
        available: Action mask of each node, `[actions, nodes, 1]`.
        outcomes: The possible returns, in increasing order.
        layers: For each time, the slice of its nodes and their transition matrix. Its rows are
            (action, node) pairs, and its columns the outcomes and then the next layer's nodes.
    """

    def __init__(self, mdp: FiniteMDP, max_branches: int) -> None:
        advice = "Shorten the horizon, round the rewards or raise max_branches."
        mdp = deepcopy(mdp).cpu() if isinstance(mdp, FiniteMDP) else mdp
        expander = TreeExpander(mdp, max_branches, advice)
        states = expander.start_states
        totals = torch.zeros_like(mdp.start[states])
        self.start, self.branch_count = mdp.start[states].numpy()[:, None], 0
        nodes, edges = [], []
        returns: list[Tensor] = []
        while len(states):
            time = len(returns)
            nodes.append((torch.full_like(states, time), states, totals))
            branches = expander.expand_nodes(time, states, totals, mdp.available[states])
            rows = torch.cat([x.actions * len(states) + x.parents for x in branches])
            self.branch_count += len(rows)
            check_memory(self.branch_count * BYTES_PER_BRANCH // 2, "cpu", MEMORY_ADVICE)
            states, totals, children = expander.merge_nodes(branches[1])
            edges.append((torch.cat([x.probabilities for x in branches]), rows, children))
            returns.append(branches[0].totals)

        columns = zip(*nodes, strict=True)
        self.times, self.states, self.totals = (torch.cat(column).numpy() for column in columns)
        self.available = mdp.available.numpy().T.take(self.states, 1)[..., None]
        self.outcomes, inverse = expander.merge_totals(torch.cat(returns))
        self.layers: list[tuple[slice, csr_array]] = []
        outcome_count, outcome_indices = len(self.outcomes), inverse.split(list(map(len, returns)))
        for time, (entries, rows, children) in enumerate(edges):
            first, last, child_last = self.times.searchsorted([time, time + 1, time + 2])
            targets = torch.cat([outcome_indices[time], children + outcome_count])
            shape = mdp.actions * (last - first), outcome_count + child_last - last
            matrix = csr_array((entries.numpy(), (rows.numpy(), targets.numpy())), shape=shape)
            self.layers.append((slice(first, last), matrix))
        self._transposes = [matrix.T for _, matrix in self.layers]

    def compute_action_values(self, payoffs: Array, policies: Array | None = None) -> Array:
        """Return the expected payoff of each action, `[actions, nodes, policies]`.

        Later actions follow `policies`, or by default maximise the expected payoff.
        """
        q, values = np.empty((*self.available.shape[:2], payoffs.shape[1])), payoffs[:0]
        for nodes, matrix in reversed(self.layers):
            layer_q = q[:, nodes]
            layer_q[:] = (matrix @ np.concatenate([payoffs, values])).reshape(layer_q.shape)
            if policies is None:
                layer_q[~self.available[:, nodes, 0]] = -np.inf
            values = layer_q.max(0) if policies is None else (layer_q * policies[:, nodes]).sum(0)
        return q

    def compute_greedy_policies(self, payoffs: Array) -> Array:
        """Return the deterministic policy that maximises the expectation of each payoff."""
        return select_greedy_actions(self.compute_action_values(payoffs))

    def propagate_mass(self, policies: Array) -> tuple[Array, Array]:
        """Return the lotteries of `policies`, and their node occupancies, `[nodes, policies]`."""
        outcome_count, occupancies = len(self.outcomes), [self.start.repeat(policies.shape[2], 1)]
        lotteries = np.zeros((outcome_count, policies.shape[2]))
        for (nodes, _), transpose in zip(self.layers, self._transposes, strict=True):
            flows = policies[:, nodes] * occupancies[-1]
            masses = transpose @ flows.reshape(-1, flows.shape[2])
            lotteries += masses[:outcome_count]
            occupancies.append(masses[outcome_count:])
        return lotteries, np.concatenate(occupancies)

    def compute_lotteries(self, policies: Array) -> Array:
        """Return the probability of each outcome under each policy."""
        return self.propagate_mass(policies)[0]

    def compute_flows(self, policies: Array) -> Array:
        """Return the occupancy of each (action, node), with a tiny floor at unvisited nodes."""
        flows: Array = policies * (self.propagate_mass(policies)[1] + 1e-200)
        return flows


def select_greedy_actions(q: Array) -> Array:
    """Return the one-hot mask of the first maximum of `q` along its first dimension."""
    is_greedy: Array = q == q.max(0)
    for action in range(1, len(q)):  # faster than argmax along a leading dimension
        is_greedy[action] &= ~is_greedy[:action].any(0)
    return is_greedy
