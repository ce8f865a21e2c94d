"""Preferences fitted to human responses.

The table beside this file states the 56 median cash equivalents in Table 3 of Tversky and Kahneman
(1992), "Advances in prospect theory". The transcription was not checked against the journal.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from tyro.conf import Suppress

from cptrl import Preference, inverse, utility, weighting
from experiments.common import plots
from experiments.common.intervals import FloatArray
from experiments.common.study import Study, StudyOptions, define_study
from experiments.studies.humans import choices

TABLE_3 = Path(__file__).with_name("tk1992_table3.csv")
PUBLISHED = {
    "gain_exponent": 0.88,
    "loss_exponent": 0.88,
    "gain_weight.curvature": 0.61,
    "loss_weight.curvature": 0.69,
}
WEIGHTINGS = {
    "Tversky-Kahneman": weighting.TverskyKahneman,
    "Prelec": weighting.Prelec,
    "Goldstein-Einhorn": weighting.GoldsteinEinhorn,
    "none": weighting.Identity,
}


@dataclass(frozen=True, kw_only=True)
class Options(StudyOptions):
    """Fit Tversky and Kahneman's median cash equivalents, or the choices of a study of yours."""

    data: Path | None = None
    """Several subjects' choices between gambles with gains and losses, as cptrl fit reads them."""
    seeds: Suppress[int] = 1
    workers: Suppress[int] = 1


@define_study("humans", Options)
def main(study: Study) -> None:
    if study.options.data is None:
        _fit_medians(study)
    else:
        choices.fit_subjects(study, study.options.data)


def _fit_medians(study: Study) -> None:
    table, seed = pd.read_csv(TABLE_3), study.seeds[0]
    initial = {name: Preference(utility.Prospect(), x(), x()) for name, x in WEIGHTINGS.items()}
    fits = {
        name: inverse.fit_choices(table, preference, seed=seed, device=study.device)
        for name, preference in initial.items()
    }
    fit = fits["Tversky-Kahneman"]
    for name, published in PUBLISHED.items():
        choices.add_estimate(study, name, fit.to_frame().loc[name], published)
    preferences = {"published": Preference.tversky_kahneman(), "fitted": fit.preference.cpu()}
    for name, preference in preferences.items():
        table[name] = _compute_equivalents(preference, table.x_near, table.x_far, table.p_far)
        rms_error = (table[name] - table["median_ce"]).pow(2).mean() ** 0.5
        study.add_result(f"{name} parameters: root mean square miss", rms_error)
    ranking = inverse.compare(fits, seed=seed).reset_index(names="weighting")
    study.report_table("weightings", ranking.to_dict("records"))
    study.save_table("equivalents", table.to_dict("records"))
    study.log_curve("medians", "fit/miss", table.index, table["fitted"] - table["median_ce"])
    study.save_figure(_plot_results(table, preferences))


def _compute_equivalents(
    preference: Preference, near: ArrayLike, far: ArrayLike, probability: ArrayLike
) -> FloatArray:
    """Return certainty equivalents of lotteries: `far` with `probability`, otherwise `near`."""
    near, far, probability = np.broadcast_arrays(near, far, probability)
    lotteries = np.c_[near, far].astype(float), np.c_[1 - probability, probability]
    return preference.certainty_equivalent(*lotteries).numpy()


def _plot_results(table: pd.DataFrame, preferences: dict[str, Preference]) -> Figure:
    figure, (*sides, residuals) = plots.create_subplots(1, 3, height=3.7)
    probabilities, colors = np.linspace(0, 1, 201), {"published": "C1", "fitted": "C0"}
    for axes, sign, verb in zip(sides, (1, -1), ("Win", "Lose"), strict=True):
        rows = table[(table["x_near"] == 0) & (table["x_far"] * sign > 0)]
        axes.plot([0, 1], [0, 1], label="expected value", **plots.EXACT_STYLE)
        for name, preference in preferences.items():
            fractions = sign * _compute_equivalents(preference, 0, sign, probabilities)
            axes.plot(probabilities, fractions, color=colors[name], label=name)
        axes.plot(rows["p_far"], rows["median_ce"] / rows["x_far"], "k.", label="median answer")
        axes.set(title=f"{verb} x with probability p", xlabel="p", ylabel="cash equivalent / x")
    sides[0].legend()
    for name in preferences:
        residuals.plot(table.median_ce, table[name] - table.median_ce, ".", color=colors[name])
    residuals.axhline(0, **plots.EXACT_STYLE)
    residuals.set(title="All 56 prospects", xlabel="median answer ($)", ylabel="model - answer ($)")
    return figure
