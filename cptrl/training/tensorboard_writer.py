"""TensorBoard logs.

Each event is on disk when its call returns. torch's `SummaryWriter` leaves that to a thread, which
would lag behind a checkpoint, and could not report a full disk to the learner.
"""

import io
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor
from torch.utils.tensorboard.summary import histogram, hparams, text

from cptrl.preference import Preference
from cptrl.storage.files import attach_filename

_BIN_COUNT = 64


class TensorBoardWriter:
    """One event file in `directory`, whose name ends in `suffix`. It continues after `step`."""

    def __init__(self, directory: Path, suffix: str, step: int) -> None:
        self._path = directory / f"events.out.tfevents.{time.time_ns()}.{suffix}"
        self._write_event(file_version="brain.Event:2")
        # TensorBoard then drops the points that a killed run logged after its last checkpoint.
        self._write_event(step=step + 1, session_log=SessionLog(status=SessionLog.START))

    def add_hyperparameters(self, settings: Mapping[str, object], tags: list[str]) -> None:
        """Write the HParams tab, which lists the metrics `tags` beside `settings`."""
        values = {key: x if isinstance(x, int | float) else str(x) for key, x in settings.items()}
        for summary in hparams(values, dict.fromkeys(tags, 0.0)):
            self._write_event(summary=summary)

    def add_scalars(self, values: Mapping[str, float], step: int) -> None:
        points = [Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()]
        self._write_event(step=step, summary=Summary(value=points))

    def add_histogram(self, tag: str, values: Tensor, step: int) -> None:
        edges = np.linspace(values.min().item(), values.max().item(), _BIN_COUNT + 1)
        self._write_event(step=step, summary=histogram(tag, values, edges))

    def add_preference_plot(self, preference: Preference, returns: Tensor, step: int) -> None:
        figure, png = plot_preference(preference, returns), io.BytesIO()
        figure.savefig(png, format="png", dpi="figure")
        width, height = figure.canvas.get_width_height()
        image = Summary.Image(width=width, height=height, encoded_image_string=png.getvalue())
        value = Summary.Value(tag="preference/curves", image=image)
        self._write_event(step=step, summary=Summary(value=[value]))

    def add_text(self, tag: str, content: str, step: int) -> None:
        self._write_event(step=step, summary=text(tag, content))

    def _write_event(self, **fields: Any) -> None:
        with attach_filename(self._path), self._path.open("ab") as file:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())


@torch.no_grad()
def plot_preference(preference: Preference, returns: Tensor) -> Figure:
    """Plot u and φ over the range of `returns`, and both weightings."""
    p = torch.linspace(0, 1, 201, dtype=torch.float64, device=returns.device)
    outcomes = returns.min() + p * (returns.max() - returns.min())
    # A layout engine from the user's style would override the margins.
    figure = Figure(figsize=(9, 2.8), layout="none")  # type: ignore[arg-type]
    figure.subplots_adjust(0.08, 0.18, 0.98, 0.95, wspace=0.4)
    u, w, phi = figure.subplots(1, 3)
    u.plot(outcomes.cpu(), preference.utilities(outcomes).cpu())
    u.set(xlabel="return", ylabel="utility u")
    w.plot(p.cpu(), preference.gain_weight(p).cpu(), label="gains")
    w.plot(p.cpu(), preference.loss_weight(p).cpu(), label="losses")
    w.plot([0, 1], [0, 1], ":", color="grey")
    w.set(xlabel="tail probability", ylabel="weight w")
    w.legend(frameon=False)
    phi.plot(outcomes.cpu(), preference.phi(returns, at=outcomes).cpu())
    phi.set(xlabel="return", ylabel="φ")
    return figure
