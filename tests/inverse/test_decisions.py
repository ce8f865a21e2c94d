import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from torch import nn

from cptrl import FiniteMDP, InputError, Preference, inverse, tabular, utility, weighting
from cptrl.envs import problems
from experiments.benchmarks import simulated
from experiments.benchmarks.optimality import coverage
from experiments.common.trials import Trials

RIDES = problems.ride_sharing()
TRUE_PREFERENCE = Preference(utility.Prospect(0.8, 1.2, 2.0))
INITIAL = Preference(utility.Prospect())


def get_expected_counts(mdp, policy, visits=1e6):
    """Return counts proportional to the policy, whose optimum is the true parameters."""
    counts = (policy * ~mdp.terminal[:, None] * visits).round().long()
    *times, states, actions = indices = counts.nonzero(as_tuple=True)
    return {
        "states": states,
        "actions": actions,
        "counts": counts[indices],
        "times": [*times, None][0],
    }


def sample_decisions(subject_count=1, episodes=3000, true=TRUE_PREFERENCE, seed=0):
    policy = tabular.solve(RIDES, true).policy(1.5)
    data = simulated.generate_decisions(
        RIDES, policy, subject_count, episodes, np.random.default_rng(seed)
    )
    return data if subject_count > 1 else data | {"subjects": None}


@pytest.fixture(scope="module")
def fit():
    return inverse.fit(RIDES, preference=INITIAL, **sample_decisions(episodes=20_000))


@pytest.mark.parametrize("options", [{}, {"loss": "kl"}, {"method": "lbfgs", "starts": 1}])
def test_expected_counts_recover_parameters(options, device):
    mdp = problems.ride_sharing().to(device)
    policy = tabular.solve(mdp, TRUE_PREFERENCE).policy(1.5)
    fit = inverse.fit(mdp, preference=INITIAL, **get_expected_counts(mdp, policy), **options)
    assert fit.estimates.tolist() == pytest.approx([0.8, 1.2, 2.0, 1.5], rel=1e-3)
    torch.testing.assert_close(tabular.solve(mdp, fit.preference).policy(fit.beta), fit.policy)
    assert (fit.preference.valuation, float(INITIAL.utility.loss_aversion)) == ("nested", 2.25)


def test_weighting_reference_discount_and_lapse_are_recovered():
    true = Preference(utility.Entropic(0.3), loss_weight=weighting.Prelec(0.7), reference=-0.3)
    uniform_policy = RIDES.available / RIDES.available.sum(-1, keepdim=True).double()
    policy = tabular.solve(RIDES, true, discount=0.9).policy(2).lerp(uniform_policy, 0.1)
    start = Preference(utility.Entropic(0.1), loss_weight=weighting.Prelec(1))
    free = ["utility", "weighting", "reference", "beta", "discount", "lapse"]
    fit = inverse.fit(RIDES, preference=start, free=free, **get_expected_counts(RIDES, policy, 1e8))
    truth = {"reference": -0.3, "risk_aversion": 0.3, "loss_weight.curvature": 0.7}
    truth |= {"beta": 2, "discount": 0.9, "lapse": 0.1}
    assert fit.estimates.to_dict() == pytest.approx(truth, rel=1e-3)


def test_zero_lapse_interval_starts_at_zero():
    data = get_expected_counts(RIDES, tabular.solve(RIDES, TRUE_PREFERENCE).policy(1.5), 1000)
    frame = inverse.fit(
        RIDES, preference=TRUE_PREFERENCE, free=["beta", "lapse"], **data
    ).to_frame()
    assert frame.loc["lapse", "lower"] == 0
    assert 3 / data["counts"].sum() < frame.loc["lapse", "upper"] < 0.05


def test_horizon_requires_and_uses_times():
    mdp = problems.grid_world("S.G\nXg.", horizon=4, accuracy=0.6)
    data = get_expected_counts(
        mdp, policy := tabular.solve(mdp, Preference.entropic(0.5)).policy(3)
    )
    fit = inverse.fit(mdp, preference=Preference.entropic(0), **data)
    torch.testing.assert_close(fit.policy, policy, atol=1e-5, rtol=0)
    assert fit.states().index.names == ["time", "state"]
    with pytest.raises(InputError, match="Pass times"):
        inverse.fit(mdp, [0], [0], INITIAL)


class PiecewiseLinear(nn.Module):
    """Its parameters are float32, and one is a vector that no batch could broadcast with."""

    def __init__(self, log_slopes):
        super().__init__()
        self.log_slopes = nn.Parameter(torch.tensor(log_slopes))

    def forward(self, z):
        mild, severe = self.log_slopes.exp()
        return z.clamp(min=0) + mild * z.clamp(-0.5, 0) + severe * (z + 0.5).clamp(max=0)


def test_custom_utility_is_fitted():
    policy = tabular.solve(RIDES, Preference(PiecewiseLinear([0.25, 1.0]))).policy(1.5)
    fit = inverse.fit(
        RIDES,
        preference=Preference(PiecewiseLinear([0.0, 0.0])),
        **get_expected_counts(RIDES, policy),
    )
    assert fit.preference.utility.log_slopes.tolist() == pytest.approx([0.25, 1], abs=1e-3)
    assert list(fit.estimates.index) == ["log_slopes[0]", "log_slopes[1]", "beta"]


def test_parameters_are_tied_by_name_or_identity():
    shared, data = nn.Parameter(torch.tensor(0.9)), sample_decisions()
    one = inverse.fit(RIDES, preference=Preference(utility.Prospect(shared, shared)), **data)
    named = inverse.fit(RIDES, preference=INITIAL, tied="gain_exponent=loss_exponent", **data)
    assert one.estimates["gain_exponent"] == one.estimates["loss_exponent"]
    assert named.estimates.tolist() == pytest.approx(one.estimates.tolist(), rel=1e-3)
    assert named.aic == pytest.approx(6 - 2 * named.log_likelihood)


@pytest.mark.parametrize("loss", ["likelihood", "weighted", "kl"])
def test_each_loss_matches_scipy_optimum(loss):
    data = sample_decisions()
    states, actions, counts = data["states"], data["actions"], data["counts"]
    loss_weights = {"weighted": 1.0 + 5 * actions, "kl": 1 / np.bincount(states, counts)[states]}

    def compute_loss(point):
        policy = tabular.solve(RIDES, Preference.entropic(point[0])).policy(point[1]).numpy()
        return -np.average(
            np.log(policy[states, actions]), weights=counts * loss_weights.get(loss, 1)
        )

    options = {"weights": loss_weights[loss]} if loss == "weighted" else {"loss": loss}
    fit = inverse.fit(RIDES, preference=Preference.entropic(0), **data, **options)
    expected = minimize(compute_loss, [0.5, 1], bounds=[(-2, 2), (0.1, 9)], tol=1e-12).x
    assert fit.estimates.tolist() == pytest.approx(expected, rel=2e-3)


def test_standard_errors_are_invariant_to_weight_scale():
    data = sample_decisions()
    unweighted, scaled = (
        inverse.fit(
            RIDES, preference=TRUE_PREFERENCE, free="beta", weights=x, **data
        ).standard_errors
        for x in (None, np.full(len(data["states"]), 100))
    )
    assert scaled["beta"] == pytest.approx(unweighted["beta"])


@pytest.mark.parametrize("study", ["the same, KL loss", "60 choices, partly pooled"])
def test_intervals_cover_true_parameters(study):
    rows = coverage.measure_coverage(Trials(range(1), 0.5, "cpu", 1), study)
    assert all(0.88 <= row["covered"] <= 0.995 for row in rows), rows


def create_one_step_mdp(lotteries):
    """Each state offers a reward of 0, or a lottery of (probability, reward) pairs."""
    end = len(lotteries)
    states = [[[(1, end, 0)], [(p, end, x) for p, x in lottery]] for lottery in lotteries]
    return FiniteMDP.from_outcomes([*states, {}])


EVEN_BETS = create_one_step_mdp([[(0.5, gain), (0.5, -1)] for gain in (1, 2, 3, 4)])
SURE_REWARDS = create_one_step_mdp([[(1, x)] for x in (-1, 0.5, 2)])
SHAPE_PARAMETERS = ["gain_exponent", "loss_exponent", "loss_aversion"]


@pytest.mark.parametrize(
    ("mdp", "true", "options", "unidentified"),
    [
        (RIDES, utility.LogProspect(), {"free": ["utility", "beta"]}, ["gain_scale", "loss_scale"]),
        (SURE_REWARDS, utility.Prospect(), {}, SHAPE_PARAMETERS),
        (
            problems.grid_world("S.G\nXg."),
            utility.Entropic(0.1),
            {"free": ["reference", "utility", "beta"]},
            ["reference"],
        ),
        (EVEN_BETS, utility.Prospect(), {"tied": "gain_exponent=loss_exponent"}, SHAPE_PARAMETERS),
        (EVEN_BETS, utility.Prospect(), {"free": ["loss_aversion", "beta"]}, []),
    ],
    ids=[
        "scale of u",
        "deterministic",
        "non-terminating reference",
        "even risks",
        "even, exponent fixed",
    ],
)
def test_unidentified_parameters_are_reported(mdp, true, options, unidentified):
    policy = tabular.solve(mdp, Preference(true)).policy(2)
    data = get_expected_counts(mdp, policy, 1e4)
    fit = inverse.fit(mdp, preference=Preference(true), **data, **options)
    assert fit.unidentified == unidentified
    assert fit.estimates[unidentified].isna().all()
    assert np.isinf(fit.standard_errors[unidentified]).all()
    assert fit.estimates["beta"] == pytest.approx(2, rel=0.01)
    assert ("Not identified" in str(fit)) == bool(unidentified)


class PartiallyDefinedEntropic(utility.Entropic):
    def formula(self, z, k):
        return super().formula(z, k).where(k >= 0, torch.nan)


def test_failed_start_does_not_affect_other_starts():
    data = get_expected_counts(RIDES, tabular.solve(RIDES, Preference.entropic(0.02)).policy(1))
    fit = inverse.fit(RIDES, preference=Preference(PartiallyDefinedEntropic(0.5)), **data)
    assert fit.estimates.tolist() == pytest.approx([0.02, 1], rel=1e-3)


def test_batched_fit_matches_individual_fits():
    data = sample_decisions(subject_count=3) | {"free": ["loss_aversion", "beta"]}
    batched = inverse.fit(RIDES, preference=TRUE_PREFERENCE, **data)
    individual = data | {"counts": data["counts"] * (data["subjects"] == 1), "subjects": None}
    individual = inverse.fit(RIDES, preference=TRUE_PREFERENCE, **individual)
    for name in ("estimates", "standard_errors"):
        expected = pytest.approx(getattr(individual, name).tolist(), rel=1e-3)
        assert getattr(batched, name).loc[1].tolist() == expected
        assert getattr(batched.of(1), name).tolist() == expected
    policies = tabular.solve(RIDES, batched.preference).policy(batched.beta)
    torch.testing.assert_close(policies, batched.policy)
    assert batched.states().loc[1, "visits"].tolist() == individual.states()["visits"].tolist()


def test_error_bounds_match_formulas_and_hold(fit):
    table = fit.states()
    row, visits = table.loc[2], table.loc[2, "visits"]
    assert row["bound"] - row["gap"] == pytest.approx(2 * np.sqrt(2 * np.log(4 / 0.05) / visits))
    assert row["tight_bound"] - row["gap"] == pytest.approx(np.sqrt(2 * np.log(2 / 0.05) / visits))
    error = (fit.policy - tabular.solve(RIDES, TRUE_PREFERENCE).policy(1.5)).abs().sum(-1).numpy()
    assert (error <= table["tight_bound"] + 1e-12).all()
    assert (table["tight_bound"] <= table["bound"]).all()


def test_risky_state_is_most_informative():
    mdp = create_one_step_mdp([[(1, 1)], [(0.5, 2), (0.5, -1)], [(1, -1)]])
    data = get_expected_counts(mdp, tabular.solve(mdp, TRUE_PREFERENCE).policy(1), 100)
    fit = inverse.fit(mdp, preference=TRUE_PREFERENCE, free="loss_aversion", **data)
    best = fit.most_informative(1)
    assert best.index.tolist() == [1]
    assert best["usefulness"].item() == pytest.approx(1 / 101, rel=0.05)


def test_true_family_ranks_first(fit):
    data = sample_decisions(episodes=20_000)
    neutral = inverse.fit(RIDES, preference=Preference(), **data)
    table = inverse.compare({"neutral": neutral, "prospect": fit}, folds=3)
    assert (
        table.index.tolist() == table.sort_values("aic").index.tolist() == ["prospect", "neutral"]
    )
    assert (table["held_out"] < table["log_likelihood"]).all()
    with pytest.raises(InputError, match="same data"):
        inverse.compare(
            {"a": fit, "b": inverse.fit(RIDES, preference=Preference(), **sample_decisions())}
        )


def test_one_step_incentive_is_split_between_options():
    data = get_expected_counts(SURE_REWARDS, tabular.solve(SURE_REWARDS, Preference()).policy(2))
    fit = inverse.fit(SURE_REWARDS, preference=Preference(), **data)
    bonus = inverse.design_incentives(fit, {(0, 1): 0.8}).bonus
    half = (np.log(4) / 2 + 1) / 2  # β (-1 + both halves) = logit 0.8
    assert bonus.flatten().tolist() == pytest.approx([-half, half, *[0] * 6], abs=1e-4)


def test_incentives_reach_target_policy(fit):
    plan = inverse.design_incentives(fit, {(2, 1): 0.9, (3, 1): 0.5}, adjustable=[False, True])
    policy = tabular.solve(plan.mdp, fit.preference).policy(fit.beta)
    assert policy[2:4, 1].tolist() == pytest.approx([0.9, 0.5], abs=1e-5)
    assert not plan.bonus[:, 0].any()
    with pytest.raises(InputError, match="No change"):
        inverse.design_incentives(fit, {(2, 0): 0.6, (2, 1): 0.6})
    with pytest.raises(InputError, match="does not offer"):
        inverse.design_incentives(fit, {(20, 0): 0.5})


@pytest.mark.parametrize(
    ("states", "actions", "options", "message"),
    [
        ([], [], {}, "no decisions"),
        ([0, 99], [0, 0], {}, r"states\[1\] must be an integer from 0 to 24, got 99"),
        ([0], ["ride"], {}, r"actions\[0\] must be an integer .* got 'ride'"),
        ([0.5], [0], {}, "got 0.5"),
        ([0, 1], [0], {}, "an entry for each decision"),
        ([20], [0], {}, "does not offer"),
        ([24], [0], {}, "is terminal"),
        ([0], [0], {"weights": [-1]}, "weights must"),
        ([0], [0], {"counts": [0]}, "no decisions"),
        ([0], [0], {"subjects": [None]}, "is empty"),
        ([0], [0], {"free": "lambda"}, "not a parameter"),
        ([0], [0], {"free": []}, "free must name at least one"),
        ([0], [0], {"tied": "beta"}, "must join two"),
        ([0], [0], {"pooling": "partial"}, "at least 3 subjects"),
        ([0, 1, 2, 3], [1, 1, 0, 0], {}, "perfectly separable"),
    ],
)
def test_invalid_data_raise(states, actions, options, message):
    with pytest.raises(InputError, match=message):
        inverse.fit(RIDES, states, actions, INITIAL, **options)


@pytest.mark.parametrize("method", ["natural", "lbfgs"])
def test_iteration_limit_raises(method):
    with pytest.raises(InputError, match="did not converge"):
        inverse.fit(
            RIDES, preference=INITIAL, max_iterations=1, method=method, **sample_decisions()
        )


def test_fit_log_requires_finite_mdp():
    with pytest.raises(InputError, match="must be a FiniteMDP"):
        inverse.fit_log("log.csv", INITIAL, object())


def test_partial_pooling_reports_confounded_parameters():
    aversions = torch.tensor([[1.6], [2.0], [2.5], [3.0]])
    policies = tabular.solve(EVEN_BETS, Preference(utility.Prospect(1, 1, aversions))).policy(2)
    counts = (policies[:, :4] * 2000).round().long()
    indices = counts.nonzero(as_tuple=True)
    data = dict(
        zip(("subjects", "states", "actions"), indices, strict=True), counts=counts[indices]
    )
    tied = "gain_exponent=loss_exponent"
    with pytest.raises(InputError, match=f"do not identify {', '.join(SHAPE_PARAMETERS)},"):
        inverse.fit(EVEN_BETS, preference=INITIAL, tied=tied, pooling="partial", **data)


def test_incentives_reject_unidentified_parameters():
    mdp = create_one_step_mdp([[(0.5, 3), (0.5, -1)]])
    fit = inverse.fit(mdp, [0, 0], [0, 1], INITIAL, counts=[30, 70], free=["loss_aversion", "beta"])
    with pytest.raises(InputError, match="do not identify loss_aversion, beta"):
        inverse.design_incentives(fit, {(0, 1): 0.9})


def test_reversed_actions_have_no_estimate():
    data = get_expected_counts(EVEN_BETS, tabular.solve(EVEN_BETS, INITIAL).policy(2).flip(-1), 200)
    with pytest.raises(InputError, match="wrong way round"):
        inverse.fit(EVEN_BETS, preference=INITIAL, free=["loss_aversion", "beta"], **data)
