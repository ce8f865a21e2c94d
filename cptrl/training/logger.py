"""Training metrics on TensorBoard and in the terminal."""

import logging
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import Progress
from torch import Tensor

from cptrl.preference import Preference
from cptrl.storage.run_directory import create_numbered_directory
from cptrl.training.progress import TrainingProgress

if TYPE_CHECKING:
    from cptrl.training.tensorboard_writer import TensorBoardWriter

CPT_METRIC_LABELS = {"rollout/cpt_value": "CPT value", "eval/cpt_value": "on validation"}
_PLOT_COUNT = 4  # drawing one takes as long as a few batches
_PRINTED_LINE_COUNT = 10


class TrainingLogger:
    """Logs under `parent_directory/name_N`, as Stable-Baselines3 does.

    Args:
        parent_directory: The user's `tensorboard_log`, or None for no TensorBoard logs.
        name: The prefix of the run's directory. Later calls of `learn` continue its curves.
        hyperparameters: The contents of the HParams tab.
        metric_labels: The tags that the terminal shows, each with its label.
    """

    def __init__(
        self,
        parent_directory: str | os.PathLike[str] | None,
        name: str,
        hyperparameters: Mapping[str, object],
        metric_labels: Mapping[str, str],
    ) -> None:
        self.parent_directory, self.name = parent_directory, name
        self.hyperparameters, self.metric_labels = dict(hyperparameters), metric_labels
        self.directory: Path | None = None
        self.plot_count = _PLOT_COUNT
        self._writer: TensorBoardWriter | None = None
        self._bar: Progress | None = None

    @contextmanager
    def open(
        self, progress: TrainingProgress, step: int, progress_bar: bool, is_main_process: bool
    ) -> Iterator[None]:
        """Log the remainder of `progress`, from `step`. Only the main process writes anything."""
        self._progress, self._last_step = progress, step
        is_enabled = is_main_process and step < progress.end_step
        with ExitStack() as stack:
            stack.callback(vars(self).update, _writer=None, _bar=None)  # a bar cannot be copied
            if is_enabled and self.parent_directory is not None:
                self._writer = self._open_writer(Path(self.parent_directory), step)
            if is_enabled and progress_bar:
                self._bar = stack.enter_context(Progress(console=Console(stderr=True)))
                completed = step - progress.start_step
                self._task = self._bar.add_task(
                    "training", total=progress.budget, completed=completed
                )
            self._start_time = time.perf_counter() - progress.elapsed_seconds
            yield

    def log_metrics(
        self,
        step: int,
        metrics: dict[str, float],
        returns: Tensor | None = None,
        preference: Preference | None = None,
    ) -> None:
        """Log one point, with a histogram of `returns` and occasionally a plot of `preference`."""
        progress, completed = self._progress, step - self._progress.start_step
        progress.elapsed_seconds = seconds = time.perf_counter() - self._start_time
        metrics = metrics | {"time/fps": completed / seconds, "time/time_elapsed": seconds}
        progress.metrics |= metrics
        if self._writer:
            self._writer.add_scalars(metrics, step)
        if self._writer and returns is not None and len(returns):
            self._writer.add_histogram("rollout/returns", returns, step)
            if preference is not None and self._crosses_interval(step, self.plot_count):
                self._writer.add_preference_plot(preference, returns, step)
        if self._bar:
            labels = {tag: x for tag, x in self.metric_labels.items() if tag in progress.metrics}
            parts = [f"{label} {progress.metrics[tag]:+.4g}" for tag, label in labels.items()]
            line = ", ".join([*parts, f"{metrics['time/fps']:,.0f} steps/s"])
            self._bar.update(self._task, completed=completed, description=line)
            if not self._bar.console.is_terminal and self._crosses_interval(
                step, _PRINTED_LINE_COUNT
            ):
                self._bar.console.print(f"{step:>13,} steps: {line}", soft_wrap=True)
        self._last_step = step

    def log_text(self, tag: str, text: str) -> None:
        """Log a message to TensorBoard, the terminal and Python's logger `cptrl`."""
        logging.getLogger("cptrl").info("%s: %s", tag, text)
        if self._writer:
            self._writer.add_text(tag, text, self._last_step)
        if self._bar:
            self._bar.console.print(f"{tag}: {text}", soft_wrap=True, markup=False)

    def _open_writer(self, parent_directory: Path, step: int) -> "TensorBoardWriter":
        from cptrl.training.tensorboard_writer import TensorBoardWriter  # slow to import

        suffix = f"{self._progress.run_id:x}"
        existing = (file.parent for file in parent_directory.glob(f"*/events.*.{suffix}"))
        self.directory = self.directory or next(existing, None)
        self.directory = self.directory or create_numbered_directory(parent_directory, self.name)
        writer = TensorBoardWriter(self.directory, suffix, step)
        writer.add_hyperparameters(self.hyperparameters, list(self.metric_labels))
        return writer

    def _crosses_interval(self, step: int, interval_count: int) -> bool:
        """Return whether `step` ends one of `interval_count` equal parts of the budget."""
        start, budget = self._progress.start_step, self._progress.budget
        current, previous = (
            (x - start) * interval_count // budget for x in (step, self._last_step)
        )
        return current > previous
