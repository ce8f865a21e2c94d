import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from cptrl import InputError, tabular
from cptrl.envs import problems
from experiments.studies import grid_recovery, gridworld, humans


def test_risk_seeking_agent_learns_the_corridor_and_is_recovered(run_quick_study):
    tables = run_quick_study("gridworld", "--seeds", 1)
    results, routes = tables["results"], tables["routes"]
    assert results.loc["agent 1: V(start)", "ours"] == pytest.approx(13.8241, abs=0.5)
    corridor = [[1, y] for y in range(8, 2, -1)] + [[0, 2]]
    for source in "planner", "seed 0":
        assert routes.loc[routes["by"] == source, ["x", "y"]].to_numpy().tolist() == corridor
    assert tables["values"]["fitted"].tolist() == pytest.approx(tables["values"]["true"], abs=0.1)
    error = results.loc["prospect 1: policy error"]
    assert 0 < error["ours"] < error["published"]


@pytest.mark.parametrize("family", grid_recovery.FAMILIES)
def test_each_family_takes_five_routes_and_is_recovered(family):
    plans = [tabular.solve(gridworld.GRID, x).q.numpy() for x in problems.grid_agents(family)]
    assert len({tuple(gridworld.trace_route(q)) for q in plans}) == 5
    states = grid_recovery.recover_preference(family, 2, 10_000, seed=0, quick=True).states
    assert states["error"].mean() < 4 * states["expected_error"].mean() < 0.02


def test_error_decays_as_inverse_square_root_within_bounds(run_quick_study):
    results = run_quick_study("sample-complexity")["results"]
    assert results.loc["slope of log error", "ours"] == pytest.approx(-0.5, abs=0.15)
    sizes = results.dropna(subset="floor")
    assert (sizes[["ours", "tight_bound", "bound"]].diff(axis=1).iloc[:, 1:] > 0).all(axis=None)
    assert results.loc["share of states within Weissman's bound", "ours"] >= 0.95


def test_incentive_designed_on_a_fit_reaches_targets_for_the_true_rider(run_quick_study):
    rides = run_quick_study("ridesharing", "--seeds", 1)["rides"]
    first = rides[rides["time"] == 0]
    assert first["true"].tolist() == pytest.approx([0.7997, 0.5971, 0.2625, 0.0405], abs=1e-4)
    assert rides["fitted"].tolist() == pytest.approx(rides["true"], abs=0.03)
    assert first["paid"].tolist()[2:] == pytest.approx([0.8, 0.5], abs=0.06)


def test_the_published_medians_need_a_weighting(run_quick_study):
    tables = run_quick_study("humans")
    parameters = tables["results"].dropna(subset="published")
    assert parameters["ours"].tolist() == pytest.approx(parameters["published"], abs=0.05)
    assert tables["weightings"]["weighting"].iloc[-1] == "none"
    assert len(tables["equivalents"]) == 56


def write_choices(file, aversions):
    rng = np.random.default_rng(0)
    subject = np.arange(len(aversions)).repeat(300)
    gain, loss = rng.integers(10, 41, len(subject)), rng.integers(5, 21, len(subject))
    choice = rng.random(len(subject)) < expit(0.3 * (gain - np.take(aversions, subject) * loss))
    columns = {"subject": subject, "gain": gain, "loss": loss, "choice": choice.astype(int)}
    pd.DataFrame(columns).to_csv(file, index=False)
    return file


def test_loss_aversion_is_recovered_per_subject(run_quick_study, tmp_path):
    tables = run_quick_study(
        "humans", "--data", write_choices(tmp_path / "bets.csv", [1, 1.5, 2, 3])
    )
    assert tables["people"]["estimate"].tolist() == pytest.approx([1, 1.5, 2, 3], rel=0.15)
    assert tables["models"]["model"].iloc[-1] == "expected value"


def test_single_subject_is_rejected(tmp_path):
    data = write_choices(tmp_path / "bets.csv", [2])
    with pytest.raises(InputError, match="several subjects"):
        humans.main(["--data", str(data), "--out", str(tmp_path / "run")])


def test_certainty_equivalents_are_rejected_as_choice_data(tmp_path):
    with pytest.raises(InputError, match="require a table of choices"):
        humans.main(["--data", str(humans.TABLE_3), "--out", str(tmp_path / "run")])
