"""Frank-Wolfe search over history-dependent policies.

Every policy's lottery is a mixture of deterministic policies' lotteries, and the deterministic
policy that maximises the linearised objective is the one that maximises the expected φ. Dynamic
programming is therefore the linear oracle.
"""

from itertools import chain
from typing import NamedTuple

import numpy as np

from cptrl.tabular.exact import starting_points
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
from cptrl.tabular.exact.unrolled_mdp import Array, UnrolledMDP

ASCENT_STEP_COUNT = 6
RESTART_COUNT = 3
CANDIDATE_COUNT = 3
MAX_REFINEMENT_ITERATIONS, MAX_EVALUATIONS = 12, 30
REFINEMENT_TOLERANCE = 1e-7


class Mixture(NamedTuple):
    """Deterministic policies, their lotteries and their weights, indexed by the last dimension."""

    policies: Array
    lotteries: Array
    weights: Array

    def compute_lottery(self) -> Array:
        """Return the mixture's lottery, `[outcomes, 1]`."""
        lottery: Array = self.lotteries @ self.weights[:, None]
        return lottery

    def add_policy(self, policy: Array, lottery: Array, weight: Array) -> "Mixture":
        """Return the mixture with `weight` moved to one more policy."""
        weights = np.append(self.weights * (1 - weight), weight)
        lotteries = np.column_stack([self.lotteries, lottery])
        return Mixture(np.dstack([self.policies, policy]), lotteries, weights)

    def drop_redundant(self) -> "Mixture":
        """Return the mixture without duplicate or zero-weight policies."""
        is_duplicate = (self.lotteries[..., None] == self.lotteries[:, None]).all(0)
        weights = np.bincount(is_duplicate.argmax(0), self.weights)
        used = np.flatnonzero(weights)
        return Mixture(self.policies[..., used], self.lotteries[:, used], weights[used])


class FrankWolfeSearch:
    """A multistart search that advances `start_count` policies in one batch."""

    def __init__(
        self, tree: UnrolledMDP, objective: Objective, start_count: int, rng: np.random.Generator
    ) -> None:
        self.tree, self.objective, self.start_count, self.rng = tree, objective, start_count, rng

    def find_policy(self) -> Array:
        """Return the best stochastic policy found, `[actions, nodes, 1]`."""
        tree, objective, count, rng = self.tree, self.objective, self.start_count, self.rng
        neutral = tree.compute_greedy_policies(objective.utilities[:, None])
        candidates = [Mixture(neutral, tree.compute_lotteries(neutral), np.ones(1))]
        batches = chain(
            [neutral, self._sample_policies(candidates[0])],
            starting_points.generate_threshold_rules(tree, tree.totals, count, rng),
            starting_points.generate_target_policies(tree, objective.utilities, count, rng),
        )
        starts = starting_points.select_starts(tree, objective, batches, count, rng)
        candidates = self._ascend(candidates[0], starts, np.ones(starts.shape[2]))
        for _ in range(RESTART_COUNT):
            batch = self._sample_policies(candidates[0])
            starts = starting_points.select_starts(tree, objective, [batch], count, rng)
            # Half of the starts stay near the incumbent, with the new policy at a small weight.
            weights = 10 ** rng.uniform(-4, 4, int(starts.shape[2])).clip(max=0)
            results = self._ascend(candidates[0], starts, weights)
            candidates = self._select_best(candidates + results, CANDIDATE_COUNT)
        for stage, smoothing in enumerate(REFINEMENT_SCHEDULE, start=1):
            refined = [self._refine(mixture, smoothing) for mixture in candidates]
            candidates = self._select_best(refined + candidates, max(CANDIDATE_COUNT - stage, 1))
        # Each component decides at a node in proportion to its occupancy of that node.
        best = candidates[0]
        return normalize(tree.compute_flows(best.policies) @ best.weights[:, None])

    def _sample_policies(self, mixture: Mixture) -> Array:
        """Greedy policies of random payoffs: half independent, half perturbations of φ."""
        arguments = mixture.compute_lottery(), self.start_count // 2, self.rng
        independent = starting_points.sample_payoffs(self.objective.utilities, *arguments)
        perturbed = starting_points.perturb_gradient(self.objective, *arguments)
        return self.tree.compute_greedy_policies(np.hstack([independent, perturbed]))

    def _ascend(self, incumbent: Mixture, starts: Array, weights: Array) -> list[Mixture]:
        """Mix each of `starts` into `incumbent`, take a few steps, and return the best results."""
        targets = self.tree.compute_lotteries(starts)
        lotteries = interpolate(incumbent.compute_lottery(), targets, weights)
        history = [(starts, targets, weights)]
        for _ in range(ASCENT_STEP_COUNT):
            smoothing = sample_smoothing(len(weights), self.rng)
            policies, targets = self._query_oracle(lotteries, smoothing)
            weights = search_line(self.objective, lotteries, targets)
            lotteries = interpolate(lotteries, targets, weights)
            history.append((policies, targets, weights))
        mixtures = []
        for index in rank_distinct(self.objective.compute_values(lotteries))[:CANDIDATE_COUNT]:
            mixture = incumbent
            for step in history:
                mixture = mixture.add_policy(*(array[..., index] for array in step))
            mixtures.append(mixture.drop_redundant())
        return mixtures

    def _refine(self, mixture: Mixture, smoothing: Smoothing) -> Mixture:
        """Fully corrective Frank-Wolfe: add the oracle's policy, then optimise all weights."""

        def compute_gradient(weights: Array) -> tuple[float, Array]:
            value, phi = self.objective.compute_gradients(mixture.lotteries @ weights, smoothing)
            return float(value), phi @ mixture.lotteries

        value = compute_gradient(mixture.weights)[0]
        for _ in range(MAX_REFINEMENT_ITERATIONS):
            lottery = mixture.compute_lottery()
            policy, target = self._query_oracle(lottery, smoothing)
            step_size = search_line(self.objective, lottery, target)
            mixture = mixture.add_policy(policy, target, step_size)
            weights = maximize_on_simplex(mixture.weights, compute_gradient, MAX_EVALUATIONS)
            previous_value, value = value, compute_gradient(weights)[0]
            mixture = mixture._replace(weights=weights).drop_redundant()
            if value - previous_value <= REFINEMENT_TOLERANCE * abs(value):
                break
        return mixture

    def _query_oracle(self, lotteries: Array, smoothing: Smoothing) -> tuple[Array, Array]:
        """The maximisers of the objective linearised at `lotteries`, and their lotteries."""
        _, phi = self.objective.compute_gradients(lotteries, smoothing)
        policies = self.tree.compute_greedy_policies(phi)
        return policies, self.tree.compute_lotteries(policies)

    def _select_best(self, mixtures: list[Mixture], count: int) -> list[Mixture]:
        values = self.objective.compute_values(np.hstack([x.compute_lottery() for x in mixtures]))
        return [mixtures[index] for index in rank_distinct(values)[:count]]
