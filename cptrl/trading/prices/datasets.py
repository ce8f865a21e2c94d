"""Bundled price datasets."""

from pathlib import Path

from cptrl.utils.validation import validate_choice

DATASET_FILES = {"btc": "coinbase-btc-usd-hourly.csv.gz", "sp500": "sp500-daily.csv.gz"}


def embedded_file(name: str = "btc") -> Path:
    """Return the path of `btc` (hourly BTC-USD) or `sp500` (the daily S&P 500)."""
    validate_choice("An embedded market", name, tuple(DATASET_FILES))
    package_directory = Path(__file__).parents[2]
    wheel_path = package_directory / "data" / DATASET_FILES[name]
    return (
        wheel_path
        if wheel_path.exists()
        else package_directory.parent / "data" / DATASET_FILES[name]
    )


def resolve_price_file(name: str) -> Path:
    """Return the path of the bundled dataset `name`, or else `name` as a path."""
    return embedded_file(name) if name in DATASET_FILES else Path(name).expanduser()
