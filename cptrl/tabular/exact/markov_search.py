"""Search over Markov policies, which depend only on the time and the state.

A mixture of Markov policies is not Markov, so the search ascends the probability table directly.
Tables are `[actions, cells, tables]`, with one cell for each reachable (time, state) pair.
"""

from itertools import chain

import numpy as np

from cptrl.tabular.exact.local_search import (
    REFINEMENT_SCHEDULE,
    interpolate,
    maximize_on_simplex,
    normalize,
    rank_distinct,
    sample_smoothing,
    search_line,
)
from cptrl.tabular.exact.objective import Objective, Smoothing
from cptrl.tabular.exact.starting_points import generate_threshold_rules, select_starts
from cptrl.tabular.exact.unrolled_mdp import Array, UnrolledMDP, select_greedy_actions

MAX_EVALUATIONS = 60
MAX_JOINT_TABLES = 48  # they share one quasi-Newton solver, which slows with more
COARSE_SCHEDULE = Smoothing(0.2, 0.1), Smoothing(0.1, 0.01)
COORDINATE_STEP_COUNT = 16
CANDIDATE_COUNT = 3


class MarkovSearch:
    """A multistart search that advances up to `start_count` tables in one batch."""

    def __init__(
        self, tree: UnrolledMDP, objective: Objective, start_count: int, rng: np.random.Generator
    ) -> None:
        self.tree, self.objective, self.start_count, self.rng = tree, objective, start_count, rng
        keys = tree.times * (tree.states.max() + 1) + tree.states
        _, self._first_nodes, self._cell_indices = np.unique(keys, True, True)
        self._available = tree.available[:, self._first_nodes]

    def find_policy(self, guide: Array) -> Array:
        """Return the best Markov policy found, `[actions, nodes, 1]`.

        Args:
            guide: The best history-dependent policy, whose projection is one starting point.
        """
        tree, count, rng = self.tree, self.start_count, self.rng
        projection = normalize(self._sum_by_cell(tree.compute_flows(guide)))
        upper_bound = self.objective.compute_values(tree.compute_lotteries(guide))
        if np.isclose(self._compute_values(projection), upper_bound, 1e-9, 0):
            return self._to_policies(projection)

        noise = rng.exponential(size=(*projection.shape[:2], count)) ** 2 * self._available
        tables = np.dstack([projection + 0.01 * self._available, noise[..., :MAX_JOINT_TABLES]])
        for smoothing in COARSE_SCHEDULE:
            tables = self._optimize_tables(normalize(tables), smoothing)
        rules = (generate_threshold_rules(tree, x, count, rng) for x in (tree.times, tree.states))
        batches = chain(*rules, [self._to_policies(select_greedy_actions(noise))])
        starts = select_starts(tree, self.objective, batches, count, rng)[:, self._first_nodes]
        tables = np.dstack([projection, tables, starts])
        for _ in range(COORDINATE_STEP_COUNT):
            tables = self._take_coordinate_step(tables)
        for stage, smoothing in enumerate(REFINEMENT_SCHEDULE):
            tables = self._select_best(tables, max(CANDIDATE_COUNT - stage, 1))
            candidates = np.dsplit(tables, tables.shape[2])
            refined = [self._optimize_tables(table, smoothing) for table in candidates]
            tables = np.dstack([*refined, tables])
        return self._to_policies(self._select_best(tables, 1))

    def _take_coordinate_step(self, tables: Array) -> Array:
        """Move each table's rule for one time step towards the greedy rule.

        The lottery is linear in that rule, so the line search is exact and can take long steps.
        """
        smoothing = sample_smoothing(tables.shape[2], self.rng)
        lotteries, _, gradients = self._compute_gradients(tables, smoothing)
        greedy = select_greedy_actions(np.where(self._available, gradients, -np.inf))
        gains = (gradients * (greedy - tables)).sum(0)
        # The noise keeps a table from retrying a time step where the line search failed.
        cells = (gains * self.rng.exponential(size=gains.shape) ** 3).argmax(0)
        times = self.tree.times[self._first_nodes]
        targets = np.where(times[:, None] == times[cells], greedy, tables)
        target_lotteries = self.tree.compute_lotteries(self._to_policies(targets))
        step_sizes = search_line(self.objective, lotteries, target_lotteries)
        return interpolate(tables, targets, step_sizes)

    def _optimize_tables(self, tables: Array, smoothing: Smoothing) -> Array:
        def compute_gradient(point: Array) -> tuple[float, Array]:
            _, values, gradients = self._compute_gradients(point, smoothing)
            # An unavailable action gets the mean gradient, so its probability stays 0.
            mean = (gradients * point).sum(0)
            return float(values.sum()), np.where(self._available, gradients, mean)

        tables = maximize_on_simplex(tables, compute_gradient, MAX_EVALUATIONS)
        return normalize(tables * self._available)

    def _compute_gradients(self, tables: Array, smoothing: Smoothing) -> tuple[Array, Array, Array]:
        """The lotteries of `tables`, their smoothed values, and the policy gradients."""
        policies = self._to_policies(tables)
        lotteries, occupancies = self.tree.propagate_mass(policies)
        values, phi = self.objective.compute_gradients(lotteries, smoothing)
        q = self.tree.compute_action_values(phi, policies)
        return lotteries, values, self._sum_by_cell(q * occupancies)

    def _select_best(self, tables: Array, count: int) -> Array:
        return tables[..., rank_distinct(self._compute_values(tables))[:count]]

    def _compute_values(self, tables: Array) -> Array:
        return self.objective.compute_values(self.tree.compute_lotteries(self._to_policies(tables)))

    def _to_policies(self, tables: Array) -> Array:
        return tables.take(self._cell_indices, 1)

    def _sum_by_cell(self, by_node: Array) -> Array:
        return np.add.reduceat(by_node, self._first_nodes, axis=1)
