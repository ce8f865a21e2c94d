"""The one training lifecycle: `learn`, `resume`, `save` and `restore`."""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Self

import torch
from torch import Tensor

from cptrl.storage.agent_file import AgentCheckpoint, write_agent
from cptrl.training.checkpoints import CheckpointPath, keep_checkpoint
from cptrl.training.logger import TrainingLogger
from cptrl.training.progress import TrainingProgress
from cptrl.utils.distributed import get_world


class TrainingLoop(ABC):
    """A subclass supplies `train_iteration`, `state_dict` and `load_state_dict`.

    Args:
        config: As JSON, everything that `cptrl.load` needs to construct the learner again.
        device: The device that it trains on.
        logger: Where its metrics go.
    """

    def __init__(
        self, config: dict[str, Any], device: torch.device, logger: TrainingLogger
    ) -> None:
        self.config, self.device, self.logger = config, device, logger
        self.processes, self.progress = get_world(), TrainingProgress()
        self.num_timesteps = 0
        self._run_ids: set[int] = set()

    def learn(
        self,
        total_timesteps: float,
        callback: Callable[[Self], bool | None] | None = None,
        progress_bar: bool = False,
        checkpoint: CheckpointPath = None,
    ) -> Self:
        """Train for at least `total_timesteps` more environment steps, in whole iterations.

        Args:
            total_timesteps: The step budget. Schedules run over it.
            callback: Called with the learner after each iteration. Returning False stops training.
            progress_bar: Show progress on standard error.
            checkpoint: A file that is saved periodically, and before Ctrl-C or SIGTERM stops it.
        """
        self.start_training(total_timesteps)
        return self.resume(callback, progress_bar, checkpoint)

    def resume(
        self,
        callback: Callable[[Self], bool | None] | None = None,
        progress_bar: bool = False,
        checkpoint: CheckpointPath = None,
    ) -> Self:
        """Finish the last call of `learn` after an interruption. The arguments are the same."""
        if not self.is_finished():
            self.prepare_training()
        with keep_checkpoint(self, checkpoint) as save_if_due, self.open_logs(progress_bar):
            while not self.is_finished():
                self.train_iteration(save_if_due)
                result = callback and callback(self)
                if self.processes.all_reduce_any(result is not None and not result, self.device):
                    self.stop_early()
                    break
        return self

    @property
    def metrics(self) -> dict[str, float]:
        """The metrics of the latest log point, by TensorBoard tag."""
        return self.progress.metrics

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the learner to one file, which `cptrl.load` reads."""
        if not self.processes.rank:
            write_agent(path, self.create_checkpoint())

    def create_checkpoint(self) -> AgentCheckpoint:
        counters, tensors = self.state_dict()
        header = {**self.config, "steps": self.num_timesteps, **self.progress.to_header()}
        return AgentCheckpoint(header | {"progress": counters}, tensors)

    def restore(self, checkpoint: AgentCheckpoint) -> None:
        """Load the state in a result of `create_checkpoint`."""
        self.num_timesteps = checkpoint.header["steps"]
        self.progress = TrainingProgress.from_header(checkpoint.header)
        self._run_ids.add(self.progress.run_id)
        self.load_state_dict(checkpoint.header["progress"], checkpoint.tensors)

    def is_successor_of(self, header: dict[str, Any]) -> bool:
        """Return whether a stored learner is an earlier state of this one."""
        run_id = TrainingProgress.from_header(header).run_id
        return run_id in self._run_ids and header["steps"] <= self.num_timesteps

    def matches_header(self, header: dict[str, Any]) -> bool:
        """Return whether a stored learner has this one's configuration, as far as it records it."""
        config = json.loads(json.dumps(self.config))
        config["settings"] = {key: config["settings"].get(key) for key in header["settings"]}
        return all(header.get(key) == value for key, value in config.items())

    def start_training(self, total_timesteps: float) -> None:
        """Begin a new call of `learn`."""
        self.progress = self.progress.extend(self.num_timesteps, total_timesteps)
        self._run_ids.add(self.progress.run_id)

    def is_finished(self) -> bool:
        return self.num_timesteps >= self.progress.end_step

    def open_logs(self, progress_bar: bool) -> AbstractContextManager[object]:
        is_main_process = not self.processes.rank
        return self.logger.open(self.progress, self.num_timesteps, progress_bar, is_main_process)

    def prepare_training(self) -> None:  # noqa: B027
        """Hook: check and set up whatever the remaining iterations need."""

    def prepare_checkpoint(self) -> None:  # noqa: B027
        """Hook, called in every process: raise if the state must not be saved."""

    def stop_early(self) -> None:  # noqa: B027
        """Hook: make the learner ready for use after a callback has stopped it."""

    @abstractmethod
    def train_iteration(self, save_if_due: Callable[[], None]) -> None:
        """Advance `num_timesteps`, calling `save_if_due` wherever training could be resumed."""

    @abstractmethod
    def state_dict(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Return the JSON counters and the tensors that further training depends on."""

    @abstractmethod
    def load_state_dict(self, counters: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        """Load a result of `state_dict`."""
