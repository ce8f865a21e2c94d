"""Synthetic prices and subjects for the benchmarks."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor

from cptrl import FiniteMDP, Preference

_MAX_STEPS = 200


def generate_prices(bar_count: int) -> pd.DataFrame:
    """Return `bar_count` OHLCV minute bars of a driftless random walk in log price."""
    rng = np.random.default_rng(0)
    walk = 30_000 * np.exp(rng.normal(0, 5e-4, bar_count + 1).cumsum())
    opens, closes = walk[:-1], walk[1:]
    high, low = np.maximum(opens, closes) + 1, np.minimum(opens, closes) - 1
    times = pd.date_range("2020-01-01", periods=bar_count, freq="min", name="time")
    table = pd.DataFrame({"open": opens, "high": high, "low": low, "close": closes}, times)
    return table.round(2).assign(volume=rng.lognormal(size=bar_count).round(5))


def generate_decisions(
    mdp: FiniteMDP, policy: Tensor, subject_count: int, episode_count: int, rng: Generator
) -> dict[str, Any]:
    """Simulate episodes until absorption or 200 steps, and return keywords for `inverse.fit`.

    Only counts are needed, so all the episodes in a state advance by one multinomial draw.
    `policy` is `[states, actions]` or `[subjects, states, actions]`.
    Each subject runs `episode_count` episodes.
    """
    probabilities, next_states = mdp.probabilities.numpy(), mdp.next_states.numpy()
    policies = np.broadcast_to(policy.numpy(), (subject_count, mdp.states, mdp.actions))
    occupancy = rng.multinomial(episode_count, mdp.start.numpy(), subject_count)
    counts, is_transient = np.zeros(policies.shape, np.int64), ~mdp.absorbing().numpy()
    for _ in range(_MAX_STEPS):
        action_counts: Any = rng.multinomial(occupancy * is_transient, policies)
        counts += action_counts
        subject, state, action = index = action_counts.nonzero()
        arrivals = rng.multinomial(action_counts[index], probabilities[state, action])
        occupancy = np.zeros_like(occupancy)
        np.add.at(occupancy, (subject[:, None], next_states[state, action]), arrivals)
    visited: Any = counts.nonzero()
    subject, state, action = visited
    return {"subjects": subject, "states": state, "actions": action, "counts": counts[visited]}


def generate_choices(
    preference: Preference, beta: Any, subject_count: int, trial_count: int, rng: Generator
) -> pd.DataFrame:
    """Simulate subjects who accept or reject the same gambles, as a table for `fit_choices`.

    `beta` and the preference's parameters are scalars or `[subjects, 1]`.
    """
    gain, loss = rng.integers(2, 100, trial_count), rng.integers(1, 50, trial_count)
    probability = rng.choice([0.05, 0.25, 0.5, 0.75, 0.95], trial_count)
    sure = (probability * gain - (1 - probability) * loss + rng.normal(-8, 10, trial_count)).round()
    table = pd.DataFrame({"gain": gain, "loss": loss, "probability": probability, "sure": sure})
    lotteries = np.c_[gain, -loss][:, None], np.c_[probability, 1 - probability][:, None]
    logits = (preference.value(*lotteries) - preference.value(sure[:, None, None])).T * beta
    choices = rng.random((subject_count, trial_count)) < logits.sigmoid().numpy()
    return _repeat_per_subject(table, "choice", choices)


def generate_equivalents(
    preference: Preference, noise: float, subject_count: int, trial_count: int, rng: Generator
) -> pd.DataFrame:
    """Simulate certainty equivalents of the same lotteries, with Gaussian noise of std `noise`."""
    outcomes = rng.integers(-100, 100, (trial_count, 2)).astype(float)
    probability = rng.uniform(0.02, 0.98, trial_count)
    table = pd.DataFrame({"x1": outcomes[:, 0], "p1": probability, "x2": outcomes[:, 1]})
    expected = preference.certainty_equivalent(outcomes, np.c_[probability, 1 - probability])
    responses = rng.normal(expected.numpy(), noise, (subject_count, trial_count))
    return _repeat_per_subject(table, "ce", responses)


def _repeat_per_subject(table: pd.DataFrame, name: str, responses: NDArray[Any]) -> pd.DataFrame:
    subject_count, trial_count = responses.shape
    columns = {"subject": np.arange(subject_count).repeat(trial_count), name: responses.ravel()}
    return pd.concat([table] * subject_count, ignore_index=True).assign(**columns)
