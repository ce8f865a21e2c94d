"""Ratliff and Mazumdar's study of data size: the error of a fitted policy, and its bounds."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from tyro.conf import Suppress

from cptrl.envs import problems
from experiments.common import plots
from experiments.common.study import Study, StudyOptions, define_study
from experiments.studies.grid_recovery import Recovery, add_error_result, recover_preference

SIZES = (100, 300, 1000, 3000, 10_000, 30_000, 100_000)
AGENT_INDEX = 2
TRUTH = dict(problems.grid_agents()[AGENT_INDEX].utility.named_parameters())
BOUNDS = {"bound": "Ratliff and Mazumdar's bound", "tight_bound": "Weissman's bound"}


@dataclass(frozen=True, kw_only=True)
class Options(StudyOptions):
    """How the error of a policy fitted on the grid world falls with the number of trajectories."""

    device: Suppress[str] = "cpu"


@define_study("sample-complexity", Options)
def main(study: Study) -> None:
    sizes = SIZES[::6] if study.quick else SIZES
    runs_by_size, errors = study.run_cases(_recover_case, sizes), []  # errors: [sizes, datasets]
    for size, runs in runs_by_size.items():
        datasets = add_error_result(study, f"policy error, {size:,} trajectories", runs)
        # The bounds are on the 1-norm, which is twice the total variation.
        study.results[-1] |= {name: datasets[name].mean() / 2 for name in BOUNDS}
        errors.append(datasets["error"])
    summary = pd.DataFrame(study.results, sizes)
    study.add_result("slope of log error", np.polyfit(np.log(sizes), np.log(errors), 1)[0], -0.5)
    states = pd.concat([run.states for runs in runs_by_size.values() for run in runs])
    for name, label in BOUNDS.items():
        coverage = (states["error"] <= states[name] / 2).mean()
        study.add_result(f"share of states within {label}", coverage)

    estimates = pd.concat(
        run.estimates.assign(trajectories=size) for size in sizes for run in runs_by_size[size]
    ).assign(error=np.ravel(errors))
    study.save_table("fits", estimates.to_dict("records"))
    study.log_curve("fits", "fit/policy_error", sizes, np.mean(errors, -1))
    study.save_figure(_plot_results(summary, estimates))


def _recover_case(study: Study, trajectory_count: int, seed: int) -> Recovery:
    return recover_preference("prospect", AGENT_INDEX, trajectory_count, seed, study.quick)


def _plot_results(summary: pd.DataFrame, fits: pd.DataFrame) -> Figure:
    figure, (left, right) = plots.create_subplots(1, 2, height=4)
    sizes = summary.index.to_numpy()
    for (name, label), color in zip(BOUNDS.items(), ("C1", "C4"), strict=True):
        left.plot(summary[name], color=color, label=label)
    errors = fits["error"].to_numpy().reshape(len(sizes), -1)
    plots.plot_mean_band(left, sizes, errors, marker="o", label="error of the fit")
    left.plot(summary["floor"], label="floor from sampling noise", **plots.EXACT_STYLE)
    left.set(title="The fitted policy", ylabel="total variation, mean over states", yscale="log")
    left.set_ylim(bottom=1e-4)

    for shift, (name, true_value) in zip((0.85, 1, 1.18), TRUTH.items(), strict=True):
        right.plot(fits["trajectories"] * shift, fits[name], ".", label=name.replace("_", " "))
        right.axhline(float(true_value), **plots.EXACT_STYLE)
    right.set(title="The fitted parameters, and the true ones", ylabel="estimate from one data set")
    for axes, location in (left, "lower left"), (right, "upper right"):
        axes.set(xlabel="trajectories", xscale="log")
        axes.legend(loc=location)
    return figure
