"""A catalogue of leaky and honest columns. Each is a function of the closes and the table."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter, savgol_filter

from cptrl import InputError
from cptrl.trading import Market, embedded_file, read_prices
from cptrl.utils.lookahead import MAX_BARS, find_lookahead


def group_by_period(series, unit):
    return series.groupby(series.index.tz_localize(None).to_period(unit))


def group_by_count(series, count):
    return series.groupby(np.arange(len(series)) // count)


def subsample(series, stride):
    return series.where(np.arange(len(series)) % stride == 0)


def apply_reversed(function, series):
    return function(series[::-1])[::-1]


def compute_rsi(close):
    change = close.diff()
    return change.clip(lower=0).ewm(alpha=1 / 14).mean() / change.abs().ewm(alpha=1 / 14).mean()


def compute_macd(close):
    return close.ewm(span=12).mean() - close.ewm(span=26).mean()


def scale_min_max(series, window):
    return (series - window.min()) / (window.max() - window.min())


def standardize(series, window):
    return (series - window.mean()) / window.std()


def add_noise(series, correlation):
    noise = np.random.default_rng(0).normal(size=len(series))
    return correlation * standardize(series, series) + np.sqrt(1 - correlation**2) * noise


LEAKY = {
    "next direction": lambda c, _: c.shift(-1) > c,
    "close 30 bars later": lambda c, _: c.shift(-30),
    **{f"forward return {n}": lambda c, _, n=n: c.shift(-n) / c for n in (1, 5, 24, 100)},
    "forward direction": lambda c, _: c.shift(-10) > c,
    "centered mean": lambda c, _: c.rolling(51, center=True).mean(),
    "centered mean ratio": lambda c, _: c / c.rolling(21, center=True).mean(),
    "centered median": lambda c, _: c.rolling(21, center=True).median(),
    "centered z-score": lambda c, _: standardize(c, c.rolling(31, center=True)),
    "Savitzky-Golay": lambda c, _: savgol_filter(c, 21, 2),
    "week's last close": lambda c, _: group_by_period(c, "W").transform("last"),
    "week's high": lambda _, table: group_by_period(table["high"], "W").transform("max"),
    "month's mean": lambda c, _: group_by_period(c, "M").transform("mean"),
    "month's mean ratio": lambda c, _: c / group_by_period(c, "M").transform("mean"),
    "period's return": lambda c, _: group_by_count(np.log(c).diff(), 12).transform("sum"),
    "period's volatility": lambda c, _: group_by_count(c.pct_change(), 20).transform("std"),
    "reversed mean": lambda c, _: apply_reversed(lambda x: x.rolling(20).mean(), c),
    "reversed EWM ratio": lambda c, _: c / apply_reversed(lambda x: x.ewm(span=20).mean(), c),
    "reversed expanding mean": lambda c, _: apply_reversed(lambda x: x.expanding().mean(), c),
    "whole-sample min-max": lambda c, _: scale_min_max(c, c),
    "whole-sample min-max of returns": lambda c, _: scale_min_max(c.diff(), c.diff()),
    "whole-sample z-score": lambda c, _: standardize(c, c),
    "period's min-max": lambda c, _: group_by_count(c, 24).transform(lambda x: scale_min_max(x, x)),
    "future min-max": lambda c, _: apply_reversed(lambda x: scale_min_max(x, x.rolling(20)), c),
    "future volatility": lambda c, _: c.pct_change().rolling(20).std().shift(-20),
    "backfilled": lambda c, _: subsample(c, 24).bfill(),
    "backfilled week": lambda c, _: c.resample("W").last().reindex(c.index, method="bfill"),
    "interpolated": lambda c, _: subsample(c, 24).interpolate(),
    "shifted RSI": lambda c, _: compute_rsi(c).shift(-1),
    "shifted MACD": lambda c, _: compute_macd(c).shift(-5),
    "next high": lambda c, table: table["high"].shift(-1) / c,
    "next volume": lambda _, table: table["volume"].shift(-1),
}
HONEST = {
    "close": lambda c, _: c,
    "rebased close": lambda c, _: c / c.iloc[0],
    "return": lambda c, _: c.pct_change(),
    "momentum": lambda c, _: c.pct_change(100),
    "mean": lambda c, _: c.rolling(20).mean(),
    "long mean ratio": lambda c, _: c / c.rolling(100).mean(),
    "long EWM": lambda c, _: c.ewm(span=200).mean(),
    "median": lambda c, _: c.rolling(21).median(),
    "RSI": lambda c, _: compute_rsi(c),
    "MACD": lambda c, _: compute_macd(c),
    "volatility": lambda c, _: c.pct_change().rolling(20).std(),
    "range": lambda _, table: table["high"] / table["low"],
    "expanding mean": lambda c, _: c.expanding().mean(),
    "expanding z-score": lambda c, _: standardize(c, c.expanding()),
    "expanding min-max": lambda c, _: scale_min_max(c, c.expanding()),
    "trailing min-max": lambda c, _: scale_min_max(c, c.rolling(100)),
    "running maximum": lambda c, _: c.cummax(),
    "drawdown": lambda c, _: c / c.cummax(),
    "breakout": lambda c, _: c == c.rolling(20).max(),
    "week's first close": lambda c, _: group_by_period(c, "W").transform("first"),
    "last period's mean": lambda c, _: group_by_count(c, 30).transform("mean").shift(30),
    "forward-filled ratio": lambda c, _: c / subsample(c, 24).ffill(),
    "weekday": lambda c, _: c.index.day_of_week,
    "hour": lambda c, _: np.cos(2 * np.pi * c.index.hour / 24),
    "time": lambda c, _: np.linspace(0, 1, len(c)),
    "constant": lambda *_: 1,
    "volume z-score": lambda _, table: standardize(table["volume"], table["volume"].rolling(50)),
    "unrelated random walk": lambda c, _: np.random.default_rng(0).normal(size=len(c)).cumsum(),
    "noisy next return": lambda c, _: add_noise(c.pct_change().shift(-1), 0.3),
    "noisy forward return": lambda c, _: add_noise(c.shift(-20) / c, 0.3),
}


@pytest.fixture(scope="module", params=["btc", "sp500"])
def prices(request):
    return read_prices(embedded_file(request.param))


def add_column(function, prices):
    return prices.assign(feature_x=function(prices["close"], prices)).astype(float).dropna()


def is_rejected(function, prices):
    table = add_column(function, prices)
    return find_lookahead({"x": table["feature_x"]}, dict(table)) is not None


def test_short_table_separates_the_catalogue(prices):
    short = prices[2000:2400]
    assert [name for name, x in LEAKY.items() if not is_rejected(x, short)] == []
    assert [name for name, x in HONEST.items() if is_rejected(x, short)] == []


@pytest.mark.parametrize("name", ["centered mean ratio", "forward return 100", "month's mean"])
def test_market_rejects_a_leak_in_a_long_table(name, prices):
    with pytest.raises(InputError, match=r'"feature_x" gives away.*--no-check-leaks'):
        Market(add_column(LEAKY[name], prices))


def test_market_rejects_swing_highs(prices):
    table = add_column(lambda c, _: c == c.rolling(11, center=True).max(), prices[:3000])
    with pytest.raises(InputError, match="gives away the return"):
        Market(table)


def test_market_accepts_honest_columns_in_a_long_table(prices):
    names = ["close", "running maximum", "volatility", "weekday", "noisy next return"]
    columns = {f"feature_{name}": HONEST[name](prices["close"], prices) for name in names}
    assert set(columns) <= set(Market(prices.assign(**columns).dropna()).features)


@pytest.mark.parametrize("bar_count", [300, 3000])
def test_persistent_signals_pass(bar_count):
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(2, bar_count))
    signals = [lfilter([np.sqrt(1 - x**2)], [1, -x], noise[0]) for x in (0.9, 0.99)]
    signals.append(np.where(rng.random(bar_count) < 1 / 50, -1, 1).cumprod())
    for signal in signals:
        returns = 0.01 * np.r_[0, 0.3 * signal + 0.95 * noise[1]][:-1]
        assert find_lookahead({"x": signal}, {"close": np.exp(returns.cumsum())}) is None


@pytest.mark.parametrize(
    "function", [np.ones_like, lambda t: 1 + t, lambda t: 9 + t % 2, lambda t: 9 + np.sin(t / 20)]
)
def test_causal_features_pass_in_a_market_without_noise(function):
    close = function(np.arange(1000.0))
    features = {"close": close, "change": np.diff(close, prepend=close[0])}
    assert find_lookahead(features, {"close": close}) is None


def test_leak_longer_than_the_recent_bars_is_found():
    returns = np.random.default_rng(0).normal(0, 1e-3, 5 * MAX_BARS)
    close = pd.Series(np.exp(returns.cumsum()))
    table = pd.DataFrame({"close": close, "x": close.shift(-MAX_BARS) / close}).dropna()
    name, finding = find_lookahead({"x": table["x"]}, dict(table))
    assert name == "x"
    assert f"the return {MAX_BARS:,} bars later" in finding


def test_check_does_not_import_torch():
    code = "import sys, cptrl.utils.lookahead; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
