"""Prices and features of one or more assets, and their layout as tensors."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from cptrl.errors import InputError


class AssetData(NamedTuple):
    """One asset's bars."""

    prices: pd.DataFrame
    features: pd.DataFrame
    price_returns: "pd.Series[float]"
    """The simple return from the previous close."""
    history: pd.DataFrame
    """All prices that were read, of which `prices` is a slice."""

    def select_bars(self, first: int, stop: int) -> "AssetData":
        """Return the bars `first` to `stop - 1`. Features keep their look-back before `first`."""
        return AssetData._make([*(series.iloc[first:stop] for series in self[:3]), self.history])


def stack_bar_data(assets: Sequence[AssetData]) -> torch.Tensor:
    """Return `[features + 1, bars]`: the features, then the price return, of each asset in turn."""
    blocks = [np.vstack([x.features.to_numpy().T, x.price_returns.to_numpy()]) for x in assets]
    return torch.from_numpy(np.hstack(blocks)).contiguous()


def find_valid_start_indices(assets: Sequence[AssetData], horizon: int) -> torch.Tensor:
    """Return the indices into `stack_bar_data` from which an episode stays within one asset."""
    remaining_bars = torch.cat([torch.arange(len(x.prices), device="cpu").flip(0) for x in assets])
    return (remaining_bars >= horizon).nonzero().flatten()


def validate_bar_count(bar_count: int, horizon: int, fraction: float = 1.0) -> None:
    """Raise `InputError` unless `fraction` of `bar_count` bars contain one episode."""
    if bar_count < (minimum := math.ceil((horizon + 1) / fraction - 1e-9)):
        raise InputError(
            f"There are {bar_count} bars, and a horizon of {horizon} needs at least {minimum}."
            " Use more prices or a shorter horizon."
        )
