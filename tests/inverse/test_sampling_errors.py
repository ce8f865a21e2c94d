"""Uncertainty from differences between subjects, and from an estimated task."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit

from cptrl import FiniteMDP, InputError, Preference, inverse, tabular, utility

LINEAR = Preference(utility.Prospect(1, 1, 1))
COMPLETE = {"pooling": "complete", "starts": 1}


def assert_t_interval(row, estimate, standard_error, subject_count):
    """Check an interval that is symmetric in the logarithm."""
    assert row.iloc[:2].tolist() == pytest.approx([estimate, standard_error], rel=1e-3)
    half_width = stats.t.ppf(0.975, subject_count - 1) * standard_error / estimate
    assert np.log(row["upper"] / estimate) == pytest.approx(half_width, rel=1e-3)


@pytest.mark.parametrize("is_trajectory", [False, True])
def test_pooled_choices_match_a_t_test_of_the_subjects_rates(is_trajectory, device):
    accept_counts = np.array([55, 62, 70, 81, 92])
    counts, choices = np.r_[accept_counts, 100 - accept_counts], np.repeat([1, 0], 5)
    subjects = np.tile(range(5), 2)
    if is_trajectory:
        mdp = FiniteMDP.from_outcomes([[[(1, 1, 0)], [(0.5, 1, 3), (0.5, 1, -1)]], {}]).to(device)
        data = {"subjects": subjects, "counts": counts}
        fit = inverse.fit(mdp, 0 * choices, choices, Preference(), **data, **COMPLETE)
    else:
        columns = {"gain": 3, "loss": 1, "choice": choices, "count": counts, "subject": subjects}
        fit = inverse.fit_choices(pd.DataFrame(columns), Preference(), device=device, **COMPLETE)
    rate, error = accept_counts.mean() / 100, stats.sem(accept_counts / 100)
    beta = np.log(rate / (1 - rate))  # the gamble's value is 1
    assert_t_interval(fit.to_frame().loc["beta"], beta, error / rate / (1 - rate), 5)


def test_pooled_equivalents_match_a_t_test_of_the_subjects_means():
    rng = np.random.default_rng(0)
    equivalents = rng.normal(rng.uniform(10, 40, (6, 1)), 2, (6, 20))
    columns = {"x1": 100, "p1": 0.5, "x2": -20, "ce": equivalents.ravel()}
    table = pd.DataFrame({**columns, "subject": np.arange(120) // 20})
    fit = inverse.fit_choices(table, LINEAR, free="loss_aversion", **COMPLETE)
    aversions = (50 - equivalents.mean(1)) / 10
    assert_t_interval(fit.to_frame().iloc[0], aversions.mean(), stats.sem(aversions), 6)


def simulate_subjects(aversions, trial_count=80):
    rng, shape = np.random.default_rng(0), (len(aversions), trial_count)
    gain, loss = rng.uniform(10, 40, shape), rng.uniform(5, 20, shape)
    choice = rng.random(shape) < expit(0.4 * (gain - np.c_[aversions] * loss))
    columns = {"gain": gain, "loss": loss, "choice": choice, "subject": np.indices(shape)[0]}
    return pd.DataFrame({name: values.ravel() for name, values in columns.items()})


def test_identical_subjects_get_the_model_based_interval():
    table = pd.concat([simulate_subjects([2]).assign(subject=i) for i in range(3)])
    clustered, independent = (
        inverse.fit_choices(rows, LINEAR, free=["loss_aversion", "beta"], **COMPLETE).to_frame()
        for rows in (table, table.drop(columns="subject"))
    )
    pd.testing.assert_frame_equal(clustered[["lower", "upper"]], independent[["lower", "upper"]])


def test_complete_pooling_names_a_reversed_subject():
    table = simulate_subjects([2] * 4)
    table["choice"] ^= table["subject"] == 3
    with pytest.raises(InputError, match='for "3" the choices'):
        inverse.fit_choices(table, LINEAR, free=["loss_aversion", "beta"], **COMPLETE)


def test_typical_preference_includes_subjects_without_an_estimate():
    table = simulate_subjects([1.2, 1.5, 2.5, 9, 9], 300)
    table.loc[table["subject"] > 2, "choice"] = False
    fit = inverse.fit_choices(table, LINEAR, free=["loss_aversion", "beta"], starts=1)
    aversions = fit.estimates["loss_aversion"]
    assert aversions.isna().tolist() == [False] * 3 + [True] * 2
    assert float(fit.typical.utility.loss_aversion) == pytest.approx(aversions[2], rel=0.02)


def test_estimated_task_adds_the_error_of_its_probabilities():
    """With one 50/50 bet, λ is proportional to the estimated odds of winning."""
    mdp = FiniteMDP.from_outcomes([[[(1, 1, 0)], [(0.5, 1, 2), (0.5, 1, -1)]], {}])
    log = tabular.simulate(mdp, [[0.5, 0.5], [1, 0]], 4000)
    options = {"free": "loss_aversion", "beta": 5, "starts": 1}
    frequencies = log[["state", "action", "reward", "next_state"]].value_counts().reset_index()
    known, estimated, counted = (
        inverse.fit_log(table, LINEAR, task, **options).to_frame().iloc[0]
        for table, task in ((log, mdp), (log, None), (frequencies, None))
    )
    odds_error = 2 / log["action"].sum() ** 0.5
    expected = np.hypot(known["standard_error"], estimated["estimate"] * odds_error)
    assert expected > 3 * known["standard_error"]
    assert estimated["standard_error"] == pytest.approx(expected, rel=0.35)
    assert counted.iloc[:2].tolist() == pytest.approx(estimated.iloc[:2].tolist())
