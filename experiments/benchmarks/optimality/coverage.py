"""Coverage of the confidence intervals of fits to simulated agents."""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.random import Generator

from cptrl import Preference, inverse, tabular, utility
from cptrl.envs import problems
from experiments.benchmarks import simulated
from experiments.common.parallel import map_in_parallel
from experiments.common.tables import Row
from experiments.common.trials import Trials

BETA, AGENT_COUNT = 4.0, 400
FitAndTruth = tuple[inverse.Fit, dict[str, Any]]
"""A fit, and the true value of each of its parameters."""


def run_benchmark(trials: Trials) -> list[Row]:
    """Return the fraction of agents whose 95% interval covers each true parameter."""
    cases = itertools.product([trials], SCENARIOS)
    return [
        row for rows in map_in_parallel(measure_coverage, cases, trials.workers) for row in rows
    ]


def measure_coverage(trials: Trials, scenario: str) -> list[Row]:
    """Return one row per parameter of `scenario`. A missing interval counts as not covering."""
    agent_count = math.ceil(AGENT_COUNT * trials.budget_fraction)
    rng = np.random.default_rng([trials.seeds[0], list(SCENARIOS).index(scenario)])
    fit, truth = SCENARIOS[scenario](agent_count, rng)
    frame, rows = fit.to_frame(), []
    for name, value in truth.items():
        intervals = frame.xs(name, level="parameter")
        coverage = ((intervals["lower"] <= value) & (value <= intervals["upper"])).mean()
        metrics = {"agents": agent_count, "covered": coverage, "met": 0.9 <= coverage <= 0.99}
        rows.append({"study": scenario, "parameter": name, **metrics})
    return rows


def _fit_ride_sharing(agent_count: int, rng: Generator, **options: Any) -> FitAndTruth:
    truth = {"gain_exponent": 0.8, "loss_exponent": 1.2, "loss_aversion": 2.0}
    mdp, preference = problems.ride_sharing(), Preference(utility.Prospect(**truth))
    policy = tabular.solve(mdp, preference).policy(1.5)
    data = simulated.generate_decisions(mdp, policy, agent_count, 20_000, rng)
    fit = inverse.fit(mdp, preference=Preference(utility.Prospect()), **data, **options)
    return fit, truth | {"beta": 1.5}


def _fit_choice_parameters(agent_count: int, rng: Generator) -> FitAndTruth:
    truth = {"risk_aversion": 0.3, "reference": -0.3, "beta": 2.0, "discount": 0.9, "lapse": 0.1}
    mdp = problems.ride_sharing(discount=0.9)
    preference = Preference(utility.Entropic(0.3), reference=-0.3)
    uniform_policy = mdp.available / mdp.available.sum(-1, keepdim=True).double()
    policy = tabular.solve(mdp, preference).policy(2.0).lerp(uniform_policy, 0.1)
    data = simulated.generate_decisions(mdp, policy, agent_count, 20_000, rng)
    initial = Preference.entropic(0)
    return inverse.fit(problems.ride_sharing(), preference=initial, free=list(truth), **data), truth


def _fit_grid_world(agent_count: int, rng: Generator) -> FitAndTruth:
    mdp, preference = problems.grid_world(start_anywhere=True), problems.grid_agents()[3]
    policy = tabular.solve(mdp, preference).policy(BETA)
    data = simulated.generate_decisions(mdp, policy, agent_count, 2000, rng)
    truth = {name: float(x) for name, x in preference.utility.named_parameters()} | {"beta": BETA}
    return inverse.fit(mdp, preference=Preference(utility.Prospect()), **data), truth


def _fit_lotteries(agent_count: int, rng: Generator, use_equivalents: bool) -> FitAndTruth:
    preference, initial = Preference.tversky_kahneman(), Preference.tversky_kahneman()
    for parameter in initial.parameters():
        parameter.copy_(parameter.sign())  # the neutral preference
    truth = {"gain_exponent": 0.88, "loss_aversion": 2.25}
    truth |= {"gain_weight.curvature": 0.61, "loss_weight.curvature": 0.69}
    if use_equivalents:
        table, truth["noise"] = (
            simulated.generate_equivalents(preference, 4.0, agent_count, 100, rng),
            4.0,
        )
    else:
        table, truth["beta"] = (
            simulated.generate_choices(preference, 0.3, agent_count, 600, rng),
            0.3,
        )
    return inverse.fit_choices(table, initial), truth


def _fit_partially_pooled(agent_count: int, rng: Generator) -> FitAndTruth:
    aversions, betas = rng.lognormal([0.7, -1.5], 0.3, (agent_count, 2)).T
    preference = Preference(utility.Prospect(0.88, 0.88, aversions[:, None]))
    table = simulated.generate_choices(
        preference, torch.from_numpy(betas[:, None]), agent_count, 60, rng
    )
    truth = {"loss_aversion": aversions, "beta": betas}
    initial = Preference(utility.Prospect())
    return inverse.fit_choices(table, initial, free=list(truth), pooling="partial"), truth


SCENARIOS: dict[str, Callable[[int, Generator], FitAndTruth]] = {
    "ride sharing, 20,000 episodes": _fit_ride_sharing,
    "the same, KL loss": partial(_fit_ride_sharing, loss="kl"),
    "the same, entropic with every trait": _fit_choice_parameters,
    "grid world, 2,000 episodes": _fit_grid_world,
    "600 choices": partial(_fit_lotteries, use_equivalents=False),
    "100 certainty equivalents": partial(_fit_lotteries, use_equivalents=True),
    "60 choices, partly pooled": _fit_partially_pooled,
}
