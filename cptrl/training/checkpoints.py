"""Periodic checkpoints during training, and a last one before a signal stops it."""

import glob
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from cptrl.errors import InputError
from cptrl.storage import agent_file, files
from cptrl.training.signals import DeferredSignals

if TYPE_CHECKING:
    from cptrl.training.loop import TrainingLoop

type CheckpointPath = str | os.PathLike[str] | None

_MIN_INTERVAL_SECONDS, _MAX_INTERVAL_SECONDS = 1.0, 60.0
_TIME_FRACTION = 0.02  # of the elapsed time: what a crash may lose, and what saving may take


@contextmanager
def keep_checkpoint(learner: "TrainingLoop", path: CheckpointPath) -> Iterator[Callable[[], None]]:
    """Save `learner` at `path` before and after the block.

    Yields:
        `save_if_due`, to be called wherever training could be resumed.
    """
    if path is None:
        yield lambda: None
        return
    with ExitStack() as stack:
        if not learner.processes.rank:
            stack.enter_context(_lock_checkpoint(Path(path), learner))
        saver = _CheckpointSaver(learner, Path(path), stack.enter_context(DeferredSignals()))
        saver.save()
        try:
            yield saver.save_if_due
            saver.save()
        except BaseException as error:
            error.add_note(f"Step {saver.saved_step:,} is saved in {path}.")
            raise


def get_rng_state(generator: torch.Generator) -> dict[str, Tensor]:
    """Return the tensors for `restore_rng_state`."""
    return {f"random.{generator.device.type}": generator.get_state()}


def restore_rng_state(generator: torch.Generator, tensors: dict[str, Tensor], offset: int) -> None:
    """Continue a stored stream. If it is another device's, start a new one at seed + `offset`."""
    state = tensors.get(f"random.{generator.device.type}")
    if state is not None and len(state) == len(generator.get_state()):
        generator.set_state(state.clone())
    else:
        generator.manual_seed(generator.initial_seed() + offset)


@contextmanager
def _lock_checkpoint(path: Path, learner: "TrainingLoop") -> Iterator[None]:
    if path.is_dir():
        raise InputError(f"checkpoint must be a file, but {path} is a directory.")
    with files.acquire_lock(path):
        if path.exists() and not learner.is_successor_of(agent_file.read_agent(path).header):
            raise InputError(
                f"{path} holds another agent, or a later state of this one, and is not overwritten."
                " To continue it, load it and call resume(). Otherwise choose another path."
            )
        pattern = files.TEMPORARY_FILE_PATTERN.replace("*", f"{glob.escape(path.name)}.*")
        for temporary_file in path.parent.glob(pattern):
            temporary_file.unlink()
        yield


class _CheckpointSaver:
    def __init__(self, learner: "TrainingLoop", path: Path, signals: DeferredSignals) -> None:
        self.learner, self.path, self.signals = learner, path, signals
        self._start_time = self._due_time = time.monotonic()
        self.saved_step = 0

    def save_if_due(self) -> None:
        has_signal = self.signals.pending_signal is not None
        is_due = has_signal or time.monotonic() >= self._due_time
        if self.learner.processes.all_reduce_any(is_due, self.learner.device):
            self.save()
            if has_signal:
                self.signals.release()

    def save(self) -> None:
        save_start = time.monotonic()
        self.learner.prepare_checkpoint()
        self.learner.save(self.path)
        self.saved_step, now = self.learner.num_timesteps, time.monotonic()
        interval = (now - self._start_time) * _TIME_FRACTION
        interval = min(max(interval, _MIN_INTERVAL_SECONDS), _MAX_INTERVAL_SECONDS)
        self._due_time = now + max(interval, (now - save_start) / _TIME_FRACTION)
