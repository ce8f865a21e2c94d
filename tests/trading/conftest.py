import pytest

import cptrl
from cptrl.trading import Market


@pytest.fixture(scope="session")
def trained():
    """Return a function that trains an agent, and returns it with its three splits."""

    def train(prices, steps, seed=0, **settings):
        splits = Market(prices, **{"horizon": 16, **settings}).split()
        preference = cptrl.Preference.tversky_kahneman()
        options = {"seed": seed, "device": "cpu", "validation_env": splits[1], "hidden_size": 16}
        return cptrl.CPTPG(splits[0], preference, **options).learn(steps), *splits

    return train


@pytest.fixture(scope="session")
def planted(trained, make_prices):
    """An agent trained on autocorrelated returns, with its three splits."""
    return trained(make_prices(6000, lag=1), 300_000)
