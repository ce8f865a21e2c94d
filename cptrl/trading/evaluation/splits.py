"""Chronological training, validation and test splits."""

import math
from typing import NamedTuple

import pandas as pd

from cptrl.errors import InputError
from cptrl.trading.prices.bars import find_bar_index
from cptrl.trading.settings import StudySettings
from cptrl.trading.simulator.market import Market

_MIN_EPISODE_COUNT = 4


class Fold(NamedTuple):
    """Training uses the bars before `train_end`; validation, the rest before `test_start`."""

    train_end: pd.Timestamp
    test_start: pd.Timestamp

    def split_market(self, market: Market) -> tuple[Market, Market]:
        """Return the training and validation markets. Shared dates prevent cross-asset leakage."""
        train_end, test_start = (find_bar_index(market.prices, time) for time in self)
        return market.between(0, train_end), market.between(train_end, test_start)


def plan_folds(market: Market, settings: StudySettings) -> list[Fold]:
    """Return walk-forward folds. Each tests on whole episodes that follow its validation bars."""
    prices, horizon, bar_count = market.prices, market.horizon, len(market.prices)
    train_end = find_bar_index(prices, settings.train_end) if settings.train_end else None
    if settings.test_start:
        test_start = find_bar_index(prices, settings.test_start)
    else:
        test_start = round(0.8 * bar_count) if train_end is None else (train_end + bar_count) // 2
    train_end = round(0.75 * test_start) if train_end is None else train_end
    for name, size, episode_count in [
        ("training", train_end, _MIN_EPISODE_COUNT),
        ("validation", test_start - train_end, _MIN_EPISODE_COUNT),
        ("the test", bar_count - test_start, max(_MIN_EPISODE_COUNT, settings.folds)),
    ]:
        if size <= episode_count * horizon:
            raise InputError(
                f"Of {bar_count:,} bars from {prices.index[0]} to {prices.index[-1]}, {name} gets"
                f" {max(size, 0):,} and needs at least {episode_count * horizon + 1:,}, which is"
                f" {episode_count} periods. Use more prices, or change --horizon, --train-end,"
                " --test-start or --folds."
            )
    episode_count = (bar_count - test_start - 1) // horizon
    offsets = [fold * episode_count // settings.folds * horizon for fold in range(settings.folds)]
    return [Fold(prices.index[train_end + x], prices.index[test_start + x]) for x in offsets]


def compute_segment_starts(test: Market, folds: list[Fold]) -> list[int]:
    """Return, for each fold, the first episode boundary in `test` at or after its `test_start`."""
    indices = (find_bar_index(test.prices, fold.test_start) for fold in folds)
    return [min(math.ceil(x / test.horizon) * test.horizon, len(test.prices) - 1) for x in indices]
