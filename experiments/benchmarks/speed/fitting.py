"""Time of a gradient against a solve, and of a batched fit against one fit per subject."""

import timeit
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cptrl import FiniteMDP, Preference, inverse, tabular, utility
from cptrl.envs import problems
from cptrl.tabular.nested.implicit_gradients import attach_gradients
from experiments.benchmarks import simulated
from experiments.common.profiling import time_call
from experiments.common.tables import Row

# name: (MDP, beta, episodes per subject, subjects fitted serially)
_MDPS = {
    "5,000 rides": (problems.ride_sharing(), 1.5, 5000, 20),
    "1,000 grid episodes": (problems.grid_world(start_anywhere=True), 4.0, 1000, 10),
}


class Mixture(nn.Module):
    """A custom utility with `2 * component_count` parameters."""

    def __init__(self, component_count: int) -> None:
        super().__init__()
        self.log_heights = nn.Parameter(torch.zeros(component_count, dtype=torch.float64))
        self.log_rates = nn.Parameter(torch.linspace(-3, 0, component_count, dtype=torch.float64))

    def forward(self, z: Tensor) -> Tensor:
        return (z.unsqueeze(-1) * self.log_rates.exp()).asinh() @ self.log_heights.exp()


def run_benchmark(quick: bool) -> list[Row]:
    """Return one row per utility, and per dataset with default starts and with one start."""
    curves = utility.Entropic(0.1), utility.Prospect(0.8, 1.1, 5), Mixture(8), Mixture(128)
    rows = [_time_gradient(curve) for curve in curves[: 2 if quick else None]]
    subject_count, rng = 4 if quick else 100, np.random.default_rng(0)
    exponents, aversions = rng.lognormal([-0.1, 0.6], [0.1, 0.3], (subject_count, 2)).T[..., None]
    population = Preference(utility.Prospect(exponents, exponents, aversions))
    table = simulated.generate_choices(population, 0.2, subject_count, 300, rng)
    datasets = {"300 choices": (partial(_fit_choices, table), subject_count)}
    for name, (mdp, beta, episode_count, sample_size) in {} if quick else _MDPS.items():
        policies = tabular.solve(mdp, population).policy(beta)
        data = simulated.generate_decisions(mdp, policies, subject_count, episode_count, rng)
        datasets[name] = partial(_fit_decisions, mdp, data), sample_size
    return rows + [
        _time_population(dataset, fit_subjects, subject_count, sample_size, starts)
        for dataset, (fit_subjects, sample_size) in datasets.items()
        for starts in (None, 1)
    ]


def _time_gradient(curve: nn.Module) -> Row:
    """Time what the gradient adds to a solve of the grid world."""
    mdp, preference = problems.grid_world(), Preference(curve.requires_grad_())
    solution = tabular.solve(mdp, preference)

    def backpropagate() -> None:
        attach_gradients(solution).log_softmax(-1)[:, 0].sum().backward()

    solve_seconds, gradient_seconds = (
        min(timeit.repeat(function, number=1, repeat=5))
        for function in (partial(tabular.solve, mdp, preference), backpropagate)
    )
    task = f"gradient in {sum(x.numel() for x in curve.parameters())} of {type(curve).__name__}'s"
    return _build_row(f"{task} parameters", gradient_seconds, "one solve", solve_seconds)


def _time_population(
    dataset: str, fit: Callable[..., inverse.Fit], count: int, sample_size: int, starts: int | None
) -> Row:
    """Time a batched fit of `count` subjects, against serial fits of the first `sample_size`."""
    fit([0], 1)
    seconds, batched = time_call(fit, range(count), starts)
    serial_seconds, serial = time_call(lambda: [fit([x], starts) for x in range(sample_size)])
    gap = max(x.log_likelihood - y for x, y in zip(serial, batched.log_likelihoods, strict=False))
    task = f"{count} people, {dataset} each, {'one start' if starts else 'default starts'}"
    baseline = f"one by one (timed on {sample_size})", serial_seconds * count / sample_size
    return _build_row(task, seconds, *baseline) | {"most log-likelihood lost": max(gap, 0.0)}


def _build_row(task: str, seconds: float, baseline: str, baseline_seconds: float) -> Row:
    times = {"seconds": seconds, "beside": baseline, "its seconds": baseline_seconds}
    return {"task": task, **times, "times as fast": baseline_seconds / seconds}


def _fit_choices(table: Any, subjects: Sequence[int], starts: int | None) -> inverse.Fit:
    subset = table[table["subject"].isin(subjects)]
    return inverse.fit_choices(subset, Preference(utility.Prospect()), starts=starts)


def _fit_decisions(
    mdp: FiniteMDP, data: dict[str, Any], subjects: Sequence[int], starts: int | None
) -> inverse.Fit:
    subset = {name: x[np.isin(data["subjects"], subjects)] for name, x in data.items()}
    return inverse.fit(mdp, preference=Preference(utility.Prospect()), starts=starts, **subset)
