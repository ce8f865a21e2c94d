"""File names and creation of a run directory. An existing run is never overwritten."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cptrl.errors import InputError
from cptrl.storage.files import LOCK, TEMPORARY_FILE_PATTERN, acquire_lock, write_atomically

AGENT = "agent.safetensors"
CHECKPOINT = "checkpoint.safetensors"
CONFIG = "config.toml"
ERROR = "error.txt"
LEDGER = "ledger.csv"
LIVE = "live.json"
METRICS = "metrics.json"
ONNX = "agent.onnx"
PREFERENCE = "preference.json"
REPORT = "report.html"
RUN = "run.json"
TENSORBOARD = "tensorboard"
TRADER = "trader.json"


def create_numbered_directory(parent: Path, stem: str) -> Path:
    """Create and return the first of `stem_1`, `stem_2`, ... that does not exist yet."""
    parent.mkdir(parents=True, exist_ok=True)
    candidates = (parent / f"{stem}_{number}" for number in itertools.count(1))
    while True:
        with suppress(FileExistsError):
            (directory := next(candidates)).mkdir()
            return directory


@contextmanager
def create_run_directory(
    output_directory: Path | None, stem: str, config_text: str, parent: Path = Path("runs")
) -> Iterator[Path]:
    """Create and lock the directory of a new run, and write its config.

    If the `with` block writes no results, the directory is restored to its earlier state.

    Args:
        output_directory: A new or empty directory, or None for `parent/stem_N`.
        stem: Name of the numbered directory, without the number.
        config_text: Content of `config.toml`.
        parent: Where the numbered directory is created.
    """
    is_new = output_directory is None or not output_directory.exists()
    directory = output_directory or create_numbered_directory(parent, stem)
    directory.mkdir(parents=True, exist_ok=True)
    _validate_empty(directory)  # before locking, so that no lock file is left among user files
    is_unused = False
    try:
        with acquire_lock(directory):
            _validate_empty(directory)
            try:
                write_atomically(directory / CONFIG, config_text.encode())
                yield directory
            finally:
                if is_unused := _list_contents(directory) <= {CONFIG, RUN}:  # allows a retry
                    for name in _list_contents(directory):
                        (directory / name).unlink()
    finally:
        if is_unused:
            (directory / LOCK).unlink(missing_ok=True)
            if is_new:
                directory.rmdir()


def _validate_empty(directory: Path) -> None:
    if _list_contents(directory):
        unfinished = (directory / RUN).exists() and not (directory / METRICS).exists()
        advice = f"Change --out, or cptrl resume {directory}" if unfinished else "Change --out"
        raise InputError(f"{directory} is not empty, and a run is never overwritten. {advice}.")


def _list_contents(directory: Path) -> set[str]:
    return {
        x.name
        for x in directory.iterdir()
        if x.name != LOCK and not x.match(TEMPORARY_FILE_PATTERN)
    }
