import sys
import tempfile
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from cptrl.cli import dispatch
from experiments.__main__ import EXPERIMENTS
from experiments.studies import attitudes

BARS, TRAINING_BARS, HORIZON = 400, 240, 8


@pytest.fixture
def prices():
    steps = np.random.default_rng(0).normal(0, 0.02, BARS)
    days = pd.date_range("2020-01-01", periods=BARS, name="date")
    return pd.DataFrame({"close": 100 * np.exp(steps.cumsum())}, days)


@pytest.fixture
def run_attitudes(run_quick_study, tmp_path):
    def run(prices):
        prices.to_csv(tmp_path / "mine.csv")
        return run_quick_study(
            "attitudes", "--data", tmp_path / "mine.csv", "--seeds", 1, "--steps", 1
        )

    return run


def test_attitudes_scores_all_agents_on_the_same_periods(
    run_attitudes, prices, monkeypatch, capsys
):
    monkeypatch.setitem(sys.modules, "stable_baselines3", None)
    tables = run_attitudes(prices)
    assert 'PPO was left out. To add it, run pip install ".[peers]".' in capsys.readouterr().out

    out_of_sample = tables["periods"].query("span == 'out of sample'")
    period_returns = out_of_sample.pivot(index="period", columns="agent", values="% log return")
    assert set(period_returns) == {*attitudes.ATTITUDES, "holding"}
    price_returns = 100 * np.diff(np.log(prices["close"][TRAINING_BARS::HORIZON]))
    price_returns[0] -= 0.05  # the fee to enter
    assert period_returns["holding"].to_numpy() == pytest.approx(price_returns, abs=1e-3)

    scores = (
        tables["scores"]
        .query("span == 'out of sample'")
        .set_index("agent")
        .loc[list(period_returns)]
    )
    assert scores["neutral"].to_numpy() == pytest.approx(period_returns.mean().to_numpy())
    value = period_returns.where(period_returns > 0, 2.25 * period_returns).mean().to_numpy()
    certainty_equivalent = np.where(value > 0, value, value / 2.25)
    assert scores["loss aversion"].to_numpy() == pytest.approx(certainty_equivalent)


def test_attitudes_trains_on_no_later_bar(prices):
    changed = prices.copy()
    changed.iloc[TRAINING_BARS:] *= 3
    (training, test), (same, _) = attitudes.split_market(prices), attitudes.split_market(changed)
    assert training.bar_data.equal(same.bar_data)
    assert training.prices.index[-1] < test.prices.index[0]


def test_ppo_gets_the_neutral_agents_time_and_leaves_no_temporary_directory(
    run_attitudes, prices, tmp_path, monkeypatch
):
    pytest.importorskip("stable_baselines3")
    monkeypatch.setattr(attitudes, "ATTITUDES", {"neutral": attitudes.ATTITUDES["neutral"]})
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    agents = run_attitudes(prices)["agents"].set_index("agent")
    assert agents["seconds"]["PPO"] >= agents["seconds"]["neutral"]
    assert agents["steps"]["PPO"] > 0
    assert list(tmp_path.glob("attitudes/tensorboard/mine.csv/PPO/events.*"))
    assert not list(tmp_path.glob("SB3*"))


def test_ppo_rewards_match_the_backtest_ledger(prices):
    pytest.importorskip("stable_baselines3")
    from cptrl.trading.evaluation.ledger import simulate_strategy
    from cptrl.trading.evaluation.strategies import create_trend_strategy
    from experiments.studies.attitudes.ppo import backtest_ppo

    test = attitudes.split_market(prices)[1]
    trend = list(test.features).index("trend")
    follower = SimpleNamespace(
        predict=lambda observations: (np.where(observations[:, trend] > 0, 2, 0), None),
        get_vec_normalize_env=lambda: SimpleNamespace(normalize_obs=np.copy),
    )
    actual = backtest_ppo(follower, test)
    expected = attitudes.PeriodResults.from_ledger(
        simulate_strategy(test, create_trend_strategy(test)), HORIZON
    )
    assert np.array_equal(actual.targets, expected.targets)
    assert actual.log_returns == pytest.approx(expected.log_returns, abs=1e-6)


def test_mujoco_puts_the_reference_between_untrained_and_trained(run_quick_study):
    pytest.importorskip("mujoco")
    tables = run_quick_study("mujoco", "--seeds", 1)
    ours, returns = tables["results"]["ours"], tables["episodes"].groupby("agent")["return"]
    untrained, trained = ours["untrained: mean return"], returns.mean()
    assert ours["reference"] == pytest.approx((untrained + trained["neutral"]) / 2)
    assert trained.min() > 2 * untrained
    neutral, averse = (x["mean"].tolist() for _, x in tables["curves"].groupby("agent", sort=False))
    assert neutral[0] == averse[0]
    assert neutral[-1] != averse[-1]


def test_mujoco_names_the_missing_extra(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "mujoco", None)
    assert dispatch("experiments", EXPERIMENTS, ["mujoco", "--out", str(tmp_path / "run")])
    assert 'pip install ".[mujoco]"' in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
