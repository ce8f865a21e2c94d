"""Layouts and coding errors in tables of one-step trials."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize
from scipy.special import expit, log_expit

from cptrl import InputError, Preference, inverse, utility
from cptrl.inverse.data.trials import read_trials
from cptrl.inverse.settings import ChoiceTableSettings

LINEAR = Preference(utility.Prospect(1, 1, 1))
OPTIONS = {"free": ["loss_aversion", "beta"], "starts": 1}


def simulate_gambles(trial_count=120, seed=0):
    rng = np.random.default_rng(seed)
    gain, loss = rng.uniform(10, 40, trial_count), rng.uniform(5, 20, trial_count)
    probability = expit(0.3 * (gain - 2 * loss))
    choice = (rng.random(trial_count) < probability).astype(int)
    return pd.DataFrame({"gain": gain, "loss": loss, "choice": choice}), probability


GAMBLES, PROBABILITY = simulate_gambles()
CHOICE = GAMBLES["choice"]
LETTERED = pd.DataFrame({"a_x": 0, "b_x1": GAMBLES["gain"], "b_p1": 0.5, "b_x2": -GAMBLES["loss"]})
ACCEPT_COUNTS = np.random.default_rng(1).binomial(20, PROBABILITY)


def read(table, **settings):
    return read_trials(table, ChoiceTableSettings(**settings))


@pytest.mark.parametrize(
    "table",
    [
        LETTERED.assign(choice=CHOICE + 1),
        LETTERED.assign(choice=CHOICE),
        LETTERED.assign(choice=CHOICE.map({0: "Option A", 1: "option_b"})),
        LETTERED.assign(chose_a=1 - CHOICE, n=range(120)),
        GAMBLES.rename(columns={"choice": "gamble"}).assign(outcome=3),
        GAMBLES.assign(choice=CHOICE.map({0: "Safe", 1: "risky"}), count=range(120)),
        GAMBLES.set_axis(["gainAmount", "Loss (USD)", "Choice [1=accept]"], axis=1),
    ],
)
def test_choice_codes_and_column_names(table):
    trials = read(table)
    assert trials.choices.tolist() == CHOICE.tolist()
    assert (trials.counts == 1).all()
    assert trials.outcomes[:, 1].tolist() == np.c_[GAMBLES["gain"], -GAMBLES["loss"]].tolist()


def test_loss_probability_is_read():
    assert read(GAMBLES.assign(p_loss=0.3)).probabilities[0, 1] == pytest.approx([0.7, 0.3, 0])
    trials = read(GAMBLES.assign(p_gain=0.5, p_loss=0.3))
    assert trials.probabilities[0, 1] == pytest.approx([0.5, 0.3, 0.2])


def create_frequency_table(name):
    accepted = LETTERED.assign(choice="b", **{name: ACCEPT_COUNTS})
    table = pd.concat([accepted, LETTERED.assign(choice="a", **{name: 20 - ACCEPT_COUNTS})])
    return table[table[name] > 0]


@pytest.mark.parametrize(
    "table",
    [
        LETTERED.assign(n=20, bRate=ACCEPT_COUNTS / 20),
        LETTERED.assign(N=20, percent_A=100 - 5 * ACCEPT_COUNTS),
        LETTERED.assign(n_a=20 - ACCEPT_COUNTS, n_b=ACCEPT_COUNTS),
        GAMBLES.drop(columns="choice").assign(n_trials=20, accept_share=ACCEPT_COUNTS / 20),
        *map(create_frequency_table, ("count", "n", "weight")),
    ],
)
def test_aggregated_choices_match_binomial_regression(table):
    design = np.c_[GAMBLES["gain"], -GAMBLES["loss"]]

    def compute_loss(coefficients):
        logits = design @ coefficients
        return -ACCEPT_COUNTS @ log_expit(logits) - (20 - ACCEPT_COUNTS) @ log_expit(-logits)

    gain_slope, loss_slope = optimum = minimize(compute_loss, [0.1, 0.1], tol=1e-10).x
    variances = 20 * expit(design @ optimum) * expit(-design @ optimum)
    gradient = np.array([-loss_slope / gain_slope**2, 1 / gain_slope])
    error = (gradient @ np.linalg.solve(design.T * variances @ design, gradient)) ** 0.5
    actual = inverse.fit_choices(table, LINEAR, **OPTIONS).to_frame().loc["loss_aversion"]
    assert actual.iloc[:2].tolist() == pytest.approx([loss_slope / gain_slope, error], rel=1e-3)


def test_integer_weights_of_single_trials_are_not_counts():
    trials = read(GAMBLES.assign(weight=5))
    assert (trials.counts.sum(), trials.weights.sum()) == (120, 600)


@pytest.mark.parametrize("name", ["subjID", "Participant Code", "subject_nr", "worker_id", "ID"])
def test_subject_column_names(name):
    assert set(read(GAMBLES.assign(**{name: np.arange(120) // 40})).subjects) == {0, 1, 2}


def test_row_id_is_not_a_subject():
    assert read(GAMBLES.assign(id=range(120))).subjects is None


def test_rare_spelling_of_a_subject_is_merged():
    trials = read(GAMBLES.assign(subject=["anna", *["Anna"] * 59, *["Bo"] * 60]))
    assert set(trials.subjects) == {"Anna", "Bo"}
    assert 'Read "anna" and "Anna" as one subject.' in trials.notes


@pytest.mark.parametrize("probability", [0.5, 0.3])
def test_constant_probability_gives_a_fit_without_weighting(probability):
    table, start = GAMBLES.assign(probability=probability), Preference.tversky_kahneman()
    actual = inverse.fit_choices(table, start, starts=1)
    expected = inverse.fit_choices(table, Preference(utility.Prospect()), starts=1)
    pd.testing.assert_series_equal(actual.estimates, expected.estimates)
    assert "gain_weight.curvature" in inverse.fit_choices(table, start, **OPTIONS).assumed


def create_unsigned_losses():
    """Mixed gambles, then loss gambles against a sure loss that lacks its sign."""
    losses = GAMBLES.assign(gain=0, sure=GAMBLES["loss"] / 2, choice=np.arange(120) % 5 < 2)
    return pd.concat([GAMBLES.assign(sure=0), losses[:60].astype({"choice": int})])


RECEIVED = pd.DataFrame({"prob": 0.5, "outcome": np.where(CHOICE, GAMBLES["gain"], 9)})


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (create_unsigned_losses(), "Dominated options are chosen far too often"),
        (pd.DataFrame({"x1": -GAMBLES["loss"], "p1": 0.5, "ce": 3}), "opposite sign"),
        (LETTERED.abs().assign(choice=CHOICE, domain="Loss"), "no such row has a negative"),
        (RECEIVED.assign(choice=CHOICE), 'read from "prob" and "outcome", but a sure column'),
        (RECEIVED.assign(sure=9, choice=CHOICE), '"outcome" .* is the payoff received'),
        (GAMBLES.assign(safe_payout=3), 'Rename "safe_payout" to sure'),
        (GAMBLES.assign(win_chance=0.3), 'Rename "win_chance" to probability'),
        (GAMBLES.assign(choice=CHOICE + 1), "not 1 or 0.* Recode that column"),
        (GAMBLES.assign(choice=2 * CHOICE - 1), "write a rejection as 0"),
        (LETTERED.assign(bRate=0.3), "needs the number of responses"),
        (GAMBLES.assign(subject=["ab", "AB"] * 60), "differ only in case"),
        (pd.DataFrame({"q1": ["up"], "q2": ["down"]}), "needs lotteries.* one response column"),
    ],
)
def test_misleading_tables_raise_even_when_bad_rows_are_skipped(table, message):
    with pytest.raises(InputError, match=message):
        inverse.fit_choices(table, LINEAR, skip_bad_rows=True, **OPTIONS)


@pytest.mark.parametrize("pooling", ["none", "complete"])
def test_reversed_table_of_short_sessions_has_no_estimate(pooling):
    table = GAMBLES.assign(choice=1 - CHOICE, subject=np.arange(120) // 12)
    with pytest.raises(InputError, match="wrong way round"):
        inverse.fit_choices(table, LINEAR, pooling=pooling, **OPTIONS)
