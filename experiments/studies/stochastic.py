"""A pays 1, and B pays 0 or 1.5. The optimal CPT policy is stochastic (Lepel and Barakat)."""

import itertools

import numpy as np
import torch
from matplotlib.figure import Figure
from scipy.optimize import brentq
from scipy.stats import binom

import cptrl
from cptrl import tabular
from cptrl.envs import problems
from experiments.common import callbacks, plots
from experiments.common.intervals import FloatArray
from experiments.common.study import Study, StudyOptions, define_study

MDP, PREFERENCE, STEPS = problems.one_choice(), problems.seeking(), 1.5e6
PROGRESS, POLICIES = np.linspace(0, 1, 41), np.linspace(0, 1, 101)
ESTIMATORS = {"step": "default", "episode": "leave-one-out", "published": "published"}
TRAINED_SIZES, EXACT_SIZES, BATCH_COUNT = (16, 64, 256), (8, 16, 32, 64, 128, 256), 400


class Options(StudyOptions):
    """A stochastic policy beats both deterministic ones, and small batches bias the estimate."""


@define_study("stochastic", Options)
def main(study: Study) -> None:
    plan = tabular.optimal_plan(MDP, PREFERENCE)
    best, curves = float(plan(0, 0)[0]), np.transpose(_train_default(study))
    trained = study.run_populations(
        _train_at_size, list(itertools.product(ESTIMATORS, TRAINED_SIZES))
    )
    sizes = EXACT_SIZES[:4] if study.quick else EXACT_SIZES
    exact = {(x, n): find_stationary_point(x, n) for x in ("episode", "published") for n in sizes}
    study.add_result("CPT value", [_compute_value(x) for x in curves[-1]], plan.value)
    study.add_result("P(A)", curves[-1], best)
    for (estimator, size), probabilities in trained.items():
        name = f"P(A), {ESTIMATORS[estimator]}, batches of {size}"
        study.add_result(name, probabilities, exact.get((estimator, size)))
    eval_steps = PROGRESS * study.scale_budget(STEPS)
    study.save_table("values", [{"P(A)": x, "CPT value": _compute_value(x)} for x in POLICIES])
    points = zip(eval_steps, curves.mean(1), strict=True)
    study.save_table("curve", [{"steps": steps, "P(A)": x} for steps, x in points])
    study.save_table("bias", [{"credit": c, "batch": n, "P(A)": x} for (c, n), x in exact.items()])
    study.save_figure(_plot_results(best, eval_steps, curves, trained, exact))


def find_stationary_point(estimator: str, size: int) -> float:
    """Return the P(A) at which `estimator`'s expected gradient over batches of `size` is zero."""
    counts, weight_sums = np.arange(size + 1), []
    for count in counts:  # episodes that take A
        wins, index = np.arange(size - count + 1), np.arange(size)
        returns = np.where(index < count, 1, 1.5 * (index >= size - wins[:, None]))
        if estimator == "published":
            weights = PREFERENCE.phi(returns)
            weights = weights - weights.mean(1, keepdim=True)
        else:
            weights = PREFERENCE.advantages(returns)
        mean = binom.pmf(wins, size - count, 0.5) @ weights.numpy()
        weight_sums.append([mean[:count].sum(), mean.sum()])
    a_sums, totals = np.transpose(weight_sums)
    # In A's logit, an episode's score is 1 - p if it took A, and otherwise -p.
    return float(brentq(lambda p: binom.pmf(counts, size, p) @ (a_sums - p * totals), 0.01, 0.99))


def _compute_value(probability: float) -> float:
    table = torch.tensor([probability, 1 - probability], dtype=torch.float64).expand(MDP.states, 2)
    return float(tabular.exact_value(MDP, table, PREFERENCE))


def _get_probability_of_a(agent: cptrl.CPTPG) -> float:
    return float(agent.distribution(0)[0][0])


def _train_default(study: Study) -> list[list[float]]:
    population = study.create_population(MDP, PREFERENCE, study.get_log_directory("default"))
    eval_steps = PROGRESS * study.scale_budget(STEPS)
    return callbacks.record_learning_curves(population, eval_steps, _get_probability_of_a)


def _train_at_size(study: Study, case: tuple[str, int]) -> list[float]:
    estimator, size = case
    agents = study.train_agents(
        MDP, PREFERENCE, BATCH_COUNT * size, credit=estimator, batch_episodes=size
    )
    return list(map(_get_probability_of_a, agents))


def _plot_results(
    best: float,
    eval_steps: FloatArray,
    curves: FloatArray,
    trained: dict[tuple[str, int], list[float]],
    stationary_points: dict[tuple[str, int], float],
) -> Figure:
    figure, (value, training, bias) = plots.create_subplots(1, 3, height=3.5)
    value.plot(POLICIES, [_compute_value(x) for x in POLICIES], **plots.EXACT_STYLE, label="exact")
    value.plot(curves[-1], [_compute_value(x) for x in curves[-1]], "o", label="learned")
    value.set(title="Every policy", xlabel="P(A)", ylabel="CPT value")
    plots.plot_mean_band(training, eval_steps / 1e6, curves, label="learned")
    training.axhline(best, **plots.EXACT_STYLE, label="optimum")
    training.set(title="Training with defaults", xlabel="millions of steps", ylabel="P(A)")
    styles = {"step": ("C0", 0.9), "episode": ("C2", 1), "published": ("C1", 1.1)}
    for estimator, (color, offset) in styles.items():
        shortfall = [best - np.array(trained[estimator, n]) for n in TRAINED_SIZES]
        sizes = np.multiply(TRAINED_SIZES, offset)
        plots.plot_mean_errorbars(bias, sizes, shortfall, color=color, label=ESTIMATORS[estimator])
        exact = {n: best - x for (name, n), x in stationary_points.items() if name == estimator}
        bias.plot(list(exact), list(exact.values()), "--", color=color, linewidth=1)
    bias.set_xscale("log")
    bias.set_xticks(EXACT_SIZES, map(str, EXACT_SIZES))
    bias.minorticks_off()
    bias.set(title="Bias: trained (dots), exact (lines)", xlabel="episodes in a batch")
    bias.set(ylabel="shortfall of P(A) from the optimum", ylim=(0, None))
    for axes in (value, training, bias):
        axes.legend()
    return figure
