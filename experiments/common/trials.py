"""Runs each case of an experiment on several seeds, in parallel."""

import itertools
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

import cptrl
from experiments.common.intervals import FloatArray
from experiments.common.options import TrialOptions
from experiments.common.parallel import map_in_parallel


@dataclass(frozen=True)
class Trials:
    seeds: range
    budget_fraction: float
    """The fraction of each step budget that is run."""
    device: str
    workers: int

    @classmethod
    def from_options(cls, options: TrialOptions, *fields: Any) -> Self:
        """Build from command-line options. `fields` are those of a subclass."""
        first_seed, quick = options.seed, options.quick
        seeds = range(first_seed, first_seed + (min(options.seeds, 2) if quick else options.seeds))
        workers = 1 if quick else options.workers
        return cls(seeds, 0.01 if quick else 1.0, options.device, workers, *fields)

    @property
    def quick(self) -> bool:
        return self.budget_fraction < 1

    def run_cases[Case, Result](
        self, function: Callable[..., Result], cases: Collection[Case]
    ) -> dict[Case, list[Result]]:
        """Map each case to `function(self, case, seed)` for every seed, computed in workers."""
        jobs = itertools.product([self], cases, self.seeds)
        results = iter(map_in_parallel(function, jobs, self.workers))
        return {case: [next(results) for _ in self.seeds] for case in cases}

    def run_populations[Case, Result](
        self, function: Callable[..., list[Result]], cases: Collection[Case]
    ) -> dict[Case, list[Result]]:
        """Map each case to `function(self, case)`, which gives one result for each seed."""
        results = map_in_parallel(function, itertools.product([self], cases), self.workers)
        return dict(zip(cases, results, strict=True))

    def score_cases(self, function: Callable[..., Any], cases: Collection[Any]) -> FloatArray:
        """Return the results of `run_cases` as an array, `[cases, seeds, ...]`."""
        return np.array(list(self.run_cases(function, cases).values()), dtype=float)

    def scale_budget(self, budget: float) -> int:
        """Scale a count of steps or episodes by `budget_fraction`."""
        return math.ceil(budget * self.budget_fraction)

    def create_population(
        self,
        env: Any,
        preference: cptrl.Preference,
        log_directory: Path | None = None,
        **settings: Any,
    ) -> cptrl.Population:
        """Return untrained agents, one a seed. Only the first logs, under `log_directory`."""
        population = cptrl.Population(env, preference, self.seeds, device=self.device, **settings)
        population.agents[0].logger.parent_directory = log_directory
        return population

    def train_agents(
        self, env: Any, preference: cptrl.Preference, steps: float, **arguments: Any
    ) -> list[cptrl.CPTPG]:
        """Train the agents of `create_population` for `scale_budget(steps)` steps each."""
        population = self.create_population(env, preference, **arguments)
        return population.learn(self.scale_budget(steps)).agents

    def train_agent(
        self, env: Any, preference: cptrl.Preference, steps: float, seed: int, **settings: Any
    ) -> cptrl.CPTPG:
        """Train one seed, for a case whose environment depends on it."""
        return replace(self, seeds=range(seed, seed + 1)).train_agents(
            env, preference, steps, **settings
        )[0]
