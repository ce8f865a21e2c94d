"""Files that cptrl once wrote. Never change them: a new format adds a directory beside them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import cptrl
from cptrl import trading
from cptrl.cli import main
from cptrl.envs import problems

FORMATS = sorted(Path(__file__).parent.glob("format_*"))
AGENTS = ["cptpg", "spsa", "q", "weighted_q"]


@pytest.fixture(params=FORMATS, ids=lambda directory: directory.name)
def expected(request, tmp_path, monkeypatch):
    """Their results when they were written. The test runs in a copy of their directory."""
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "copy"))
    return json.loads(Path("expected.json").read_text())


def only_format(version):
    """A directory holds only the file types whose format changed with it."""
    return pytest.mark.parametrize("expected", [FORMATS[version - 1]], indirect=True, ids=[version])


@pytest.mark.parametrize("name", AGENTS)
def test_an_agent_predicts_the_same_and_continues_training(name, expected):
    env = problems.Electricity() if name == "cptpg" else problems.ride_sharing()
    agent, (first, second) = cptrl.load(f"{name}.safetensors", env), expected[name]["observations"]
    opening, state = agent.distribution(first)
    following, _ = agent.distribution(second, state, reward=-1.0)
    np.testing.assert_allclose([opening, following], expected[name]["distributions"], atol=1e-5)
    assert agent.learn(1).num_timesteps > expected[name]["steps"]


@only_format(1)
def test_a_preference_values_the_same(expected):
    preference, known = cptrl.read_preference("preference.json"), expected["preference"]
    assert preference.value(known["outcomes"]).item() == pytest.approx(known["value"])
    assert (preference.valuation, preference.unit) == ("total", "USD")


@only_format(1)
def test_a_run_repeats_its_test_and_continues_its_live_period(expected):
    prices = trading.read_prices(trading.embedded_file("sp500"))
    test = json.loads(Path("run/metrics.json").read_text())["test"]
    repeated = trading.backtest("run", prices, start=test["start"]).ledger["log_return"].sum()
    assert repeated == pytest.approx(test["log_return"], abs=1e-5)
    decision = trading.LiveTrader("run", "run/live.json").act(prices[:-1])
    for name, value in expected["decision"].items():
        assert getattr(decision, name) == pytest.approx(value, abs=1e-5)


def test_a_stopped_run_resumes(expected):
    assert 1000 < cptrl.load("stopped_run/checkpoint.safetensors").num_timesteps < 4000
    assert main(["resume", "stopped_run"]) == 0
    assert cptrl.load("stopped_run").num_timesteps >= 4000


@only_format(2)
def test_a_population_predicts_the_same_and_resumes(expected):
    market = trading.Market(trading.embedded_file("sp500")).split()[0]
    population, known = cptrl.load("population.safetensors", market), expected["population"]
    actual = [agent.distribution(np.zeros(7))[0] for agent in population.agents]
    np.testing.assert_allclose(actual, known["distributions"], atol=1e-5)
    assert population.agents[1].data_ranges == list(map(tuple, known["data_ranges"]))
    assert population.num_timesteps < 4000 <= population.resume().num_timesteps
