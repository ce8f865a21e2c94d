"""Recovery of the grid world agents' preferences from their trajectories."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from cptrl import Preference, inverse, tabular, utility
from cptrl.envs import problems
from experiments.benchmarks import simulated
from experiments.common.study import Study

GRID = problems.grid_world(start_anywhere=True)
BETA = 4.0
DATASET_COUNT = 4
"""Datasets per seed, fitted as one batch."""
# Each family's neutral initial utility and free parameters. The scale of u is not identified.
FAMILIES = {
    "prospect": (utility.Prospect(1, 1, 1), ["utility"]),
    "log-prospect": (utility.LogProspect(1, 1, 1, 1), ["loss_scale", "gain_rate", "loss_rate"]),
    "logarithmic": (utility.Logarithmic(0), ["utility"]),
    "entropic": (utility.Entropic(0), ["utility"]),
}


class Recovery(NamedTuple):
    states: pd.DataFrame
    """`fit.states()` at the non-absorbing states, with the fitted agent's `value` and `error`,
    the total variation between its policy and the true one."""
    estimates: pd.DataFrame
    """One row per dataset, and one column per parameter."""


def recover_preference(
    family: str, agent_index: int, trajectory_count: int, seed: int, quick: bool
) -> Recovery:
    """Simulate `grid_agents(family)[agent_index]`, and fit its family with β and γ known."""
    policy = tabular.solve(GRID, problems.grid_agents(family)[agent_index]).policy(BETA)
    rng = np.random.default_rng([seed, list(FAMILIES).index(family), agent_index, trajectory_count])
    data = simulated.generate_decisions(
        GRID, policy, 2 if quick else DATASET_COUNT, trajectory_count, rng
    )
    initial, free = FAMILIES[family]
    # With `starts` given, each dataset is optimised independently of the others.
    fit = inverse.fit(
        GRID, preference=Preference(initial), free=free, beta=BETA, starts=1 if quick else 5, **data
    )
    states = fit.states().assign(
        error=(fit.policy - policy).abs().sum(-1).flatten().numpy() / 2,
        value=tabular.solve(GRID, fit.preference).values.flatten().numpy(),
    )
    is_absorbing = GRID.absorbing().numpy()[states.index.get_level_values("state")]
    return Recovery(states[~is_absorbing], fit.estimates)


def add_error_result(
    study: Study, label: str, runs: list[Recovery], published: float | None = None
) -> pd.DataFrame:
    """Add the policy error and its noise floor to `study.results`.

    Returns:
        The mean of `Recovery.states` over states, with one row per dataset of each seed.
    """
    datasets = pd.concat([run.states.groupby("subject").mean() for run in runs])
    row = study.add_result(label, datasets["error"], published=published)
    row["floor"] = datasets["expected_error"].mean()
    return datasets
