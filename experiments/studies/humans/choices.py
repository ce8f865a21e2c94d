"""The loss aversion of each subject in a choice experiment, such as Tom et al. (2007)."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from cptrl import InputError, Preference, inverse, utility
from experiments.common import plots
from experiments.common.study import Study

MODELS = {
    "expected value": ["beta"],
    "loss aversion": ["beta", "loss_aversion"],
    "and an exponent": ["beta", "utility"],
}
"""The free parameters of each model, which starts from Prospect(1, 1, 1)."""


def fit_subjects(study: Study, data: Path) -> None:
    """Fit each of `MODELS` to the table of choices at `data`, and report the results."""

    def fit_model(free: list[str], pooling: str) -> inverse.Fit:
        initial, seed = Preference(utility.Prospect(1, 1, 1)), study.seeds[0]
        return inverse.fit_choices(
            data, initial, free=free, pooling=pooling, seed=seed, device=study.device
        )

    independent = fit_model(MODELS["loss aversion"], "none")
    if len(independent.subjects or ()) < 2 or independent.unidentified:
        raise InputError(
            f"{data} must identify the loss aversion of several subjects. Use cptrl fit instead."
        )
    pooled = {name: fit_model(free, "partial") for name, free in MODELS.items()}
    ranking = inverse.compare(pooled, seed=study.seeds[0])
    subjects = independent.to_frame().xs("loss_aversion", level="parameter")
    subjects = subjects.assign(pooled=pooled["loss aversion"].estimates["loss_aversion"])
    population = pooled["loss aversion"].population.loc["loss_aversion"]

    study.add_result("people", len(subjects))
    study.add_result("people whose interval lies above 1", (subjects["lower"] > 1).sum())
    study.add_result("median loss aversion", subjects["estimate"].median())
    study.add_result("log-likelihood", independent.log_likelihood)
    add_estimate(study, "loss aversion of the population", population)
    study.report_table("models", ranking.reset_index(names="model").to_dict("records"))
    study.save_table("people", subjects.reset_index().to_dict("records"))
    ranked = subjects.dropna().sort_values("estimate")
    study.log_curve("people", "fit/loss_aversion", range(len(ranked)), ranked["estimate"])
    study.save_figure(_plot_results(ranked, ranking.loc[list(MODELS)]))


def add_estimate(study: Study, label: str, estimate: Any, published: float | None = None) -> None:
    """Add a row of `Fit.to_frame()` or `Fit.population` to `study.results`, with its interval."""
    row = study.add_result(label, estimate["estimate"], published=published)
    row |= {"95% from": estimate["lower"], "95% to": estimate["upper"]}


def _plot_results(subjects: pd.DataFrame, ranking: pd.DataFrame) -> Figure:
    figure, (left, right) = plots.create_subplots(1, 2, width_ratios=[2, 1])
    ranks = np.arange(len(subjects)) + 1
    left.vlines(ranks, subjects["lower"], subjects["upper"])
    left.plot(ranks, subjects["estimate"], "o", label="fitted alone, with 95% interval")
    left.plot(ranks + 0.25, subjects["pooled"], "D", color="C2", ms=4, label="partly pooled")
    left.axhline(1, label="no loss aversion", **plots.EXACT_STYLE)
    left.set(title="Each person", xlabel="rank", ylabel="loss aversion λ")
    left.legend()
    right.bar_label(right.barh(ranking.index, -ranking["held_out"]), fmt="%.0f", padding=3)
    right.set(title="Models, partly pooled", xlabel="held-out log loss (lower is better)")
    right.invert_yaxis()
    right.margins(x=0.2)
    return figure
