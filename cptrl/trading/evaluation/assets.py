"""Reads several price files into markets that one agent can train on."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from cptrl.errors import InputError
from cptrl.trading.features.indicators import list_feature_inputs
from cptrl.trading.prices import bars, inspect_prices
from cptrl.trading.prices.settings import ReadSettings
from cptrl.trading.settings import MarketSettings
from cptrl.trading.simulator.market import Market
from cptrl.utils.formatting import quote_value


class Asset(NamedTuple):
    """One price file, as a market."""

    name: str
    market: Market
    notes: tuple[str, ...]
    """The price reader's notes."""


def read_assets(
    files: Sequence[Path],
    settings: MarketSettings,
    reading: ReadSettings,
    test_start: str | None = None,
    keep_zero_volume: bool = False,
) -> list[Asset]:
    """Read each file into a market, using the columns common to all files.

    Args:
        files: Price files of one bar length. The first determines the default horizon.
        settings: Trading rules of every market.
        reading: Options of the price reader.
        test_start: ISO 8601 time. Later bars do not affect the default horizon, so appending
            bars changes no earlier decision.
        keep_zero_volume: Read a volume column of zeros as data, not as a placeholder.

    Returns:
        One asset for each file, in order.
    """
    inspections = [
        inspect_prices(file, reading, keep_zero_volume=keep_zero_volume) for file in files
    ]
    primary = inspections[0].prices
    common = [
        name for name in list_feature_inputs(primary) if all(name in x.prices for x in inspections)
    ]
    in_sample = primary[: bars.find_bar_index(primary, test_start)] if test_start else primary
    settings = replace(settings, horizon=settings.horizon or bars.get_default_horizon(in_sample))
    has_unique_names = len({file.name for file in files}) == len(files)
    assets = []
    for file, inspection in zip(files, inspections, strict=True):
        prices, notes = inspection.prices, list[str](inspection.notes)
        if len(primary) > 1:
            bars.validate_bar_length(prices, bars.estimate_bar_seconds(primary), str(file))
        for column in (name for name in list_feature_inputs(prices) if name not in common):
            if column.startswith("feature_"):
                raise InputError(f"{file} has {quote_value(column)}, so every file needs it.")
            notes.append(f"Ignored the column {column}, which another file lacks.")
        name = file.name if has_unique_names else str(file)
        assets.append(Asset(name, Market(prices[common], settings), tuple(notes)))
    return assets
