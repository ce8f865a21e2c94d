"""Command-line options shared by the studies and benchmarks."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from cptrl.errors import InputError
from cptrl.utils.validation import validate_integer


@dataclass(frozen=True, kw_only=True)
class Options:
    quick: bool = False
    """Run a smoke test of a few seconds. Its results are not meaningful."""
    out: Path | None = None
    """The output directory."""
    seed: int = 0
    """The first seed."""
    device: str = "cpu"
    """The torch device to train on."""


@dataclass(frozen=True, kw_only=True)
class BenchmarkOptions(Options):
    only: tuple[str, ...] = ()
    """The parts to run. By default, all that this machine supports."""


@dataclass(frozen=True, kw_only=True)
class TrialOptions(Options):
    seeds: int = 10
    """Number of seeds per case."""
    workers: int = os.cpu_count() or 1
    """Number of worker processes."""

    def __post_init__(self) -> None:
        validate_integer("seed", self.seed, 0)
        validate_integer("seeds", self.seeds, 1)
        validate_integer("workers", self.workers, 1)


@contextmanager
def require_extras(extras: str, subject: str) -> Iterator[None]:
    """Convert a missing module into an `InputError` saying that `subject` needs `extras`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(f'{subject} needs {error.name}. Run pip install ".[{extras}]".') from None
