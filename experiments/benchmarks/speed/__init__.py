"""`python -m experiments speed`: cptrl against its peers, in one run."""

from dataclasses import dataclass
from functools import partial
from importlib import import_module

from cptrl.cli.config import parse_options
from experiments.benchmarks.runner import run_parts
from experiments.common.options import BenchmarkOptions
from experiments.common.tables import Row

_PARTS = ["memory", "training", "stepping", "calls", "interfaces"]
_PARTS += ["reading", "backtesting", "tabular", "fitting"]


@dataclass(frozen=True, kw_only=True)
class Options(BenchmarkOptions):
    """Time cptrl against its peers. Nothing else should be running.

    The parts are memory, training, stepping, calls, interfaces, reading, backtesting, tabular and
    fitting. With --device cuda the one part is gpu, which checks the GPU path and times it.
    """


def main(args: list[str]) -> None:
    options = parse_options(Options, args, "python -m experiments speed")
    parts = {name: partial(_run_part, name, options.quick) for name in _PARTS}
    if options.device != "cpu":
        parts = {"gpu": partial(_run_part, "gpu", options.quick, options.device)}
    run_parts(parts, options)


def _run_part(part: str, *arguments: object) -> list[Row]:
    rows: list[Row] = import_module(f"{__name__}.{part}").run_benchmark(*arguments)
    return rows
