import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.optimize import least_squares, minimize
from scipy.special import expit, log_expit

from cptrl import InputError, Preference, inverse, tabular, utility
from cptrl.utils import devices
from experiments.benchmarks import simulated
from experiments.studies.humans import TABLE_3

LINEAR = Preference(utility.Prospect(1, 1, 1))
FREE_AVERSION = {"free": ["loss_aversion", "beta"]}


def simulate_even_bets(trials=250, aversion=2.0, seed=0):
    rng = np.random.default_rng(seed)
    gain, loss = rng.integers(10, 41, trials), rng.integers(5, 21, trials)
    accepted = rng.random(trials) < expit(0.3 * (gain - aversion * loss))
    return pd.DataFrame({"gain": gain, "loss": loss, "choice": accepted.astype(int)})


def test_tversky_kahneman_table_matches_least_squares(device):
    table = pd.read_csv(TABLE_3)
    fit = inverse.fit_choices(table, Preference.tversky_kahneman(), device=device)
    names = ["gain_exponent", "gain_weight.curvature", "loss_exponent", "loss_weight.curvature"]
    assert fit.estimates[names].tolist() == pytest.approx(
        [0.8393, 0.6428, 0.9063, 0.7044], abs=5e-5
    )
    assert (fit.unidentified, fit.arbitrary) == (["loss_aversion"], [])
    assert float(fit.preference.utility.loss_aversion) == pytest.approx(2.25)

    near, far, p, reported = table[table["x_far"] > 0].to_numpy().T

    def compute_residuals(point):
        a, g = point
        w = p**g / (p**g + (1 - p) ** g) ** (1 / g)
        return (w * far**a + (1 - w) * near**a) ** (1 / a) - reported

    jacobian = least_squares(compute_residuals, [1, 1]).jac
    noise = fit.estimates["noise"] * (56 / (56 - 4)) ** 0.5
    expected = noise * np.linalg.inv(jacobian.T @ jacobian).diagonal() ** 0.5
    assert fit.standard_errors[names[:2]].tolist() == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("valuation", ["total", "nested"])
def test_even_bets_match_logistic_regression(valuation, device):
    table = simulate_even_bets()
    design, signs = np.c_[table["gain"], -table["loss"]], 2 * table["choice"].to_numpy() - 1
    optimum = minimize(lambda b: -log_expit(signs * (design @ b)).sum(), [0.1, 0.1], tol=1e-10)
    probabilities, (gain_coefficient, loss_coefficient) = expit(design @ optimum.x), optimum.x
    covariance = np.linalg.inv(design.T * probabilities * (1 - probabilities) @ design)
    gradient = np.array([-loss_coefficient / gain_coefficient**2, 1 / gain_coefficient])

    fit = inverse.fit_choices(table, LINEAR, valuation=valuation, device=device, **FREE_AVERSION)
    assert fit.estimates["loss_aversion"] == pytest.approx(
        loss_coefficient / gain_coefficient, rel=1e-4
    )
    error = fit.standard_errors["loss_aversion"]
    assert error == pytest.approx((gradient @ covariance @ gradient) ** 0.5, rel=1e-3)
    assert fit.log_likelihood == pytest.approx(-optimum.fun)
    assert (fit.preference.valuation, fit.preference.unit) == (valuation, "money")


def generate_layouts(table):
    gain, loss, choice = table["gain"], table["loss"], table["choice"]
    letters = choice.map({1: "A", 0: "B"})
    yield table.assign(loss=-loss, choice=choice.map({1: "Yes", 0: " no"}))
    yield table.assign(probability="50%", sure=0, choice=choice == 1)
    yield pd.DataFrame({"x1": gain, "p1": 0.5, "x2": -loss, "accept": choice})
    columns = {"A outcome 1": gain, "A prob 1": 0.5, "A outcome 2": -loss, "B outcome": 0}
    yield pd.DataFrame({**columns, "choice": letters})
    columns = {"x_a1": -loss, "p_a1": 0.5, "x_a2": gain, "p_a2": 0.5, "x_a3": None, "p_a3": None}
    yield pd.DataFrame({**columns, "x_b": 9, "p_b": 0, "choice": letters})


def test_all_layouts_give_the_same_fit():
    expected, *others = (
        inverse.fit_choices(table, LINEAR, starts=1, **FREE_AVERSION).log_likelihood
        for table in (simulate_even_bets(), *generate_layouts(simulate_even_bets()))
    )
    assert others == pytest.approx([expected] * 5)


def test_unanswered_trials_are_counted_and_excluded():
    table = simulate_even_bets().astype({"choice": object})
    table.loc[:2, "choice"] = [-1, None, "timeout"]
    fit, rest = (inverse.fit_choices(x, LINEAR, **FREE_AVERSION) for x in (table, table[3:]))
    assert (fit.unanswered, fit.log_likelihood) == (3, pytest.approx(rest.log_likelihood))
    assert "3 unanswered trials" in str(fit)


def test_defaults_tie_exponents_and_fit_weighting():
    start = Preference.tversky_kahneman()
    varied = simulated.generate_choices(start, 0.3, 1, 400, np.random.default_rng(0))
    estimates = inverse.fit_choices(varied, start).estimates.loc[0]
    assert estimates["gain_exponent"] == estimates["loss_exponent"]
    assert "loss_weight.curvature" in estimates


def test_separable_subject_has_no_estimate_without_pooling():
    separable = simulate_even_bets().assign(
        choice=lambda x: (x["gain"] > 2 * x["loss"]).astype(int)
    )
    ties = pd.DataFrame({"gain": 20, "loss": 10, "choice": [0, 1]})
    assert inverse.fit_choices(
        pd.concat([separable, ties]), LINEAR, **FREE_AVERSION
    ).unidentified == ["beta"]
    for table in (
        separable,
        pd.concat([separable.query("gain != 2 * loss"), ties]),
        separable.assign(choice=0),
    ):
        with pytest.raises(InputError, match="perfectly separable"):
            inverse.fit_choices(table, LINEAR, **FREE_AVERSION)
    subjects = [separable, *(simulate_even_bets(seed=seed) for seed in (1, 2, 3))]
    table = pd.concat([x.assign(subject=name) for name, x in zip("abcd", subjects, strict=True)])
    independent = inverse.fit_choices(table, LINEAR, **FREE_AVERSION)
    assert independent.to_frame()["status"].tolist() == ["separable"] * 2 + ["ok"] * 6
    assert independent.estimates.loc["a"].isna().all()
    pooled = inverse.fit_choices(table, LINEAR, pooling="partial", **FREE_AVERSION)
    assert pooled.estimates.loc["a", "loss_aversion"] == pytest.approx(2, abs=0.1)


def test_partial_pooling_recovers_population_and_reduces_error():
    aversions = np.random.default_rng(0).lognormal(0.7, 0.2, 60)
    table = pd.concat(
        [simulate_even_bets(30, x, i).assign(subject=i) for i, x in enumerate(aversions)]
    )
    fits = {
        x: inverse.fit_choices(table, LINEAR, pooling=x, **FREE_AVERSION)
        for x in ("none", "partial")
    }
    independent, pooled = (np.log(x.estimates["loss_aversion"] / aversions) for x in fits.values())
    assert pooled[independent.notna()].std() < independent.std()
    centre = fits["partial"].population.loc["loss_aversion"]
    assert centre["estimate"] == pytest.approx(np.exp(0.7), rel=0.1)
    assert np.log(centre["people_upper"] / centre["estimate"]) == pytest.approx(0.39, abs=0.12)
    assert inverse.compare(fits, folds=2).index[0] == "partial"


def test_noise_free_equivalents_raise():
    table = simulated.generate_equivalents(
        Preference.entropic(0.01), 0, 1, 20, np.random.default_rng(0)
    )
    with pytest.raises(InputError, match="without any noise"):
        inverse.fit_choices(table, Preference.entropic(0), starts=1)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"choice": []}, "no rows"),
        ({"gain": [1], "loss": [1], "choice": [-1.0]}, "write a rejection as 0"),
        ({"gain": [1], "loss": [1], "choice": [None]}, "no trial has a response"),
        ({"gain": [1], "loss": [1], "choice": [2]}, 'row 1: choice is "2", not 1 or 0'),
        ({"gain": [1], "loss": [1]}, "one response column"),
        ({"gain": [1], "choice": [1]}, "it needs lotteries"),
        ({"gain": [1, 1, 1], "loss": [1, 1, -1], "choice": 1}, "row 3: .* in sign"),
        ({"gain": [1], "loss": [1], "p": [50], "choice": [1]}, "not from 0 to 1"),
        ({"x1": [1], "p1": [0.5], "x2": [2], "p2": [0.4], "ce": [1]}, "do not sum to 1"),
        ({"x1": [1], "x2": [2], "ce": [1]}, "have no probabilities"),
        ({"x1": [1], "p1": [0.5], "x2": [None], "ce": [1]}, "x2 is empty"),
        ({"a_x": [1], "b_x": [2], "choice": ["c"]}, "not a or b"),
    ],
)
def test_invalid_tables_raise(columns, message):
    with pytest.raises(InputError, match=message):
        inverse.fit_choices(pd.DataFrame(columns), LINEAR)


def simulate_equivalents(subject_count=1, trials=12, seed=0):
    rng, count = np.random.default_rng(seed), subject_count * trials
    prize, p = rng.integers(10, 100, count), rng.uniform(0.05, 0.95, count)
    reported = Preference.tversky_kahneman().certainty_equivalent(
        np.c_[prize, 0 * prize], np.c_[p, 1 - p]
    )
    columns = {"x1": prize, "p1": p, "ce": rng.normal(reported.numpy(), 3)}
    return pd.DataFrame({**columns, "subject": np.arange(count) // trials})


def test_small_sample_of_equivalents_has_regression_intervals():
    table = simulate_equivalents().drop(columns="subject")
    frame = inverse.fit_choices(table, Preference.entropic(0)).to_frame()
    prize, p, reported = table.to_numpy().T
    optimum = least_squares(
        lambda k: -np.log1p(p * np.expm1(-k * prize)) / k - reported, 0.01, gtol=1e-14
    )
    squares = 2 * optimum.cost
    half_width = stats.t.ppf(0.975, 11) * (squares / 11 / (optimum.jac**2).sum()) ** 0.5
    bounds = frame[["lower", "upper"]].to_numpy()
    assert bounds[0] == pytest.approx(optimum.x + half_width * np.array([-1, 1]), abs=1e-5)
    assert bounds[1] == pytest.approx(
        (squares / stats.chi2.ppf([0.975, 0.025], 11)) ** 0.5, rel=1e-3
    )


def test_missing_equivalents_are_case_insensitive():
    table = simulate_equivalents().astype({"ce": object})
    table.loc[:2, "ce"] = ["Timeout", " NONE", "n/a"]
    assert inverse.fit_choices(table, Preference.entropic(0), starts=1).unanswered == 3


def test_partial_pooling_keeps_inert_parameters_at_initial_values():
    fit = inverse.fit_choices(
        simulate_equivalents(6, 20), Preference.tversky_kahneman(), pooling="partial"
    )
    assert fit.unidentified == ["loss_exponent", "loss_aversion", "loss_weight.curvature"]
    assert fit.arbitrary == []
    pd.testing.assert_frame_equal(fit.of(2).to_frame(), fit.to_frame().loc[2])


def test_unused_columns_are_listed():
    table = simulate_even_bets().assign(fallback=5, run=3, who=1)
    notes = inverse.fit_choices(table, LINEAR, **FREE_AVERSION).notes
    assert 'Columns not used: "fallback", "run", "who".' in notes
    assert "With no sure column, rejecting a gamble pays 0." in notes
    for table in generate_layouts(simulate_even_bets(60)):
        assert "not used" not in str(inverse.fit_choices(table, LINEAR, starts=1, **FREE_AVERSION))


def test_summary_notes_random_responders_missing_estimates_and_complete_pooling():
    random_choices = simulate_even_bets().assign(
        choice=np.random.default_rng(1).integers(0, 2, 250)
    )
    separable = simulate_even_bets().assign(
        choice=lambda x: (x["gain"] > 2 * x["loss"]).astype(int)
    )
    subjects = zip("abc", (simulate_even_bets(), random_choices, separable), strict=True)
    table = pd.concat([x.assign(subject=name) for name, x in subjects])
    single, independent, complete = (
        " ".join(str(inverse.fit_choices(rows, LINEAR, pooling=pooling, **FREE_AVERSION)).split())
        for rows, pooling in ((table[:250], "none"), (table, "none"), (table, "complete"))
    )
    assert 'The responses of "b" fit little better than random choice' in independent
    assert "of the 3 subjects, who are often the most extreme" in independent
    assert "clustered by subject" in complete
    assert not any(phrase in single for phrase in ("random choice", "extreme", "clustered"))


def test_comparison_excludes_separable_subjects():
    separable = simulate_even_bets().assign(
        choice=lambda x: (x["gain"] > 2 * x["loss"]).astype(int)
    )
    table = pd.concat([simulate_even_bets().assign(subject="a"), separable.assign(subject="b")])
    both, single = (
        inverse.compare(
            {
                "free": inverse.fit_choices(rows, LINEAR, **FREE_AVERSION),
                "neutral": inverse.fit_choices(rows, Preference()),
            },
            folds=2,
        )["held_out"].tolist()
        for rows in (table, table[:250])
    )
    assert both == pytest.approx(single, rel=1e-3)


def test_comparison_rejects_different_data():
    table = simulate_equivalents()
    one, *others = (
        inverse.fit_choices(x, Preference.entropic(0), starts=1)
        for x in (table, table.assign(ce=table["ce"] + 1), table.assign(x1=table["x1"] + 1))
    )
    for fits in ([one, one], *({"one": one, "other": other} for other in others)):
        with pytest.raises(InputError, match="same data"):
            inverse.compare(fits)


def test_reversed_coding_has_no_estimate():
    reversed_table = simulate_even_bets(aversion=3, seed=1).assign(choice=lambda x: 1 - x["choice"])
    with pytest.raises(InputError, match="wrong way round"):
        inverse.fit_choices(reversed_table, LINEAR, **FREE_AVERSION)
    subjects = zip(
        "abc", (simulate_even_bets(), reversed_table, simulate_even_bets(seed=2)), strict=True
    )
    table = pd.concat([x.assign(subject=name) for name, x in subjects])
    frame = inverse.fit_choices(table, LINEAR, **FREE_AVERSION).to_frame()
    assert frame["status"].tolist() == ["ok"] * 2 + ["reversed"] * 2 + ["ok"] * 2
    with pytest.raises(InputError, match='for "b" the choices'):
        inverse.fit_choices(table, LINEAR, pooling="partial", **FREE_AVERSION)


def test_response_bias_is_not_reported_as_reversed_coding():
    biased_choices = np.random.default_rng(0).random((8, 2000)) < 0.9
    bets = simulate_even_bets(2000).assign(
        gain=lambda x: x["gain"] - 9, loss=lambda x: x["loss"] + 30
    )
    subjects = [
        simulate_even_bets(),
        *(bets.assign(choice=responses.astype(int)) for responses in biased_choices),
    ]
    table = pd.concat([x.assign(subject=i) for i, x in enumerate(subjects)])
    fit = inverse.fit_choices(table, LINEAR, starts=1, **FREE_AVERSION)
    assert "reversed" not in fit.to_frame()["status"].tolist()


def test_risk_seeking_is_not_reported_as_reversed_coding():
    rng = np.random.default_rng(0)
    stakes = rng.uniform(1, 10, 300)
    accepted = rng.random(300) < expit(0.3 * (stakes - 0.3 * stakes))
    table = pd.DataFrame({"gain": stakes, "loss": stakes, "choice": accepted})
    fit = inverse.fit_choices(
        table, Preference(utility.Prospect(1, 1, 3)), free="loss_aversion", beta=0.6
    )
    assert fit.estimates["loss_aversion"] == pytest.approx(0.3, abs=0.15)


@pytest.mark.parametrize("acceptance", [0, -2])
def test_nested_equivalents_match_least_squares_and_do_not_identify_reference(acceptance):
    table = simulate_equivalents(trials=40).drop(columns="subject")
    prize, p, reported = table.to_numpy().T

    def compute_residuals(aversion):
        agent = Preference(utility.Prospect(0.8, 0.8, aversion[0]))
        risky = tabular.shortfall(agent, np.c_[prize, 0 * p], np.c_[p, 1 - p], acceptance)
        return (risky - tabular.shortfall(agent, [0], None, acceptance)).numpy() - reported

    optimum = least_squares(compute_residuals, [2], diff_step=1e-6)
    options = {"valuation": "nested", "acceptance": acceptance, "starts": 1}
    start = Preference(utility.Prospect(0.8, 0.8, 2))
    fit = inverse.fit_choices(table, start, free=["loss_aversion", "reference"], **options)
    error = (2 * optimum.cost / 39 / (optimum.jac**2).sum()) ** 0.5
    actual = fit.to_frame().loc["loss_aversion", ["estimate", "standard_error"]]
    assert actual.tolist() == pytest.approx([*optimum.x, error], rel=1e-3)
    assert fit.unidentified == ["reference"]


def test_fit_exceeding_memory_raises(monkeypatch):
    with pytest.raises(InputError, match="Lower starts"):
        inverse.fit_choices(simulate_even_bets(), LINEAR, starts=10**13)
    fit = inverse.fit_choices(simulate_even_bets(), LINEAR, starts=1, **FREE_AVERSION)
    with pytest.raises(InputError, match="Lower folds"):
        inverse.compare({"only": fit}, folds=10**13)
    monkeypatch.setattr(devices, "get_memory_capacity", lambda device: 1_000_000)
    for subject_count, advice in (
        (20, "Lower starts, fit fewer subjects"),
        (2000, "the most decisions"),
    ):
        extra_subjects = simulate_even_bets(subject_count).assign(
            subject=range(1, subject_count + 1)
        )
        with pytest.raises(InputError, match=advice):
            inverse.fit_choices(
                pd.concat([simulate_even_bets().assign(subject=0), extra_subjects]),
                LINEAR,
            )
