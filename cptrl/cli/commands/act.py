"""`cptrl act`: the decision for the newest bar."""

from dataclasses import asdict, dataclass, field
from pathlib import Path

from tyro.conf import Positional

from cptrl import trading
from cptrl.cli.config import parse_options
from cptrl.storage import run_directory
from cptrl.storage.files import format_json
from cptrl.trading.prices.datasets import resolve_price_file
from cptrl.trading.prices.settings import ReadSettings


@dataclass(frozen=True)
class Options:
    """Print a run's target position for the newest bar. It places no orders."""

    run: Positional[Path]
    """A run directory that cptrl trade wrote."""
    data: str
    """A price file that ends with the newest bar. A revised bar is decided again."""
    state: Path | None = None
    """The file that stores the period between calls. By default live.json in the run."""
    json: bool = False
    """Print one JSON object."""
    reading: ReadSettings = field(default_factory=ReadSettings)


def main(args: list[str]) -> None:
    options = parse_options(Options, args, "cptrl act")
    live = trading.LiveTrader(options.run, options.state or options.run / run_directory.LIVE)
    decision = live.act(resolve_price_file(options.data), options.reading)
    if options.json:
        print(format_json(asdict(decision), indent=2))
        return
    settings, log_return = live.trader.settings, decision.period_log_return
    format_spec = "+.3f" if settings.continuous else ".1%"
    probabilities = (f"{name}: {x:{format_spec}}" for name, x in decision.probabilities.items())
    fill = f"{settings.delay} bar(s) from now" if settings.delay else "at this close"
    lines = {
        "bar": f"{decision.time}, close {decision.close:.10g}",
        "target": f"{decision.target:+.3g}, to fill {fill}",
        "sampled": ", ".join(probabilities),
        "position": f"{decision.position:+.3g} until now",
        "trade": f"{decision.trade:+.3g} at this close" if decision.trade else "none",
        "period": f"{decision.period_bar} of {settings.horizon} bars elapsed, "
        + ("no wealth left" if log_return is None else f"log return {log_return:+.4f}"),
    }
    print("\n".join(f"{key:<12}{text}" for key, text in lines.items()), *decision.notes, sep="\n- ")
