"""CPT-PG against SPSA, which needs no gradient, on growing grids (Lepel and Barakat)."""

import itertools
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import cptrl
from cptrl.envs import problems
from experiments.common import callbacks, plots
from experiments.common.intervals import FloatArray
from experiments.common.study import Study, StudyOptions, define_study

LEARNERS, STEPS_BY_WIDTH, TEST_EPISODES = ("CPT-PG", "SPSA"), 6e4, 2000
# These outperformed SPSA's defaults, the published settings, in a search on other seeds.
_SMALL_GRID: dict[str, Any] = {"learning_rate": 0.8, "perturbation": 2}
_LARGE_GRID: dict[str, Any] = {"perturbation": 1, "batch_episodes": 25}
SPSA_SETTINGS = {3: _SMALL_GRID, 5: _SMALL_GRID, 9: _SMALL_GRID, 15: _LARGE_GRID, 25: _LARGE_GRID}
PUBLISHED = {(9, "CPT-PG"): 0.95, (9, "SPSA"): -1.5}
CURVE_SIZE, PROGRESS = 9, np.geomspace(0.02, 1, 13)

Curves = dict[tuple[int, str], FloatArray]
"""CPT values, `[evaluations, seeds]`, by size and learner."""


@dataclass(frozen=True, kw_only=True)
class Options(StudyOptions):
    """The policy gradient against SPSA, at equal steps, on grids from 3 × 3 to 25 × 25."""

    seeds: int = 4
    """Number of seeds per case."""


@define_study("scaling", Options)
def main(study: Study) -> None:
    sizes = [3, CURVE_SIZE] if study.quick else list(SPSA_SETTINGS)
    runs = study.run_populations(_train_case, list(itertools.product(sizes, LEARNERS)))
    curves = {case: np.transpose(x) for case, x in runs.items()}
    best = problems.cases()[f"scaling-grid-{CURVE_SIZE}"].optimum  # the same at every odd size
    for (size, name), x in curves.items():
        row = study.add_result(f"n = {size}, {name}", x[-1], best, PUBLISHED.get((size, name)))
        row |= {"worst": x[-1].min(), "best": x[-1].max()}
    curve_rows = [
        {"size": size, "learner": name, "steps": steps, "CPT value": value}
        for (size, name), x in curves.items()
        for steps, value in zip(_get_eval_steps(study, size), x.mean(1), strict=True)
    ]
    study.save_table("curves", curve_rows)
    study.save_figure(_plot_results(curves, sizes, _get_eval_steps(study, CURVE_SIZE), best))


def _get_eval_steps(study: Study, size: int) -> FloatArray:
    """Return the step counts at which an agent is evaluated."""
    progress = PROGRESS if size == CURVE_SIZE else PROGRESS[-1:]
    return progress * study.scale_budget(STEPS_BY_WIDTH * size)


def _train_case(study: Study, case: tuple[int, str]) -> list[list[float]]:
    size, name = case
    mdp, preference = problems.scaling_grid(size), problems.averse()
    get_log_directory = partial(study.get_log_directory, f"size-{size}")
    episode_count = TEST_EPISODES // (10 if study.quick else 1)
    record_curves = partial(
        callbacks.record_learning_curves,
        eval_steps=_get_eval_steps(study, size),
        evaluate=lambda x: cptrl.evaluate(x, mdp, episode_count).cpt_value,
    )
    if name != "SPSA":
        return record_curves(study.create_population(mdp, preference, get_log_directory()))
    create_agent = partial(cptrl.SPSA, mdp, preference, device=study.device, **SPSA_SETTINGS[size])
    return [
        record_curves(create_agent(seed=x, tensorboard_log=get_log_directory(x)))[0]
        for x in study.seeds
    ]


def _plot_results(curves: Curves, sizes: list[int], eval_steps: FloatArray, best: float) -> Figure:
    figure, (final, training) = plots.create_subplots(1, 2, height=3.6)
    for index, name in enumerate(LEARNERS):
        values, color = np.array([curves[size, name][-1] for size in sizes]), f"C{index}"
        final.plot(sizes, values.mean(1), color=color, label=f"{name}: mean, and each seed")
        final.plot(sizes, values, "o", color=color, markersize=4, alpha=0.5)
        plots.plot_mean_band(training, eval_steps, curves[CURVE_SIZE, name], c=color, label=name)
    final.set(title="After 60,000 n steps", xlabel="width of the grid, n", xticks=sizes)
    training.set(
        title=f"While learning, n = {CURVE_SIZE}", xlabel="environment steps", xscale="log"
    )
    for axes in (final, training):
        axes.axhline(best, **plots.EXACT_STYLE, label="optimum")
        axes.set_ylabel("CPT value")
        axes.legend()
    return figure
