"""Ratliff and Mazumdar's riders: when they wait out a surge, and what gets them to ride."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from tyro.conf import Suppress

from cptrl import Preference, inverse, tabular, utility
from cptrl.envs import problems
from experiments.common import plots
from experiments.common.intervals import FloatArray
from experiments.common.study import Study, StudyOptions, define_study

RIDES, RIDE = problems.ride_sharing(), 1
SURGES, TIMES = (1.0, 1.4, 1.8, 2.2), range(6)
LOSS_EXPONENTS, BETA, EPISODES = (0.5, 1.0, 1.5), 1.0, 100_000
TARGETS = {2: 0.8, 3: 0.5}
"""The minimum probability of riding immediately, by surge level."""


@dataclass(frozen=True, kw_only=True)
class Options(StudyOptions):
    """Three riders face surge prices. Each is recovered from a log of decisions, and then offered
    the smallest change of fares that should make them ride at high surge."""

    seeds: int = 10
    """Number of seeds per case."""
    device: Suppress[str] = "cpu"


class Run(NamedTuple):
    exponent: float
    waits: FloatArray
    """The mean number of waits, by initial surge level."""
    cells: pd.DataFrame
    """Ride probabilities and bonuses, indexed by time and surge."""


@define_study("ridesharing", Options)
def main(study: Study) -> None:
    runs_by_exponent = study.run_cases(_run_case, LOSS_EXPONENTS[: 1 if study.quick else None])
    cells = []
    for b, runs in runs_by_exponent.items():
        study.add_result(f"b = {b}: fitted b", [run.exponent for run in runs], b)
        all_cells = pd.concat(run.cells for run in runs).sort_index()
        for level, surge in enumerate(SURGES):
            name, first_step = f"b = {b}, surge {surge}", all_cells.loc[[(0, surge)]]
            study.add_result(f"{name}: P(ride)", first_step["fitted"], first_step["true"].iloc[0])
            study.add_result(f"{name}: waits", [run.waits[level] for run in runs])
            if level in TARGETS:
                study.add_result(f"{name}: bonus", first_step["bonus"])
                study.add_result(f"{name}: P(ride) with it", first_step["paid"], TARGETS[level])
            curve = runs[0].cells["fitted"].xs(surge, level="surge")
            study.log_curve(name, "fit/ride_probability", TIMES, curve)
        cells.append(all_cells.groupby(["time", "surge"]).mean().reset_index().assign(b=b))
    study.save_table("rides", pd.concat(cells).to_dict("records"))
    study.save_figure(_plot_results(runs_by_exponent, pd.concat(cells)))


def _run_case(study: Study, exponent: float, seed: int) -> Run:
    rider = Preference(utility.Prospect(1, exponent, 1))
    solution, episode_count = tabular.solve(RIDES, rider), EPISODES // (5 if study.quick else 1)
    log = tabular.simulate(RIDES, solution, episode_count, beta=BETA, seed=seed)
    trips = log.groupby("episode").agg(level=("state", "first"), waits=("time", "last"))

    fit = inverse.fit(RIDES, log["state"], log["action"], Preference(utility.Prospect()))
    targets: dict[tuple[int, ...], float] = {(level, RIDE): p for level, p in TARGETS.items()}
    plan = inverse.design_incentives(fit, targets, adjustable=[False, True])
    tables = {"true": solution.policy(BETA), "fitted": fit.policy, "bonus": plan.bonus}
    tables["paid"] = tabular.solve(plan.mdp, rider).policy(BETA)
    index = pd.MultiIndex.from_product([TIMES, SURGES], names=["time", "surge"])
    cells = pd.DataFrame({name: table[:-1, RIDE] for name, table in tables.items()}, index)
    waits = trips.groupby("level")["waits"].mean().to_numpy()
    return Run(fit.estimates["loss_exponent"], waits, cells)


def _plot_results(runs_by_exponent: dict[float, list[Run]], cells: pd.DataFrame) -> Figure:
    figure, (top, (waiting, bonus, effect)) = plots.create_subplots(2, 3, height=3.1)
    for axes, (b, subset) in zip(top, cells.groupby("b"), strict=False):
        for surge, line in subset.groupby("surge"):
            axes.plot(line["time"], line["true"], label="true", **plots.EXACT_STYLE)
            axes.plot(line["time"], line["fitted"], "o", label=f"surge {surge}, fitted")
        axes.set(title=f"Loss exponent b = {b}", xlabel="time (waits so far)", ylim=(0, 1.04))
    top[0].set_ylabel("P(ride)")
    handles = [*top[0].lines[1::2], top[0].lines[0]]
    figure.legend(handles=handles, loc="outside upper center", ncols=len(handles))

    for (b, runs), linestyle in zip(runs_by_exponent.items(), ("-", "--", ":"), strict=False):
        waits = np.transpose([run.waits for run in runs])
        plots.plot_mean_band(waiting, SURGES, waits, color="C6", ls=linestyle, label=f"b = {b}")
    waiting.set(title="Who waits longest", xlabel="surge at the start", ylabel="mean waits")
    waiting.set_xticks(SURGES)
    waiting.legend()

    b = LOSS_EXPONENTS[0]
    subset = cells[cells["b"] == b]
    bonus.plot(subset.pivot_table("bonus", "time", "surge"), "o-")
    bonus.set(title=f"The incentive for b = {b}", xlabel="time (waits so far)")
    bonus.set_ylabel("discount on the fare")

    first_step, target_surges = subset[subset["time"] == 0], [SURGES[level] for level in TARGETS]
    effect.bar(first_step["surge"] - 0.07, first_step["true"], 0.14, color="0.8", label="without")
    effect.bar(first_step["surge"] + 0.07, first_step["paid"], 0.14, color="C6", label="with")
    effect.plot(np.add(target_surges, 0.07), TARGETS.values(), "k_", ms=24, mew=2, label="target")
    effect.set(title="Its effect on the true rider", xlabel="surge at the start", xticks=SURGES)
    effect.set(ylabel="P(ride at once)", ylim=(0, 1.1))
    effect.legend(ncols=3, loc="upper center", columnspacing=1)
    return figure
