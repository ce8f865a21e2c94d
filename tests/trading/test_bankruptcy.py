"""Losses beyond the liquidation threshold, in backtests and live decisions."""

import json
import math

import numpy as np
import pandas as pd
import pytest

import cptrl
from cptrl.cli import main
from cptrl.trading import LiveTrader, Market, Trader, backtest
from cptrl.trading.evaluation.backtests import Backtest, BacktestSegment


def create_prices(jump, start="2021"):
    """Return constant prices that are multiplied by `jump` at bar 10."""
    closes = np.where(np.arange(100) < 10, 100.0, 100.0 * jump)
    return pd.DataFrame({"close": closes}, pd.date_range(start, periods=100, name="time"))


def create_trader(position, **settings):
    market = Market(create_prices(1, "2020"), positions=(position,), horizon=8, **settings)
    return Trader.of(cptrl.CPTPG(market, cptrl.Preference(), hidden_size=4))


@pytest.mark.parametrize(("position", "jump"), [(-1, 4), (-1, 2), (3, 0.5), (-0.5, 10)])
def test_the_whole_loss_is_reported_and_the_account_stops(position, jump):
    trader, expected = create_trader(position, fee=0), position * (jump - 1)
    market = Market(create_prices(jump), trader.settings)
    test = Backtest(market, [BacktestSegment(trader), BacktestSegment(trader, 48)])
    assert not test.ledger.drop(columns="close")[10:].any(axis=None)
    for metrics in (test.metrics, test.metrics["baselines"]["best constant"]):
        assert [metrics["return"], metrics["max_drawdown"]] == pytest.approx([expected] * 2)
        assert metrics["log_return"] is metrics["cpt_value"] is None
    assert f"return of {expected:.1%}" in test.verdict.reason
    assert not test.verdict.edge


def test_a_liquidated_account_pays_to_close_and_resumes_with_what_is_left():
    ledger = backtest(create_trader(-1, fee=0.001), create_prices(1.996)).ledger
    assert ledger["return"].iloc[9] == pytest.approx(-0.996 - 1.996 * 0.001 / 0.999, rel=1e-6)
    assert ledger["position"][8:18].tolist() == pytest.approx([-1, -1, *[0] * 6, -1, -1])


def test_an_outcome_in_money_includes_the_debt():
    test = backtest(create_trader(-1, fee=0, capital=1000), create_prices(4))
    assert test.metrics["cpt_value"] == pytest.approx(-3000 / 12)


def test_a_bankrupt_baseline_does_not_affect_the_agent():
    test = backtest(create_trader(-1, fee=0, delay=3), create_prices(4))  # flat at the jump
    assert test.metrics["return"] == 0
    assert test.metrics["baselines"]["best constant"]["return"] == pytest.approx(-3)
    json.dumps(test.metrics, allow_nan=False)


def test_the_commands_report_a_bankruptcy(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    create_trader(-1, fee=0).save("run")
    create_prices(4).to_csv("prices.csv")
    assert main(["backtest", "run", "--data", "prices.csv", "--out", "report"]) == 0
    assert "-300.0%" in capsys.readouterr().out
    assert "−300.0%" in (tmp_path / "report/report.html").read_text(encoding="utf-8")
    json.loads((tmp_path / "report/metrics.json").read_text(), parse_constant=pytest.fail)
    assert pd.read_csv("report/ledger.csv")["equity"].iloc[-1] == pytest.approx(-2)
    for stop in (10, 11):
        create_prices(4)[:stop].to_csv("prices.csv")
        assert main(["act", "run", "--data", "prices.csv"]) == 0
    assert "no wealth left" in capsys.readouterr().out


@pytest.mark.parametrize("first_stop", [3, 10])  # the jump ends a period, or lies within one
def test_a_live_account_stops_for_good(first_stop):
    live, prices = LiveTrader(create_trader(-1, fee=0)), create_prices(4)
    live.act(prices[:first_stop])
    decision = live.act(prices[:11])
    assert (decision.target, decision.period_log_return) == (0, None)
    assert decision.trade == -decision.position > 0
    for stop in (12, 12, 30, 31):
        decision = live.act(prices[:stop])
        assert (decision.target, decision.position, decision.trade) == (0, 0, 0)


def test_correcting_a_bad_close_undoes_a_live_bankruptcy():
    live = LiveTrader(create_trader(-1, fee=0))
    live.act(create_prices(4)[:10])
    live.act(create_prices(4)[:11])
    decision = live.act(create_prices(1.04)[:11])
    assert (decision.target, decision.period_log_return) == pytest.approx((-1, math.log(0.96)))
