"""Creation, reopening and interruption of a training command's run directory."""

import hashlib
import os
import shlex
import signal
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from cptrl.cli import torchrun
from cptrl.errors import InputError
from cptrl.storage import files, run_directory
from cptrl.training.signals import install_signal_handler


class Run(NamedTuple):
    """A run directory, as one process sees it."""

    directory: Path
    is_main_process: bool = True
    """Under `torchrun`, only rank 0 writes files and prints results."""
    keep_zero_volume: bool = False
    """Whether the run reads a volume column of zeros as data."""


@contextmanager
def create_run(
    command: str,
    output_directory: Path | None,
    config_text: str,
    input_files: list[Path],
    resume_flags: Sequence[str] = (),
) -> Iterator[Run]:
    """Create and lock a run directory, and record what `verify_run` checks.

    Args:
        command: Name of the subcommand.
        output_directory: A new or empty directory, or None for a numbered one under `runs/`.
        config_text: Content of `config.toml`.
        input_files: The user's files that the run reads. Paths that are not files are ignored.
        resume_flags: Arguments that `cptrl resume` requires for this run, for the printed hint.
    """
    if not torchrun.is_main_process():
        yield Run(Path(os.devnull), is_main_process=False)
        return
    checksums = {str(x.absolute()): _compute_checksum(x) for x in input_files if x.is_file()}
    with (
        run_directory.create_run_directory(output_directory, command, config_text) as directory,
        _report_outcome(directory, resume_flags),
    ):
        config_checksum = _compute_checksum(directory / run_directory.CONFIG)
        record: dict[str, object] = {
            "command": command,
            "config": config_checksum,
            "inputs": checksums,
        }
        record["keep_zero_volume"] = False
        files.write_versioned_json(directory / run_directory.RUN, "run", record)
        yield Run(directory)


def validate_same_on_all_ranks(directory: Path) -> None:
    """Under `torchrun`, raise on every rank unless all see the same saved state in `directory`."""
    if not torchrun.is_launched():
        return
    paths = [directory / run_directory.RUN, directory / run_directory.METRICS]
    paths += sorted(directory.rglob("*.safetensors"))
    state = [(str(x.relative_to(directory)), _compute_checksum(x)) for x in paths if x.is_file()]
    states = torchrun.all_gather_text("run", repr(state))
    if ranks := [str(rank) for rank, other in enumerate(states) if other != states[0]]:
        raise InputError(
            f"{directory} differs between rank 0 and rank {', '.join(ranks)}: the nodes do not"
            " share a disk, and only rank 0 saved the run. Copy the saved directory to every node,"
            " or move it to a shared disk, then resume again."
        )


def verify_run(directory: Path) -> str:
    """Verify the checksums of a run's config and input files, and return its subcommand's name."""
    record_path = directory / run_directory.RUN
    if not record_path.is_file():
        raise InputError(
            f"{directory} has no {record_path.name}, so it is not a run directory of cptrl trade or"
            " cptrl train. Check the path, and that the run's disk is mounted on this machine."
        )
    with files.open_versioned_json(record_path, "run") as record:
        command = str(record["command"])
        checksums = {directory / run_directory.CONFIG: record["config"]}
        checksums |= {Path(name): checksum for name, checksum in record["inputs"].items()}
    for path, checksum in checksums.items():
        if not path.is_file() or _compute_checksum(path) != checksum:
            raise InputError(
                f"{path} is missing on this machine, or has changed since the run began."
                " Restore the original file at that path, then resume again."
            )
    return command


@contextmanager
def open_existing_run(directory: Path, resume_flags: Sequence[str] = ()) -> Iterator[Run]:
    """Lock a verified run directory, and delete what its interruption left behind."""
    with files.open_versioned_json(directory / run_directory.RUN, "run") as record:
        run = Run(directory, torchrun.is_main_process(), bool(record["keep_zero_volume"]))
    if not run.is_main_process:
        yield run
        return
    with files.acquire_lock(directory), _report_outcome(directory, resume_flags):
        for stale_file in [
            *directory.rglob(files.TEMPORARY_FILE_PATTERN),
            directory / run_directory.ERROR,
        ]:
            stale_file.unlink(missing_ok=True)
        yield run


@contextmanager
def _report_outcome(directory: Path, resume_flags: Sequence[str]) -> Iterator[None]:
    """Print the run's location on success. On failure or SIGTERM, add the resume command."""
    try:
        with install_signal_handler(signal.SIGTERM, _raise_interrupt):
            yield
    except BaseException as error:
        if any(directory.rglob("*.safetensors")):
            error.add_note(f"To resume: cptrl resume {shlex.join([str(directory), *resume_flags])}")
        if isinstance(error, InputError | OSError) or not isinstance(error, Exception):
            raise
        raise _save_traceback(error, directory / run_directory.ERROR) from error
    print(f"Saved in {directory}. For the curves: tensorboard --logdir {directory}")


def _save_traceback(error: Exception, path: Path) -> InputError:
    """Convert an unexpected exception, as from a user's environment, to a one-line error."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    message = f"{frame.filename}, line {frame.lineno}, raised {error!r}."
    with suppress(OSError):
        files.write_atomically(path, traceback.format_exc().encode(errors="replace"))
        message += f" The traceback is in {path}."
    input_error = InputError(message)
    input_error.__notes__ = getattr(error, "__notes__", [])
    return input_error


def _raise_interrupt(signal_number: int, frame: object) -> None:
    raise KeyboardInterrupt(signal_number)


def _compute_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
