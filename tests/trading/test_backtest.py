from dataclasses import replace

import empyrical
import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib import rc_context
from scipy import stats

import cptrl
from cptrl.rollouts.noise import ActionNoise
from cptrl.rollouts.sampling import sample_returns
from cptrl.trading import Market, Trader, backtest, read_assets, write_report
from cptrl.trading.evaluation.ledger import (
    compute_episode_outcomes,
    simulate_constant_position,
    simulate_strategy,
)
from cptrl.trading.evaluation.metrics import compute_metrics
from cptrl.trading.evaluation.splits import plan_folds
from cptrl.trading.evaluation.strategies import (
    create_scheduled_strategy,
    create_trend_strategy,
    generate_noise,
)
from cptrl.trading.prices.bars import find_bar_index, get_timestamps_us
from cptrl.trading.prices.settings import ReadSettings
from cptrl.trading.settings import MarketSettings, StudySettings
from cptrl.training.tensorboard_writer import plot_preference


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"continuous": True, "delay": 2},
        {"reference": "holding", "capital": 100},
        {"reference": 0.01},
    ],
)
def test_the_ledger_matches_the_training_rewards(settings, trained, make_prices, monkeypatch):
    agent, _, _, market = trained(make_prices(1000), 5000, **settings)
    test, bars = backtest(agent, market), torch.arange(12 * 16).reshape(12, 16)
    monkeypatch.setattr(market, "reset", lambda *_: market.reset_at(bars[:, 0]))
    noise = torch.from_numpy(generate_noise(0, get_timestamps_us(market.prices)))[bars.T].unsqueeze(
        1
    )
    monkeypatch.setattr(ActionNoise, "generate", lambda *_: noise.unsqueeze(1))
    returns, _ = sample_returns(market, agent.policy, 12, torch.Generator())
    assert compute_episode_outcomes(market, test.ledger).numpy() == pytest.approx(
        returns.numpy(), rel=1e-4, abs=1e-5
    )
    assert test.metrics["cpt_value"] == pytest.approx(
        agent.preference.value(returns).item(), abs=1e-4
    )
    assert test.metrics["cpt_gains"] - test.metrics["cpt_losses"] == pytest.approx(
        test.metrics["cpt_value"]
    )


def test_metrics_agree_with_empyrical(planted):
    test = backtest(planted[0], planted[-1])
    returns, year = np.expm1(test.ledger["log_return"]), {"annualization": 24 * 365.25}
    expected = {
        "return": empyrical.cum_returns_final(returns),
        "volatility": empyrical.annual_volatility(returns, **year),
        "sharpe": empyrical.sharpe_ratio(returns, **year),
        "sortino": empyrical.sortino_ratio(returns, **year),
        "max_drawdown": empyrical.max_drawdown(returns),
        "expected_shortfall": empyrical.conditional_value_at_risk(returns),
    }
    assert {name: test.metrics[name] for name in expected} == pytest.approx(expected)


def test_turnover_fees_and_exposure_of_a_worked_case():
    prices = pd.DataFrame({"close": 100.0}, pd.date_range("2020-01-01", periods=5))
    market = Market(prices, horizon=2, fee=0.01)
    ledger = simulate_strategy(market, create_scheduled_strategy([1, 1, 0, 1, 0]))
    assert ledger["traded"].tolist() == pytest.approx([1, 1, 0, 2])
    metrics = compute_metrics(market, ledger, cptrl.Preference())
    assert (metrics["turnover"], metrics["exposure"]) == pytest.approx((365.25, 0.75))
    assert metrics["fees"] == pytest.approx(-4 * np.log(0.99))


@pytest.mark.parametrize("position", [-1, 0.5, 1])
def test_a_constant_position_is_rebalanced_and_buy_and_hold_pays_once(position, make_prices):
    prices = make_prices(200)
    gross = np.log1p(position * prices["close"].pct_change()).sum()
    ledger = simulate_constant_position(Market(prices, horizon=16, fee=0.001, delay=1), position)
    assert (ledger["log_return"] + ledger["cost"]).sum() == pytest.approx(gross, abs=1e-6)
    assert ledger["cost"].sum() == pytest.approx(0.001 * ledger["traded"].sum(), rel=0.01)
    if position == 1:
        assert ledger["cost"].sum() == pytest.approx(-2 * np.log(0.999), abs=1e-7)


def test_later_bars_change_no_earlier_decision(planted, make_prices):
    prices = make_prices(500, seed=3)
    changed = prices.copy()
    changed.iloc[301:] *= make_prices(199, seed=4).to_numpy()
    original, other, short = (
        backtest(planted[0], x).ledger for x in (prices, changed, prices[:302])
    )
    assert original["target"][:301].equals(other["target"][:301])
    assert original["target"][:301].equals(short["target"])
    assert not original["target"].equals(other["target"])


def test_action_noise_is_uniform_and_independent(make_prices):
    times = get_timestamps_us(make_prices(20_000))
    noise, other_noise = generate_noise(0, times), generate_noise(1, times)
    assert stats.kstest(noise, "uniform").pvalue > 0.001
    assert np.abs(np.corrcoef([noise[1:], noise[:-1], other_noise[1:]]) - np.eye(3)).max() < 0.03


def test_python_steps_do_not_grow_with_the_bars(make_prices):
    calls, market = [], Market(make_prices(50_000), horizon=32)
    strategy = create_trend_strategy(market)
    ledger = simulate_strategy(market, lambda *args: calls.append(1) or strategy(*args))
    assert (len(ledger), len(calls)) == (49_999, 32 + 49_999 % 32)


def test_costs_and_delay_reduce_the_return_of_a_one_bar_signal(planted):
    metrics = backtest(planted[0], planted[-1]).metrics
    log_returns = {name: row["log_return"] for name, row in metrics["variants"].items()}
    assert log_returns["no costs"] - metrics["fees"] == pytest.approx(
        metrics["log_return"], rel=0.1
    )
    assert log_returns["double costs"] + metrics["fees"] == pytest.approx(
        metrics["log_return"], rel=0.1
    )
    assert log_returns["one bar late"] < metrics["log_return"] / 2
    assert log_returns["argmax"] != metrics["log_return"]


@pytest.mark.parametrize(("drift", "best"), [(0.01, 1), (0, 0), (-0.01, -1)])
def test_the_best_constant_is_chosen_before_the_test(drift, best, trained, make_prices):
    drifts = np.where(np.arange(1000) < 800, drift, 0.1 - 20 * drift)
    agent, *_ = trained(make_prices(1000).mul(np.exp(drifts.cumsum()), axis=0), 100)
    assert Trader.of(agent).best_constant == best


@pytest.mark.parametrize(
    "other", [{"positions": (1, 0, -1)}, {"horizon": 8}, {"capital": 5}, {"reference": "holding"}]
)
def test_an_incompatible_market_is_rejected(other, planted):
    agent, *_, market = planted
    with pytest.raises(cptrl.InputError, match="must be the agent's"):
        backtest(agent, Market(market.prices, market.settings, **other))


@pytest.mark.parametrize(
    ("options", "columns"),
    [({"close_column": "Bid"}, ("bid", "close")), ({"adjusted": False}, ("close", "Adj Close"))],
)
def test_a_frame_is_read_as_the_runs_file_was(options, columns, planted, make_prices):
    trader, prices = replace(Trader.of(planted[0]), reading=ReadSettings(**options)), make_prices()
    frame = pd.DataFrame(dict(zip(columns, (prices["close"], 7.0), strict=True)))
    for source in (frame, prices):
        assert trader.read_prices(source).prices["close"].tolist() == prices["close"].tolist()


def test_a_report_never_replaces_that_of_a_run(planted, tmp_path):
    (tmp_path / "metrics.json").touch()
    with pytest.raises(cptrl.InputError, match="never overwritten"):
        write_report(backtest(planted[0], planted[-1]), tmp_path)


@pytest.mark.filterwarnings("error:.*layout")
@pytest.mark.parametrize("style", ["figure.constrained_layout.use", "figure.autolayout"])
def test_plots_keep_their_layout_in_the_users_style(style, planted, tmp_path):
    with rc_context({style: True}):
        write_report(backtest(planted[0], planted[-1]), tmp_path)
        curves = plot_preference(cptrl.Preference(), torch.arange(5.0, dtype=torch.float64))
    assert curves.get_layout_engine() is None


def test_bars_added_to_a_dated_test_leave_the_default_horizon(make_prices, tmp_path):
    for bars in (1300, 2000):
        make_prices(bars).to_csv(file := tmp_path / "prices.csv")
        (asset,) = read_assets([file], MarketSettings(), ReadSettings(), "2020-02-11T16:00")
        assert asset.market.horizon == 1000 // 50


@pytest.mark.parametrize("zone", ["Asia/Tokyo", "Australia/Sydney", "America/New_York", None])
def test_a_date_selects_the_daily_bar_of_that_local_date(zone, make_prices):
    times = pd.bdate_range("2020-01-01", periods=400, tz=zone)
    market = Market(make_prices(400).set_axis(times))
    (fold,) = plan_folds(market, StudySettings("2020-09-01", "2021-03-02"))
    training, validation = fold.split_market(market)
    local_dates = times.tz_localize(None)
    assert local_dates[len(training.prices)] == pd.Timestamp("2020-09-01")
    assert local_dates[len(training.prices) + len(validation.prices)] == pd.Timestamp("2021-03-02")


def test_a_time_with_an_offset_selects_the_intraday_bar_of_that_instant(make_prices):
    prices = Market(make_prices(100).tz_localize("Asia/Tokyo")).prices
    times = ["2020-01-02T00:00+09:00", "2020-01-01T15:00", "2020-01-01T10:00-05:00"]
    assert [find_bar_index(prices, time) for time in times] == [24] * 3
