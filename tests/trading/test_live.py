import math
from dataclasses import replace

import pandas as pd
import pytest

from cptrl import CPTPG, InputError, Preference
from cptrl.trading import LiveTrader, Market, Trader, backtest, live_bars, read_prices


@pytest.fixture(scope="module")
def prices(make_prices):
    prices, other = make_prices(500, seed=5), make_prices(500, seed=6)["close"]
    close, zoned = prices["close"], prices.index.tz_localize("UTC")
    columns = {
        "high": close * 1.01,
        "low": close - other / 100,
        "volume": other,
        "feature_x": other,
    }
    return prices.assign(**columns).set_axis(zoned)


@pytest.fixture(scope="module")
def trader(trained, prices):
    return Trader.of(trained(prices, 10_000, horizon=8)[0])


@pytest.mark.parametrize(
    ("settings", "history"),
    [({}, 1), ({"continuous": True, "delay": 1, "capital": 50, "reference": "holding"}, 1000)],
)
def test_live_decisions_reproduce_the_backtest(settings, history, trained, prices, tmp_path):
    trader = Trader.of(trained(prices, 10_000, horizon=8, **settings)[0], seed=3)
    ledger = backtest(trader, prices).ledger[:75]
    decisions = pd.DataFrame(
        LiveTrader(trader, tmp_path / "state").act(prices[max(stop - history, 0) : stop])
        for stop in range(1, 76)
    )
    assert list(decisions["target"]) == pytest.approx(list(ledger["target"]), abs=1e-5)
    assert decisions["target"].nunique() > 1
    is_expiring = [any("Do not place" in note for note in notes) for notes in decisions["notes"]]
    assert is_expiring == [bar % 8 == 7 and "delay" in settings for bar in range(75)]
    assert list(decisions["period_bar"]) == [bar % 8 for bar in range(75)]
    log_return = ledger["log_return"][72:74].sum()
    assert decisions["period_log_return"].iloc[-1] == pytest.approx(log_return, abs=1e-6)


def test_the_position_is_kept_through_missed_bars(trader, prices):
    live, first = next(
        (live, bar)
        for bar in range(100, 200)
        if (live := LiveTrader(trader)).act(prices[:bar]).target == 1
    )
    decision, closes = live.act(prices[: first + 4]), prices["close"].to_numpy()
    assert (decision.period_bar, decision.position) == pytest.approx((4, 1))
    growth = closes[first + 3] / closes[first - 1] * 0.9995
    assert math.exp(decision.period_log_return) == pytest.approx(growth)
    assert "Missed 3 bars" in decision.notes[0]
    assert live.act(prices[: first + 30]).period_bar == 0


def test_a_split_that_rescales_the_history_changes_nothing(trader, prices):
    plain, split = LiveTrader(trader), LiveTrader(trader)
    assert plain.act(prices[:100]) == split.act(prices[:100])
    halved = prices[95:101] * [0.5, 0.5, 0.5, 1, 1]
    expected = plain.act(prices[:101]).probabilities
    assert split.act(halved).probabilities == pytest.approx(expected, abs=1e-6)


def test_invalid_prices_are_rejected_without_changing_the_state(trader, prices, planted, tmp_path):
    live = LiveTrader(trader, state := tmp_path / "state")
    live.act(prices[:100])
    before = state.read_bytes()
    minute_later = prices[99:100].shift(freq="1min")
    for source, message in [
        (prices[::24], "1 day apart"),
        (prices[100:].set_axis(pd.date_range("2021", periods=400, freq="min")), "1 minute apart"),
        (minute_later, "1 minute apart"),
        (prices.drop(columns=["feature_x", "volume"]), '"volume", "feature_x"'),
        (prices[100:101] / 2, "as after a split"),
        (prices[:99], "already decided"),
        (prices.mul(prices["volume"] / 100, axis=0)[:101], "not the prices seen so far"),
    ]:
        with pytest.raises(InputError, match=message):
            live.act(source)
    with pytest.raises(InputError, match="another agent"):
        LiveTrader(planted[0], state).act(prices)
    assert state.read_bytes() == before


def test_backfilled_bars_are_used(trader, prices):
    for stop in range(100, 200):  # until the short history changes neither target
        complete, late = LiveTrader(trader), LiveTrader(trader)
        first, skipped = late.act(prices[stop - 1 : stop]), late.act(prices[stop + 2 : stop + 3])
        targets = [complete.act(prices[:x]).target for x in (stop, stop + 3)]
        if targets == [first.target, skipped.target]:
            break
    assert "3 hours" in skipped.notes[0]
    actual, expected = late.act(prices[: stop + 4]), complete.act(prices[: stop + 4])
    assert actual.period_bar == 4
    assert actual.probabilities == pytest.approx(expected.probabilities, abs=1e-6)


def test_notes_report_a_dropped_newest_row_and_a_possible_split(trader, prices):
    live = LiveTrader(trader)
    first, incomplete = live.act(prices[:100]), prices[:101].copy()
    incomplete.iloc[-1, -1] = math.nan
    stale = live.act(incomplete)
    assert (stale.time, stale.target) == (first.time, first.target)
    assert stale.notes[0].startswith("Left out 1 row")
    unadjusted = pd.concat([prices[:100], prices[100:101] / 3])
    assert "check for a split" in live.act(unadjusted).notes[0]


@pytest.mark.parametrize("history", [1, 2, 1000])
def test_a_finished_bar_replaces_the_decision_on_the_forming_bar(history, trader, prices, tmp_path):
    live, reference, change_count = LiveTrader(trader, tmp_path / "state"), LiveTrader(trader), 0
    assert live.act(prices[:100]) == reference.act(prices[:100])
    for stop in range(101, 119):
        finished = prices[max(stop - history, 0) : stop]
        forming = finished.copy()
        forming.iloc[-1, forming.columns.get_indexer(["close", "volume"])] *= [0.991, 0.3]
        provisional, actual = live.act(forming), live.act(finished)
        expected = reference.act(prices[:stop])
        assert replace(actual, notes=[]) == replace(expected, notes=[])
        assert f"close {provisional.close:.10g} is now {actual.close:.10g}" in actual.notes[0]
        assert ("target changed" in actual.notes[0]) == (provisional.target != actual.target)
        assert live.act(finished) == actual
        change_count += provisional.probabilities != actual.probabilities
    assert change_count == 18


@pytest.mark.parametrize("columns", [["close"], ["high", "low", "close", "volume", "feature_x"]])
@pytest.mark.parametrize(("first_count", "second_count"), [(100, 1), (1, 100), (100, 3), (99, 99)])
def test_another_asset_with_the_same_last_time_is_rejected(
    columns, first_count, second_count, trader, planted, prices, make_prices
):
    live = LiveTrader(trader if len(columns) > 1 else planted[0])
    live.act(prices[:100].tail(first_count)[columns])
    noise = make_prices(500, noise=0.002, seed=9)["close"].to_numpy() / 100
    for scale in (1.3 * noise, 10):  # the first has a return correlation of 0.98
        with pytest.raises(InputError, match="not the prices seen so far"):
            live.act(prices.mul(scale, axis=0)[:100].tail(second_count)[columns])


def test_a_bar_far_ahead_is_rejected(trader, prices):
    live, late = LiveTrader(trader), prices[100:101].shift(freq="400D")
    with_history = pd.concat([prices[:100], late])
    with pytest.raises(InputError, match="400 days after"):
        live.act(with_history)
    future = prices.shift(freq=pd.Timestamp.now("UTC") + pd.Timedelta(days=3) - prices.index[-1])
    with pytest.raises(InputError, match="in the future"):
        live.act(future)
    live.act(prices[:100])
    for source in (late, with_history):
        with pytest.raises(InputError, match="400 days after"):
            live.act(source)
    assert live.act(prices[:101]).period_bar == 1
    assert "Missed 398 bars" in live.act(prices).notes[0]


@pytest.mark.parametrize(
    ("frequency", "now", "age"),
    [
        ("B", "2020-01-13 21:30", None),  # Monday's bar has only just finished
        ("B", "2020-01-12 23:00", None),
        ("B", "2020-01-15 00:00", "5 days"),
        ("D", "2020-01-13 00:00", "3 days"),
        ("h", "2020-01-10 01:59", None),
        ("h", "2020-01-10 06:00", "6 hours"),
    ],
)
def test_a_stale_bar_is_reported_with_its_age(frequency, now, age, make_prices, monkeypatch):
    prices = make_prices(200).set_axis(pd.date_range(end="2020-01-10", periods=200, freq=frequency))
    live = LiveTrader(CPTPG(Market(prices), Preference(), hidden_size=4))
    live.act(prices)  # today's note must not be stored
    monkeypatch.setattr(live_bars, "get_current_time", lambda: pd.Timestamp(now))
    assert [f"is {age} old" in note for note in live.act(prices).notes] == [True] * bool(age)


@pytest.mark.parametrize("settings", [{}, {"delay": 2}, {"continuous": True}])
def test_an_account_that_executes_each_trade_has_the_reported_position(
    settings, trained, prices, tmp_path
):
    trader = Trader.of(trained(prices, 2000, horizon=8, fee=0, **settings)[0])
    ledger = backtest(trader, prices, start=prices.index[99].isoformat()).ledger
    live, cash, shares, opening_positions = LiveTrader(trader, tmp_path / "state"), 1.0, 0.0, []
    for index in range(42):
        decision = live.act(prices[: 100 + index])
        wealth = cash + shares * decision.close
        assert decision.position == pytest.approx(shares * decision.close / wealth, abs=1e-5)
        held = ledger["position"].iloc[index]
        assert decision.position + decision.trade == pytest.approx(held, abs=1e-5)
        cash, shares = (
            cash - decision.trade * wealth,
            shares + decision.trade * wealth / decision.close,
        )
        opening_positions += [decision.position] * (decision.period_bar == 0)
    assert any(opening_positions)


def test_the_position_is_kept_when_a_period_ends_during_missed_bars(prices):
    live = LiveTrader(CPTPG(Market(prices, positions=(0.5,), horizon=8), Preference()))
    first, decision = live.act(prices[:100]), live.act(prices[:130])
    growth = decision.close / first.close
    assert (decision.period_bar, decision.position) == pytest.approx((0, growth / (1 + growth)))
    assert decision.trade == pytest.approx(0.5 - decision.position)


@pytest.mark.parametrize("zone", ["Asia/Tokyo", "Europe/London", "America/New_York"])
@pytest.mark.parametrize("counts", [(100, 1, 1, 100), (1, 1, 100, 1)])
def test_lone_daily_bars_with_a_zone_match_those_of_the_history(zone, counts, make_prices):
    prices = make_prices(104).set_axis(pd.bdate_range("2020-01-01", periods=104, tz=zone))
    live = LiveTrader(CPTPG(Market(prices), Preference(), hidden_size=4))
    decisions = [live.act(prices[: 101 + x].tail(count)) for x, count in enumerate(counts)]
    assert [decision.period_bar for decision in decisions] == [0, 1, 2, 3]
    assert decisions[-1].time.startswith(str(prices.index[-1].date()))


@pytest.mark.parametrize("zone", ["Asia/Tokyo", "Europe/London"])
def test_a_state_with_utc_instants_continues_on_local_dates(zone, make_prices):
    prices = make_prices(101).set_axis(pd.bdate_range("2020-01-01", periods=101, tz=zone))
    agent = CPTPG(Market(prices), Preference(), hidden_size=4)
    for seed in range(8):
        live = LiveTrader(Trader.of(agent, seed=seed))
        # In UTC the reader cannot see local dates, so the state has the times of format 1.
        first, repeated = live.act(prices[:100].tz_convert("UTC")), live.act(prices[:100])
        assert (repeated.target, repeated.trade) == (first.target, first.trade)
        assert live.act(prices).period_bar == 1


def test_an_agent_trained_on_zero_volume_reads_it_without_options(trained, make_prices, tmp_path):
    prices, path = make_prices(300).assign(volume=0.0), tmp_path / "prices.csv"
    prices.to_csv(path)
    trader = Trader.of(trained(read_prices(path, volume_column="volume"), 500, horizon=8)[0])
    assert "volume" in trader.columns
    expected = backtest(trader, path).ledger["target"].iloc[0]
    for source in (prices, prices.assign(volume=math.nan)):
        live = LiveTrader(trader)
        assert live.act(source[:1]).target == expected
        assert live.act(source[1:2]).period_bar == 1


def test_zero_volume_is_accepted_in_one_bar_and_rejected_in_a_history(trader, prices):
    live = LiveTrader(trader)
    live.act(prices[:100])
    assert live.act(prices[100:101].assign(volume=0.0)).period_bar == 1
    with pytest.raises(InputError, match='needs "volume", which is 0 in every bar'):
        backtest(trader, prices.assign(volume=0.0))
