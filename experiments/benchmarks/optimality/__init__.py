"""`python -m experiments optimality`: how close default training gets to known optima."""

from dataclasses import dataclass
from functools import partial

from cptrl.cli.config import parse_options
from experiments.benchmarks.runner import run_parts
from experiments.common.options import BenchmarkOptions, TrialOptions


@dataclass(frozen=True, kw_only=True)
class Options(BenchmarkOptions, TrialOptions):
    """Train with default settings, and compare with optima, baselines and Stable-Baselines3.

    The parts are problems, electricity, random, signal, efficiency and control; and for fitted
    preferences, coverage.
    """


def main(args: list[str]) -> None:
    options = parse_options(Options, args, "python -m experiments optimality")
    from experiments.benchmarks.optimality import (
        baselines,
        coverage,  # deferred: these import torch
        known_optima,
    )
    from experiments.common.trials import Trials

    trials = Trials.from_options(options)
    parts = {
        **known_optima.PARTS,
        "efficiency": baselines.compare_sample_efficiency,
        "control": baselines.compare_time_to_solve,
        "coverage": coverage.run_benchmark,
    }
    run_parts({name: partial(part, trials) for name, part in parts.items()}, options)
