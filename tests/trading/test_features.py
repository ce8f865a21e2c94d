import numpy as np
import pytest

from cptrl import InputError
from cptrl.trading import Market, add_features, embedded_file, read_prices

LEAKS = {
    "return": lambda close: close.pct_change().shift(-1),
    "direction": lambda close: (close.shift(-1) > close) * 1.0,
    "price": lambda close: close.shift(-1),
    "later return": lambda close: -close.pct_change().shift(-3),
    "next ten returns": lambda close: close.shift(-10) / close,
}


@pytest.mark.parametrize("leak", LEAKS)
def test_leaky_column_is_rejected(leak, make_prices):
    prices = make_prices(400).assign(feature_x=lambda x: LEAKS[leak](x["close"]))
    with pytest.raises(InputError, match=r'"feature_x" gives away.*--no-check-leaks'):
        Market(prices)
    assert "feature_x" in Market(prices, check_leaks=False).features


@pytest.mark.parametrize("window", [7, 21, 51])
def test_centered_average_is_rejected(window):
    prices = read_prices(embedded_file("sp500"))
    with pytest.raises(InputError, match=r"gives away the return .*\d+ bars"):
        Market(prices.assign(feature_x=prices["close"].rolling(window, center=True).mean()))


def compute_causal_features(prices):
    close = prices["close"]
    returns = close.pct_change()
    columns = {"last": returns, "level": close, "risk": returns.rolling(20).std(), "one": 1.0}
    return prices[[]].assign(mean=close.rolling(20).mean(), **columns)


def test_causal_features_are_observed(make_prices):
    wave = 100 + 10 * np.sin(np.arange(2000) / 20) + np.random.default_rng(0).normal(0, 0.5, 2000)
    wave = make_prices().assign(close=wave)
    for prices in (make_prices(lag=1), make_prices(60), wave, read_prices(embedded_file("sp500"))):
        market = Market(add_features(prices, compute_causal_features))
        assert market.prices.index[0] == prices.index[20]
        assert market.bar_data[-2].eq(1).all()
        assert np.allclose(
            market.features["feature_risk"], compute_causal_features(prices)["risk"][20:]
        )


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x.mean(),
        lambda x: (x - x.mean()) * 1e-12,
        lambda x: x.rolling(5, center=True).mean(),
        lambda x: x.shift(-1),
    ],
)
def test_noncausal_feature_function_is_rejected(function, make_prices):
    with pytest.raises(InputError, match="looks ahead"):
        add_features(make_prices(), function)
