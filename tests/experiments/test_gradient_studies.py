import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from scipy.stats import binom

import cptrl
from cptrl.envs import problems
from experiments.common import callbacks
from experiments.studies import stochastic


@pytest.fixture
def run_one_seed(run_quick_study, monkeypatch):
    """Run one seed without TensorBoard plots, which take most of the time."""
    monkeypatch.setattr("cptrl.training.logger._PLOT_COUNT", 0)
    return lambda name: run_quick_study(name, "--seeds", 1)


def test_stochastic(run_one_seed):
    tables = run_one_seed("stochastic")
    assert tables["results"]["exact"][["CPT value", "P(A)"]].tolist() == pytest.approx(
        [43 / 36, 0.8]
    )
    assert tables["results"]["ours"]["CPT value"] > 13 / 12  # the best deterministic policy's
    for _, bias in tables["bias"].groupby("credit"):
        assert (np.diff([*bias["P(A)"], 0.8]) > 0).all()


def test_leave_one_out_stationary_point_maximizes_expected_batch_value():
    size = 12
    counts = np.arange(size + 1)
    weights = np.interp(counts / size, [0, 0.1, 1], [0, 0.5, 1])

    def compute_mean_value(p):  # by how many episodes pay at least 1, and how many 1.5
        tails = binom.pmf(counts, size, (1 + p) / 2) + binom.pmf(counts, size, (1 - p) / 2) / 2
        return weights @ tails

    peak = minimize_scalar(lambda p: -compute_mean_value(p), bounds=(0, 1)).x
    assert stochastic.find_stationary_point("episode", size) == pytest.approx(peak, abs=1e-4)


def test_memory(run_one_seed):
    results = run_one_seed("memory")["results"]
    values, ours = results.filter(like="CPT value", axis=0), results["ours"]
    assert (values["ours"] <= values["exact"] + 1e-9).all()
    assert ours["house-money, with memory: CPT value"] > 0.880634  # the best Markov policy's
    assert ours["mixed-bet, Markov: P(bet) after 0"] == ours["mixed-bet, Markov: P(bet) after 1"]


def test_scaling(run_one_seed):
    tables = run_one_seed("scaling")
    results, curves = tables["results"], tables["curves"]
    assert results["ours"]["n = 3, CPT-PG"] > results["ours"]["n = 3, SPSA"]
    assert (results["worst"] >= -20).all()  # 10n moves off the grid, at 2/n each
    assert (curves.groupby(["size", "learner"])["steps"].max() == [1800, 1800, 5400, 5400]).all()


def test_traffic(run_one_seed):
    tables = run_one_seed("traffic")
    values = tables["results"].filter(like="CPT value", axis=0)
    assert values["exact"].tolist() == pytest.approx([3.6, 3, 4.5, 4])
    assert (values["ours"] <= values["exact"]).all()
    leaving = tables["routes"].groupby(["place", "x", "y"])[["up", "right", "down", "left"]].mean()
    assert leaving.loc["town", 0, 1].sum() >= 1 - 1e-9
    assert leaving.loc["town", 2, 1].sum() == leaving.loc["city", 3, 2].sum() == 0


def test_electricity(run_one_seed):
    tables = run_one_seed("electricity")
    for agent, day in tables["schedules"].groupby("agent"):
        assert day["charge"].iloc[0] == 0
        assert day["solar supply"].sum() == pytest.approx(18.66)
        # Energy is conserved, and a mean demand of E[max(0, N(1, 1))] = 1.083 is used each step.
        consumed = (day["charge"] + day["solar supply"] - day["energy sold"])[:3] - day["charge"][
            1:4
        ].values
        assert consumed.mean() == pytest.approx(1.083, abs=0.1)
        quantities = (
            f"{x} value, {agent} agent" for x in ("very-averse", "neutral", "very-seeking")
        )
        assert tables["results"]["ours"][list(quantities)].is_monotonic_increasing


def test_casino(run_one_seed):
    tables = run_one_seed("casino")
    results = tables["results"]
    assert results["exact"].tolist() == pytest.approx([3.00314, 3.70125], abs=1e-5)
    for (rounds, name), plan in tables["plans"].groupby(["rounds", "plan"]):
        assert plan["leave"].sum() == pytest.approx(1)
        assert plan["leave"] @ plan["winnings"] == pytest.approx(0, abs=1e-6)  # the bets are fair
        if name == "exact":
            gambler = problems.cases()["casino-5"].preference
            value = gambler.value(plan["winnings"].tolist(), plan["leave"].tolist())
            assert value == pytest.approx(results["exact"][f"CPT value, {rounds} rounds"])


def test_learning_curve_is_evaluated_at_each_requested_step():
    agent = cptrl.CPTPG(problems.one_choice(), cptrl.Preference(), batch_episodes=10)
    (curve,) = callbacks.record_learning_curves(
        agent, np.array([0, 3, 10, 11, 30.5]), lambda x: x.num_timesteps
    )
    assert curve == [0, 10, 10, 20, 40]
