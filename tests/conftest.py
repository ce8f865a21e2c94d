import signal

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import settings
from scipy.signal import lfilter

import cptrl

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore SIGINT


@pytest.fixture(params=["cpu", *(["cuda"] if torch.cuda.is_available() else [])])
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="session")
def make_prices():
    """Factory of hourly prices whose log returns have an autocorrelation of 0.3 at `lag`."""

    def generate(bars=2000, lag=None, noise=0.01, seed=0):
        returns = np.random.default_rng(seed).normal(0, noise, bars)
        if lag:
            returns = lfilter([1], [1, *[0] * (lag - 1), -0.3], returns)
        times = pd.date_range("2020-01-01", periods=bars, freq="h", unit="us", name="time")
        return pd.DataFrame({"close": 100 * np.exp(returns.cumsum())}, times)

    return generate


@pytest.fixture(scope="session")
def masked_mdp():
    """It has early ends, and a state with only two of the three actions."""
    bet, stop = [(0.5, 1, 2), (0.5, 0, -1)], [(1, 2, 0.2)]
    return cptrl.FiniteMDP.from_outcomes([[bet, stop, [(1, 1, 0)]], [bet, stop], []], horizon=4)
