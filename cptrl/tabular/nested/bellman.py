"""The Bellman operator of nested shortfall risk, and its derivative."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from cptrl.envs.finite import FiniteMDP
from cptrl.tabular.nested.shortfall_risk import Shortfall, drop_impossible_outcomes

OUTCOMES_PER_CHUNK = {"cpu": 2**17, "cuda": 2**24}  # on a CPU, a chunk fits in the cache
MAX_DENSE_STATES, MAX_DENSE_ENTRIES = 512, 2**24
SWEEPS_PER_CHECK, MAX_CHECKS, SWEEP_TOLERANCE = 16, 256, 0.01


class BellmanOperator:
    """Q(x, a) = shortfall(r + γ V(x')), for values of shape `[*batch, states]`.

    A row is a state-action pair, with index `state * actions + action`.
    """

    def __init__(self, mdp: FiniteMDP, valuation: Shortfall, discount: Tensor) -> None:
        self.mdp, self.valuation, self.batch_shape = mdp, valuation, valuation.batch_shape
        self.discount, self.is_undiscounted = discount, bool((discount == 1).any())
        self.probabilities = probabilities = mdp.probabilities.flatten(0, 1)
        self.next_states = drop_impossible_outcomes(mdp.next_states.flatten(0, 1), probabilities)
        self.rewards = drop_impossible_outcomes(mdp.rewards.flatten(0, 1), probabilities)
        self.rows = torch.arange(len(self.rewards), device=self.rewards.device)
        # Q minus the mean outcome changes slowly between backups, so it warm-starts each root.
        self._risk_premiums = self.rewards.new_zeros(len(self.rows), *self.batch_shape)

    def compute_q(self, values: Tensor, tolerance: Tensor | float = 0.0) -> Tensor:
        """Back up `values` to Q, `[*batch, states, actions]`, with absolute error `tolerance`.

        Q is -∞ for an unavailable action, and 0 in a terminal state.
        """

        def find_roots(rows: Tensor, outcomes: Tensor, probabilities: Tensor) -> Tensor:
            mean = (outcomes * probabilities).sum(-1)
            q = self.valuation(outcomes, probabilities, mean + self._risk_premiums[rows], tolerance)
            self._risk_premiums[rows] = q - mean
            return q

        q = self._map_chunks(find_roots, values).movedim(0, -1)
        q = torch.unflatten(q, -1, (self.mdp.states, -1)).masked_fill(self.mdp.terminal[:, None], 0)
        return q.masked_fill_(~self.mdp.available, -torch.inf)

    def compute_greedy_reward_scale(self, q: Tensor) -> Tensor:
        """Return the largest absolute reward of a greedy action plus the offset, `[*batch, 1]`."""
        rewards = self.rewards[self.rows[:: self.mdp.actions] + q.argmax(-1)]
        return rewards.abs().amax((-2, -1)).unsqueeze(-1) + self.valuation.offset.abs()

    def compute_jacobian(self, values: Tensor, q: Tensor) -> Tensor:
        """Return W at `q = compute_q(values)`, `[*batch, states, actions, outcomes]`."""
        q_by_row = q.flatten(-2).nan_to_num(neginf=0.0).movedim(-1, 0)

        def compute_chunk(rows: Tensor, outcomes: Tensor, probabilities: Tensor) -> Tensor:
            return self.valuation.linearize(outcomes, probabilities, q_by_row[rows]).jacobian

        jacobian = self._map_chunks(compute_chunk, values).movedim(0, -2)
        return torch.unflatten(jacobian, -2, (self.mdp.states, -1))

    def compute_newton_step(self, values: Tensor, q: Tensor, damping: Tensor) -> Tensor:
        """Solve (I - damping γ W) x = max Q - V for x, with W under the greedy actions.

        `damping` is `[*batch, 1]`: 1 gives Newton's step, and 0 that of value iteration.
        """
        max_q, actions = q.max(-1)
        rows = self.rows[:: self.mdp.actions] + actions  # differ across the batch
        next_states, rewards = self.next_states[rows], self.rewards[rows]
        next_values = (self.discount * values).gather(-1, next_states.flatten(-2)).view_as(rewards)
        lotteries = rewards + next_values, self.probabilities[rows]
        outcomes, probabilities = (table.movedim(-2, 0) for table in lotteries)
        jacobian = self.valuation.linearize(outcomes, probabilities, max_q.movedim(-1, 0)).jacobian
        discounts = (damping * self.discount * ~self.mdp.terminal).unsqueeze(-1)
        weights = jacobian.movedim(0, -2) * discounts
        return solve_policy_evaluation(weights, next_states, max_q - values)

    def _map_chunks(self, function: Callable[..., Tensor], values: Tensor) -> Tensor:
        """Concatenate `function(rows, outcomes, probabilities)` over chunks of rows."""
        outcome_count, singleton_dims = self.rewards.shape[-1], [1] * len(self.batch_shape)
        outcomes_per_row = outcome_count * self.batch_shape.numel()
        chunk_size = max(OUTCOMES_PER_CHUNK[values.device.type] // outcomes_per_row, 1)
        discounted, results = self.discount * values, []
        tables = self.rows, self.next_states, self.rewards, self.probabilities
        chunks = zip(*(table.split(chunk_size) for table in tables), strict=True)
        for rows, next_states, rewards, probabilities in chunks:
            next_values = discounted.index_select(-1, next_states.flatten())
            outcomes = (next_values.unflatten(-1, rewards.shape) + rewards).movedim(-2, 0)
            probabilities = probabilities.view(-1, *singleton_dims, outcome_count)
            results.append(function(rows, outcomes.contiguous(), probabilities))
        return torch.cat(results)


def solve_policy_evaluation(weights: Tensor, next_states: Tensor, rewards: Tensor) -> Tensor:
    """Return (I - P)⁻¹ rewards, `[..., states]`.

    Small systems are solved exactly. Large ones use a truncated Neumann series, whose cost, unlike
    a factorisation's, is linear in the state count for any sparsity pattern.

    Args:
        weights: The nonzero entries of each row of P, `[..., states, outcomes]`.
        next_states: The column index of each weight.
        rewards: The right-hand side, `[..., states]`.
    """
    state_count, size = rewards.shape[-1], rewards.numel()
    if state_count <= MAX_DENSE_STATES and size * state_count <= MAX_DENSE_ENTRIES:
        matrix = torch.diag_embed(torch.ones_like(rewards)).scatter_add_(-1, next_states, -weights)
        solution: Tensor = torch.linalg.solve(matrix, rewards.unsqueeze(-1))
        return solution.squeeze(-1)
    rows = torch.arange(size, device=rewards.device).view(*rewards.shape, 1).expand_as(next_states)
    indices = torch.stack([rows, rows - rows % state_count + next_states]).flatten(1)
    with warnings.catch_warnings(action="ignore"):  # torch warns of unchecked and beta layouts
        matrix = torch.sparse_coo_tensor(
            indices, weights.flatten(), (size, size), check_invariants=False
        ).to_sparse_csr()
    solution, term = rewards.clone(), rewards
    tolerance = SWEEP_TOLERANCE * rewards.abs().amax(-1)
    for _ in range(MAX_CHECKS):
        for _ in range(SWEEPS_PER_CHECK):
            term = matrix.mv(term.flatten()).view_as(rewards)
            solution += term
        if (term.abs().amax(-1) <= tolerance).all():
            break
    return solution
