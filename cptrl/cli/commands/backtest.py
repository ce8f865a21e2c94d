"""`cptrl backtest`: a saved agent on other prices."""

from dataclasses import dataclass, field
from pathlib import Path

from tyro.conf import Positional

from cptrl import trading
from cptrl.cli.config import format_toml, parse_options
from cptrl.cli.output import print_results
from cptrl.storage import files, run_directory
from cptrl.trading.prices.datasets import resolve_price_file
from cptrl.trading.prices.settings import ReadSettings


@dataclass(frozen=True)
class Options:
    """Test a run's agent on other prices, under the rules that it trained with."""

    run: Positional[Path]
    """A run directory that cptrl trade wrote."""
    data: str
    """A price file, or an embedded market: btc (hourly) or sp500 (daily)."""
    start: str | None = None
    """Trade from this date or time on. Earlier bars are still used for features."""
    end: str | None = None
    """Stop before this date or time."""
    out: Path | None = None
    """A new or empty output directory. By default, a numbered one inside the run."""
    reading: ReadSettings = field(default_factory=ReadSettings)


def main(args: list[str]) -> None:
    options = parse_options(Options, args, "cptrl backtest")
    time_range = {"start": options.start, "end": options.end}
    test = trading.backtest(
        options.run, resolve_price_file(options.data), **time_range, reading=options.reading
    )
    with run_directory.create_run_directory(
        options.out, "backtest", format_toml(options), options.run
    ) as output_directory:
        print(f"Trading {len(test.market.prices):,} bars of {test.name}.", *test.notes, sep="\n- ")
        trading.write_report(test, output_directory)
        files.write_json(output_directory / run_directory.METRICS, {"test": test.metrics})
        print_results({"test": test.metrics}, output_directory)
