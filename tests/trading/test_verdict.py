import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats
from scipy.signal import lfilter

import cptrl
from cptrl.trading import Market, Trader, backtest
from cptrl.trading.evaluation.ledger import simulate_constant_position, simulate_strategy
from cptrl.trading.evaluation.significance import (
    assess_significance,
    estimate_excess_return,
    estimate_paired_difference,
    estimate_value_difference,
)
from cptrl.trading.evaluation.strategies import create_scheduled_strategy, create_trend_strategy

TK = cptrl.Preference.tversky_kahneman()


def make_fair_market(seed, bars=641):
    """Normal, heavy-tailed, clustered or crash-prone returns of mean zero, with no fee."""
    rng = np.random.default_rng(seed)
    normal, volatility = (
        rng.normal(size=bars),
        lfilter([0.15], [1, -0.97], rng.normal(size=bars)),
    )
    crashes = 0.3 * normal + 8 * (0.01 - (rng.random(bars) < 0.01))
    shocks = [normal, rng.standard_t(2.5, bars), normal * np.exp(volatility), crashes][seed % 4]
    closes = np.cumprod(1 + (0.005 * shocks).clip(-0.5, 0.5))
    prices = pd.DataFrame({"close": closes}, pd.date_range("2020-01-01", periods=bars, freq="h"))
    return Market(prices, horizon=8, fee=0)


def test_false_edge_rate_of_a_fixed_strategy_in_fair_markets():
    markets = map(make_fair_market, range(200))
    assert (
        sum(
            assess_significance(
                market, simulate_strategy(market, create_trend_strategy(market))
            ).edge
            for market in markets
        )
        <= 10
    )


def test_excess_return_interval_coverage_with_autocorrelated_bars():
    noise = lfilter([1], [1, -0.5], np.random.default_rng(0).standard_t(4, (300, 2500)))
    leads = [estimate_excess_return(pd.Series(row + 0.1)) for row in noise]
    assert 0.92 <= np.mean([lead.low < 250 < lead.high for lead in leads]) <= 0.99


@pytest.mark.parametrize("distribution", [stats.norm(), stats.t(4)], ids=["normal", "t4"])
def test_false_lead_rate_of_the_cpt_value_with_few_episodes(distribution):
    quantiles = distribution.ppf((np.arange(100_000) + 0.5) / 100_000)
    shift = optimize.brentq(lambda x: TK.value(quantiles + x).item(), 0, 3, xtol=1e-3)
    samples = shift + distribution.rvs((75, 16), random_state=np.random.default_rng(0))
    assert sum(estimate_paired_difference(TK, x, np.zeros(16)).is_significant for x in samples) <= 3


def test_a_few_winning_trades_are_no_lead():
    outcomes = np.zeros(60)
    outcomes[:3] = 0.02, 0.03, 0.025
    assert not estimate_paired_difference(TK, outcomes, np.zeros(60)).is_significant


def test_cpt_lead_has_power_and_uses_the_pairing():
    rng = np.random.default_rng(0)
    for baseline in rng.normal(size=(5, 100)):
        assert estimate_paired_difference(TK, baseline + 1.3, np.zeros(100)).is_significant
        assert estimate_paired_difference(TK, baseline + 0.25, baseline).is_significant
        assert not estimate_paired_difference(
            TK, rng.permutation(baseline) + 0.25, baseline
        ).is_significant
        assert estimate_paired_difference(TK, baseline, baseline) == (0, 0, 0)


def test_an_open_bound_of_a_lead_is_none():
    outcomes = np.append(np.full(30, 0.01), -0.9)
    difference = estimate_paired_difference(TK, outcomes, np.zeros(31))
    assert difference.low is None
    assert difference.high > difference.estimate


@pytest.mark.parametrize("episode_count", [1000, 10_000])
def test_evaluate_on_a_market_agrees_with_the_backtest_interval(episode_count, make_prices):
    market = Market(make_prices(801), horizon=16)
    agent = cptrl.CPTPG(market, TK, "mlp", device="cpu")
    low, high = cptrl.evaluate(agent, market, episode_count).interval
    expected = estimate_value_difference(
        market, backtest(agent, market).ledger, simulate_constant_position(market, 0), TK
    )
    assert 0.6 < (high - low) / (expected.high - expected.low) < 1.7
    assert low < expected.estimate < high


def test_simultaneous_assets_are_not_independent_data(make_prices):
    market = Market(make_prices(401), horizon=8)
    assert (
        market.concatenate_assets([Market(make_prices(501, seed=1), horizon=8)]).count_data_steps()
        == 500
    )


@pytest.mark.parametrize("fee", [0, 0.0005])
def test_market_drift_is_not_an_edge(fee, make_prices):
    market = Market(make_prices().mul(np.exp(0.003 * np.arange(2000)), axis=0), fee=fee)
    verdict = assess_significance(
        market, simulate_strategy(market, create_scheduled_strategy(np.ones(2000)))
    )
    assert verdict.leads["cash"].is_significant
    assert not verdict.edge
    assert "did not beat a constant position" in verdict.reason


def test_verdict_reports_zero_exposure_and_insufficient_bars(make_prices):
    market = Market(make_prices(30), horizon=5)
    assert (
        "stays in cash"
        in assess_significance(
            market, simulate_strategy(market, create_scheduled_strategy(np.zeros(30)))
        ).headline
    )
    foresight = create_scheduled_strategy(np.sign(market.prices["close"].diff().shift(-1)))
    assert (
        "too few bars" in assess_significance(market, simulate_strategy(market, foresight)).reason
    )


def test_planted_signal_is_an_edge_only_out_of_sample(planted):
    agent, training, validation, test = planted
    assert [backtest(agent, x).verdict.edge for x in (training, validation, test)] == [0, 0, 1]


@pytest.mark.parametrize("seed", [0, 1])
def test_trained_agent_has_no_edge_on_a_fair_market(seed, trained, make_prices):
    agent, *_, test = trained(make_prices(3000, seed=seed), 150_000, seed)
    assert not backtest(agent, test).verdict.edge


def test_liquidated_account_has_no_edge(make_prices):
    prices = make_prices(3000, noise=0.02)
    market = Market(prices, horizon=4, fee=0, ruin_floor=0.999)
    ledger = simulate_strategy(
        market, create_scheduled_strategy(np.where(np.arange(3000) % 8 < 4, 1, -1))
    )
    verdict = assess_significance(market, ledger)
    assert not any(
        lead.is_significant for lead in verdict.leads.values()
    )  # losses are not truncated
    assert not verdict.edge
    liquidation_count = (ledger["log_return"].groupby(np.arange(2999) // 4).sum() < -0.001).sum()
    assert f"liquidated in {liquidation_count} periods" in verdict.reason
    expected = np.log(prices["close"].iloc[-1] / prices["close"].iloc[0])
    assert simulate_constant_position(market, 1)["log_return"].sum() == pytest.approx(
        expected, abs=1e-5
    )


def test_in_sample_range_includes_training_and_validation_bars(make_prices):
    market = Market(make_prices(400), horizon=8)
    first, second, third = (market.between(bar, bar + 100) for bar in (0, 100, 200))
    agent = cptrl.CPTPG(
        second.concatenate_assets([third]), cptrl.Preference(), validation_env=first
    )
    assert Trader.of(agent).seen == tuple(x.isoformat() for x in market.prices.index[[0, 299]])
    with pytest.raises(cptrl.InputError, match="one call"):
        agent.env.concatenate_assets([first])
