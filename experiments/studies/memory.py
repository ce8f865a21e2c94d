"""Under CPT the best action can depend on the cumulative reward (Lepel and Barakat)."""

import itertools
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

import cptrl
from cptrl import tabular
from cptrl.envs import problems
from experiments.common import callbacks, plots
from experiments.common.intervals import FloatArray
from experiments.common.study import Study, StudyOptions, define_study


class Problem(NamedTuple):
    title: str
    mdp: cptrl.FiniteMDP
    steps: float
    first_rewards: tuple[int, int]
    bet_action: int
    """The action that gambles at the second step."""


PROBLEMS = {
    "house-money": Problem("House money, loss-averse", problems.house_money(), 3e5, (-1, 1), 1),
    "house-money-entropic": Problem(
        "House money, entropic", problems.house_money(), 1e5, (-1, 1), 1
    ),
    "mixed-bet": Problem("Mixed bet, entropic and weighted", problems.mixed_bet(), 1e6, (0, 1), 0),
}
MARKOV = {"with memory": False, "Markov": True}
CASES = list(itertools.product(PROBLEMS, MARKOV))
PROGRESS = np.linspace(0, 1, 21)


class Options(StudyOptions):
    """Policies that remember their winnings against Markov ones, on three two-step bets."""


class Result(NamedTuple):
    best: float
    best_bets: FloatArray
    """P(bet) after each first reward."""
    eval_steps: FloatArray
    curves: FloatArray
    """The learned policies' exact values, `[progress, seeds]`."""
    bets: FloatArray
    """`[first rewards, seeds]`."""


@define_study("memory", Options)
def main(study: Study) -> None:
    results, curve_rows = {}, []
    for (name, kind), runs in study.run_populations(_train_case, CASES).items():
        problem, preference = PROBLEMS[name], problems.cases()[name].preference
        plan = tabular.optimal_plan(problem.mdp, preference, markov=MARKOV[kind])
        best_bets = plan(1, 1, problem.first_rewards)[:, problem.bet_action].numpy()
        (steps, *_), curves, bets = map(np.array, zip(*runs, strict=True))
        results[name, kind] = Result(plan.value, best_bets, steps, curves.T, bets.T)
        study.add_result(f"{name}, {kind}: CPT value", curves[:, -1], plan.value)
        for reward, learned, best in zip(problem.first_rewards, bets.T, best_bets, strict=True):
            study.add_result(f"{name}, {kind}: P(bet) after {reward}", learned, best)
        curve_rows += [
            {"problem": name, "policy": kind, "steps": step, "CPT value": value}
            for step, value in zip(steps, curves.mean(0), strict=True)
        ]
    study.save_table("curves", curve_rows)
    study.save_figure(_plot_results(results))


def _train_case(study: Study, case: tuple[str, str]) -> list[tuple[ArrayLike, ...]]:
    """Return the evaluation steps, the exact value at each, and P(bet) after each first reward."""
    name, kind = case
    problem, preference = PROBLEMS[name], problems.cases()[name].preference
    log_directory = study.get_log_directory(f"{name}/{kind}")
    population = study.create_population(
        problem.mdp, preference, log_directory, markov=MARKOV[kind]
    )
    eval_steps = PROGRESS * study.scale_budget(problem.steps)
    curves = callbacks.record_learning_curves(
        population, eval_steps, lambda x: float(tabular.exact_value(problem.mdp, x, preference))
    )
    runs: list[tuple[ArrayLike, ...]] = []
    for agent, curve in zip(population.agents, curves, strict=True):
        _, hidden_state = agent.distribution([0, 0])
        probabilities, _ = agent.distribution([1, 1], hidden_state, reward=problem.first_rewards)
        runs.append((eval_steps, curve, probabilities[:, problem.bet_action].tolist()))
    return runs


def _plot_results(results: dict[tuple[str, str], Result]) -> Figure:
    figure, grid = plots.create_subplots(2, len(PROBLEMS), height=2.9)
    for (name, problem), (value, choice) in zip(PROBLEMS.items(), grid.T, strict=True):
        for index, kind in enumerate(MARKOV):
            result, offsets = results[name, kind], np.arange(2) + 0.36 * (index - 0.5)
            plots.plot_mean_band(value, result.eval_steps[1:] / 1000, result.curves[1:], label=kind)
            best = value.axhline(result.best, **plots.EXACT_STYLE)
            choice.bar(offsets, result.bets.mean(1), 0.34, alpha=0.6)
            plots.plot_mean_errorbars(choice, offsets, result.bets, color=f"C{index}")
            choice.hlines(result.best_bets, offsets - 0.17, offsets + 0.17, **plots.EXACT_STYLE)
        best.set_label("best of each kind")
        value.set(title=problem.title, xlabel="thousands of steps", ylabel="CPT value")
        choice.set(xlabel="first reward", ylabel="P(bet at the second step)", ylim=(-0.03, 1.05))
        choice.set_xticks([0, 1], map(str, problem.first_rewards))
    grid[0, 1].legend(loc="lower right")
    return figure
