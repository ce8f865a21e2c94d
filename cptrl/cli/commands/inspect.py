"""`cptrl inspect`: report how a price file is read."""

from dataclasses import dataclass, field

from tyro.conf import Positional

from cptrl.cli.config import parse_options
from cptrl.storage.files import format_json
from cptrl.trading import prices as reader
from cptrl.trading.prices.datasets import resolve_price_file
from cptrl.trading.prices.settings import ReadSettings


@dataclass(frozen=True)
class Options:
    """Show how a price file is read, and any anomalies in it."""

    file: Positional[str]
    """A price file (delimited text, xlsx, Parquet, Feather or JSON), or btc or sp500."""
    json: bool = False
    """Print one JSON object."""
    reading: ReadSettings = field(default_factory=ReadSettings)


def main(args: list[str]) -> None:
    options = parse_options(Options, args, "cptrl inspect")
    inspection = reader.inspect_prices(resolve_price_file(options.file), options.reading)
    prices = inspection.prices
    summary = {
        "rows": len(prices),
        "start": prices.index[0].isoformat(),
        "end": prices.index[-1].isoformat(),
        "first_close": float(prices["close"].iloc[0]),
        "last_close": float(prices["close"].iloc[-1]),
    }
    if options.json:
        print(format_json(summary | {"columns": list(prices), "notes": inspection.notes}, indent=2))
        return
    for name, value in summary.items():
        print(f"{name:<12}{value}")
    for note in inspection.notes:
        print(f"- {note}")
