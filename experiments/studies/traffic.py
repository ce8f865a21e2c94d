"""The shortest route can jam, and a risk-averse driver avoids it (Lepel and Barakat)."""

import itertools

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

import cptrl
from cptrl import tabular
from cptrl.envs import problems
from experiments.common import callbacks, plots
from experiments.common.intervals import FloatArray
from experiments.common.study import Study, StudyOptions, define_study

MAPS = {"town": (problems.busy_town, 3, (2, 1)), "city": (problems.busy_city, 4, (3, 2))}
"""Each map's factory, width and goal cell."""
ATTITUDES = {"neutral": cptrl.Preference, "averse": problems.averse}
CASES = list(itertools.product(MAPS, ATTITUDES))
PUBLISHED = {("city", "averse"): "3.7 to 3.9"}
MOVES = {"up": (0, -1), "right": (1, 0), "down": (0, 1), "left": (-1, 0)}
DIRECTIONS, JAM_COLOR = np.array(list(MOVES.values())), "#F5D999"
START, STEPS, TRIP_COUNT, MIN_FREQUENCY = (0, 1), 4e5, 10_000, 0.02


class Options(StudyOptions):
    """The routes of a risk-neutral and a risk-averse driver through a busy town and city."""


@define_study("traffic", Options)
def main(study: Study) -> None:
    routes = {}
    for case, runs in study.run_populations(_train_case, CASES).items():
        best = tabular.optimal_plan(MAPS[case[0]][0](), ATTITUDES[case[1]](), starts=2)
        values, moves = zip(*runs, strict=True)
        name, routes[case] = ", ".join(case), np.mean(moves, 0)
        study.add_result(f"{name}: CPT value", values, best.value, PUBLISHED.get(case))
        study.add_result(f"{name}: moves a trip", np.sum(moves, (1, 2, 3)))
    route_rows = [
        {"place": map_name, "attitude": attitude, "x": x, "y": y}
        | dict(zip(MOVES, moves[y, x], strict=True))
        for (map_name, attitude), moves in routes.items()
        for y, x in np.ndindex(moves.shape[:2])
    ]
    study.save_table("routes", route_rows)
    study.save_figure(_plot_results(routes))


def _train_case(study: Study, case: tuple[str, str]) -> list[tuple[float, FloatArray]]:
    (factory, size, _), log_directory = MAPS[case[0]], study.get_log_directory("-".join(case))
    agents = study.train_agents(
        mdp := factory(), ATTITUDES[case[1]](), STEPS, log_directory=log_directory
    )
    return [
        _evaluate_agent(study, mdp, size, *pair) for pair in zip(agents, study.seeds, strict=True)
    ]


def _evaluate_agent(
    study: Study, mdp: cptrl.FiniteMDP, size: int, agent: cptrl.CPTPG, seed: int
) -> tuple[float, FloatArray]:
    """Return a lower bound on the CPT value, and each move's count per trip, `[y, x, move]`."""
    value = tabular.value_bounds(mdp, agent, agent.preference, study.scale_budget(30_000)).lower
    trips = callbacks.collect_trajectories(agent, study.scale_budget(TRIP_COUNT), seed)
    pair_indices = (trips.observations * len(MOVES) + trips.actions)[trips.active_mask]
    counts = np.bincount(pair_indices, minlength=size * size * len(MOVES))
    return value, counts.reshape(size, size, -1) / study.scale_budget(TRIP_COUNT)


def _plot_results(routes: dict[tuple[str, str], FloatArray]) -> Figure:
    figure, row = plots.create_subplots(1, len(routes), height=3.4)
    for axes, ((map_name, attitude), moves) in zip(row, routes.items(), strict=True):
        axes.set_title(f"{map_name.capitalize()}, risk-{attitude}")
        _plot_streets(axes, map_name)
        for y, x, move in np.argwhere(moves > MIN_FREQUENCY):
            direction, frequency = DIRECTIONS[move], moves[y, x, move]
            arrow = {"color": "C0", "lw": 0, "width": 6 * frequency, "headwidth": 6 + 7 * frequency}
            axes.annotate("", (x, y) + 0.8 * direction, (x, y) + 0.2 * direction, arrowprops=arrow)
    handles = [Patch(color="C0"), Patch(color=JAM_COLOR)]
    labels = ["moves from S to G, as thick as they are common", "streets that can jam"]
    figure.legend(handles, labels, loc="outside lower center", ncols=2)
    return figure


def _plot_streets(axes: Axes, map_name: str) -> None:
    factory, size, goal = MAPS[map_name]
    is_stochastic = (factory().probabilities > 0).sum(-1) > 1
    for state, move in is_stochastic.nonzero().tolist():
        cell = np.array([state % size, state // size])
        axes.plot(*np.transpose([cell, cell + DIRECTIONS[move]]), color=JAM_COLOR, linewidth=15)
    for x, y in np.ndindex(size, size):
        label = {START: "S", goal: "G"}.get((x, y), "•")
        axes.text(x, y, label, ha="center", va="center")
    limits = (-0.4, size - 0.6)
    axes.set(xlim=limits, ylim=limits[::-1], xticks=range(size), yticks=range(size), aspect=1)
    axes.set(xlabel="x", ylabel="y")
