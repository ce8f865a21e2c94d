import numpy as np
import pandas as pd
import pytest

import cptrl
from cptrl.trading import Market, backtest, embedded_file, read_prices
from cptrl.trading.evaluation.annualization import estimate_bars_per_year

WEEKS_PER_YEAR = 365.25 / 7


def create_calendar(name):
    """Return UTC bar times over two years, and the exact number of bars per year."""
    if name in ("W-FRI", "MS", "B", "D", "h", "4h"):
        per_week = {"W-FRI": 1, "MS": 12 / WEEKS_PER_YEAR, "B": 5, "D": 7, "h": 168, "4h": 42}
        return pd.date_range("2021-01-04", "2023", freq=name), per_week[name] * WEEKS_PER_YEAR
    zone = "Australia/Sydney" if name == "sydney" else "America/New_York"
    times = pd.date_range("2021-01-04", "2023", freq="h" if name == "fx" else "5min", tz=zone)
    if name == "fx":  # Sunday 17:00 to Friday 17:00
        times, per_day = times[(times + pd.Timedelta(hours=7)).day_of_week < 5], 24
    else:
        times, per_day = times[times.indexer_between_time("09:30", "15:55")], 78
        times = times[times.day_of_week < 5]
    return times.tz_convert("UTC"), per_day * 5 * WEEKS_PER_YEAR


@pytest.mark.parametrize("name", ["stocks", "sydney", "fx", "h", "4h", "D", "B", "W-FRI", "MS"])
def test_the_estimate_depends_on_neither_the_endpoints_nor_missing_data(name):
    times, expected = create_calendar(name)
    week = max(round(expected / WEEKS_PER_YEAR), 5)
    for start in (0, week // 5 * 2, week // 2 + 9 * week // 4):
        for count in (week, 2 * week, 3 * week + 2, 5 * week, len(times)):
            if len(sample := times[start : start + count]) > 3:
                actual = estimate_bars_per_year(pd.DataFrame(index=sample))
                assert actual == pytest.approx(expected, rel=0.02), (start, count)
    for sample in (times, times[: 12 * week]):
        with_hole = sample.delete(slice(len(sample) // 5, len(sample) * 3 // 4))
        actual = estimate_bars_per_year(pd.DataFrame(index=with_hole))
        assert actual == pytest.approx(expected, rel=0.02)


def test_exchange_holidays_are_counted():
    prices = read_prices(embedded_file("sp500"))
    for sample in (prices, pd.concat([prices[:"2003"], prices["2014":]])):
        assert estimate_bars_per_year(sample) == pytest.approx(252, abs=1)


def test_a_backtest_of_one_session_uses_the_calendar_of_the_history():
    times, bars_per_year = create_calendar("stocks")
    closes = np.exp(np.random.default_rng(0).normal(0, 0.001, 3000).cumsum())
    market = Market(pd.DataFrame({"close": closes}, times[:3000]), horizon=8, fee=0)
    test = backtest(cptrl.CPTPG(market, cptrl.Preference()), market.between(780, 858))
    expected = test.market.prices["close"].pct_change().std() * np.sqrt(bars_per_year)
    actual = test.compute_metrics(test.baselines["holding"])["volatility"]
    assert actual == pytest.approx(expected, rel=0.01)
