"""Ratliff and Mazumdar's grid world: five attitudes to risk, learned and then recovered."""

from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cptrl import tabular
from cptrl.envs import problems
from experiments.common import plots
from experiments.common.intervals import FloatArray
from experiments.common.study import Study, StudyOptions, define_study
from experiments.studies import grid_recovery
from experiments.studies.grid_recovery import FAMILIES, GRID, Recovery, add_error_result

STEPS, TRAJECTORIES = 100_000_000, 10_000
AGENTS = problems.grid_agents()
START, SIDE = int(problems.grid_world().start.argmax()), 9
PUBLISHED_ERRORS = {
    "prospect": (0.019, 0.015, 0.020, 0.016, 0.047),
    "log-prospect": (0.013, 0.010, 0.011, 0.012, 0.010),
    "logarithmic": (0.014, 0.004, 0.036, 0.084, 0.14),
    "entropic": (0.0016, 0.00026, 0.0022, 0.00046, 0.00066),
}


class Options(StudyOptions):
    """Five increasingly risk-averse agents learn routes by Q-learning. Their preferences are then
    recovered from trajectories, in four families of utility."""


@define_study("gridworld", Options)
def main(study: Study) -> None:
    agents = range(1 if study.quick else len(AGENTS))
    learned = study.score_cases(_learn_q_table, agents)
    cases = list(product(["prospect"] if study.quick else FAMILIES, agents))
    recovered = study.run_cases(_recover_case, cases)

    routes, values = [], []
    for agent, tables in zip(agents, learned, strict=True):
        planned = tabular.solve(GRID, AGENTS[agent]).q.numpy()
        _add_learning_results(study, f"agent {agent + 1}", planned, tables)
        names = ["planner", *(f"seed {seed}" for seed in study.seeds)]
        routes += [
            {"agent": agent + 1, "by": name, "x": state % SIDE, "y": state // SIDE}
            for name, q in zip(names, [planned, *tables], strict=True)
            for state in trace_route(q)
        ]
        values += [
            {"agent": agent + 1, "state": state, "true": planned[state].max()}
            | {"Q-learning": tables[0, state].max(), "fitted": value}
            for state, value in recovered["prospect", agent][0].states["value"].loc[0].items()
        ]
    for (family, agent), runs in recovered.items():
        label, published = f"{family} {agent + 1}: policy error", PUBLISHED_ERRORS[family][agent]
        add_error_result(study, label, runs, published)
    study.save_table("routes", routes)
    study.save_table("values", values)
    study.save_figure(_plot_results(*map(pd.DataFrame, (routes, values, study.results))))


def _learn_q_table(study: Study, agent: int, seed: int) -> FloatArray:
    log_directory = study.get_log_directory(f"agent {agent + 1}", seed)
    learner = tabular.QLearning(GRID, AGENTS[agent], seed, study.device, log_directory)
    return learner.learn(study.scale_budget(STEPS)).q.numpy(force=True)


def _recover_case(study: Study, case: tuple[str, int], seed: int) -> Recovery:
    return grid_recovery.recover_preference(*case, TRAJECTORIES, seed, study.quick)


def trace_route(q: FloatArray) -> list[int]:
    """Return the states of the greedy policy's most likely path, up to the first repeat."""
    states = [START]
    while True:
        pair = states[-1], q[states[-1]].argmax()
        if (next_state := int(GRID.next_states[pair][GRID.probabilities[pair].argmax()])) in states:
            return states
        states.append(next_state)


def _add_learning_results(study: Study, name: str, planned: FloatArray, tables: FloatArray) -> None:
    values, exact = tables.max(-1), planned.max(-1)
    regret = exact[:, None] - planned
    route_regret = [regret[np.arange(len(q)), q.argmax(-1)][trace_route(q)].sum() for q in tables]
    match_fraction = np.mean([trace_route(q) == trace_route(planned) for q in tables])
    study.add_result(f"{name}: V(start)", values[:, START], exact[START])
    study.add_result(f"{name}: mean error of V", np.abs(values - exact).mean(-1))
    study.add_result(f"{name}: share of seeds on the planned route", match_fraction)
    study.add_result(f"{name}: Q given up along the route", route_regret)


def _plot_results(routes: pd.DataFrame, values: pd.DataFrame, errors: pd.DataFrame) -> Figure:
    figure, (maps, scatters, bottom) = plots.create_subplots(3, len(AGENTS), height=2.2)
    for agent in range(routes["agent"].max()):
        shape = ", ".join(f"{float(x):g}" for x in AGENTS[agent].utility.parameters())
        maps[agent].set_title(f"{agent + 1}: Prospect({shape})", fontsize=10)
        _plot_routes(maps[agent], routes[routes["agent"] == agent + 1])
        rows, axes = values[values["agent"] == agent + 1], scatters[agent]
        limits = [rows["true"].min(), rows["true"].max()]
        axes.plot(limits, limits, **plots.EXACT_STYLE)
        axes.plot("true", "Q-learning", "s", data=rows, ms=5, label="V by Q-learning")
        axes.plot("true", "fitted", ".", data=rows, color="C4", ms=4, label="V of the fitted agent")
        axes.set_xlabel("true value of a state")
    for axes, family in zip(bottom, FAMILIES, strict=False):
        rows = errors[errors["quantity"].str.startswith(f"{family} ")]
        x = np.arange(len(rows)) + 1
        axes.plot(x, rows["published"], "s", color="C1", label="published error")
        axes.errorbar(
            x, rows["ours"], rows["95% to"] - rows["ours"], fmt="o", ms=4, label="our error"
        )
        axes.plot(x, rows["floor"], "k:", label="floor from noise")
        axes.set(title=family.capitalize(), xlabel="agent", xticks=x, yscale="log")
        axes.set_ylim(5e-5, 0.3)
        axes.minorticks_off()
    scatters[0].set_ylabel("learned value")
    bottom[0].set_ylabel("error of the fitted policy")
    bottom[-1].axis("off")
    handles: dict[str, Any] = {}
    for axes in (maps[0], scatters[0], bottom[0]):
        handles |= zip(*reversed(axes.get_legend_handles_labels()), strict=True)
    bottom[-1].legend(handles.values(), handles, loc="center")
    return figure


def _plot_routes(axes: Axes, routes: pd.DataFrame) -> None:
    rewards = GRID.rewards[:, 0, 0].view(SIDE, SIDE).numpy()
    axes.imshow(-rewards, cmap="Greys", vmin=-0.4, vmax=1.8)
    for source, cells in routes.groupby("by", sort=False):
        style = {"color": "C0", "linewidth": 4, "alpha": 0.25, "label": "route of each seed"}
        planned = plots.EXACT_STYLE | {"label": "planned route", "zorder": 3}
        axes.plot(cells["x"], cells["y"], **(planned if source == "planner" else style))
    axes.plot(START % SIDE, START // SIDE, "ko", label="start")
    axes.plot(*np.argwhere(rewards == 1)[0, ::-1], "k*", ms=11, label="goal, +1 a step")
    axes.plot([], "s", color="0.5", ms=9, label="trap, -1 a step")
    axes.axis("off")
