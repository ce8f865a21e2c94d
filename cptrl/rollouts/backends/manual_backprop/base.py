"""What the manual backward passes share: the activation buffer and its division into tiles."""

import math
import threading
import weakref
from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from cptrl.policies.actor_critic import Policy
from cptrl.rollouts.backend import RolloutBackend

_MIN_TILE_SIZE, _MAX_TILE_SIZE = 64, 256  # episodes
_buffers_by_thread: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


class ManualBackprop(RolloutBackend):
    """Activations are `[tiles, rows, tile size]`, where a tile is some of one member's episodes.

    Every operation then divides its tiles among the CPU's threads in the same way, so data stays
    in one core's cache. On two cores that doubles the speed of a matrix product.
    """

    name = "manual_backprop"

    def __init__(self, policies: Sequence[Policy], stacked: Policy) -> None:
        super().__init__(policies, stacked)
        self.hidden_size, self.input_size = stacked.readout.in_features, stacked.input_size
        self._buffer: Tensor | None = None
        self._layout, self._time = (0, 0), 0

    @torch.inference_mode()
    def start_rollout(self, step_capacity: int, episode_count: int) -> None:
        self._tile_count = count = (
            _count_tiles(episode_count) if self.stacked.device.type == "cpu" else 1
        )
        shape = (
            step_capacity + 1,
            len(self.policies) * count,
            self._count_rows(),
            episode_count // count,
        )
        buffer = _get_buffer(math.prod(shape), self.stacked.device)
        if buffer is not self._buffer or self._layout != (step_capacity, episode_count):
            self._buffer, self._layout = buffer, (step_capacity, episode_count)
            activations = buffer[: math.prod(shape)].view(shape)
            self._create_views(activations)
            inputs = activations[:, :, : self.input_size].unflatten(1, (-1, count))
            self._normalized_inputs = inputs.transpose(1, 2).unbind()
        self._time = 0
        parameters = (*self.stacked.body.parameters(), *self.stacked.readout.parameters())
        self._initialize(*(x.repeat_interleave(count, 0) for x in parameters))

    def forward_step(self, inputs: Tensor) -> Tensor:
        index, self._time = self._time % len(self._normalized_inputs), self._time + 1
        member_count, input_size, episode_count = inputs.shape
        tiled = inputs.view(member_count, input_size, self._tile_count, -1).permute(2, 0, 1, 3)
        self.stacked.scaler.forward(tiled, out=self._normalized_inputs[index])
        readout = self._forward_tiles(index)
        if self._tile_count == 1:
            return readout
        readout = readout.view(member_count, self._tile_count, *readout.shape[1:])
        return readout.transpose(1, 2).reshape(member_count, -1, episode_count)

    @torch.inference_mode()
    def backpropagate(self, inputs: Tensor, readout_gradients: Tensor) -> Sequence[Tensor]:
        tiled = readout_gradients.unflatten(-1, (self._tile_count, -1)).transpose(2, 3)
        gradients = self._backpropagate_tiles(tiled.flatten(1, 2).contiguous())
        return [x.unflatten(0, (-1, self._tile_count)).sum(1) for x in gradients]

    @abstractmethod
    def _count_rows(self) -> int:
        """Return the number of activations stored for a step. The inputs come first."""

    @abstractmethod
    def _create_views(self, activations: Tensor) -> None:
        """Split `[steps + 1, tiles, rows, tile size]` into views for each step."""

    @abstractmethod
    def _initialize(self, *parameters: Tensor) -> None:
        """Pack each tile's weights, and write the constant activations."""

    @abstractmethod
    def _forward_tiles(self, index: int) -> Tensor:
        """Complete the activations at `index`, whose inputs are written, and return the readout."""

    @abstractmethod
    def _backpropagate_tiles(self, readout_gradients: Tensor) -> Sequence[Tensor]:
        """Return each tile's gradient of each parameter."""


def append_bias(weight: Tensor, bias: Tensor) -> Tensor:
    """Return a layer as one matrix, for activations that end in a row of ones."""
    return torch.cat([weight, bias.unsqueeze(-1)], -1)


def _count_tiles(episode_count: int) -> int:
    """Return a power of 2 that divides `episode_count`. It does not depend on the population."""
    count = 1
    while episode_count % (2 * count) == 0 and episode_count >= 2 * count * _MIN_TILE_SIZE:
        count *= 2
        if episode_count <= count * _MAX_TILE_SIZE:
            break
    return count


def _get_buffer(size: int, device: torch.device) -> Tensor:
    """Return activation storage. A thread's CPU backends share it, as they run one at a time."""
    if device.type != "cpu":
        return torch.empty(size, dtype=torch.float32, device=device)
    buffer = _buffers_by_thread.get(threading.get_ident())
    if buffer is None or len(buffer) < size:
        # NumPy requests huge pages, which torch does not, but does not align to a cache line.
        memory = torch.from_numpy(np.empty(size + 16, np.float32))
        buffer = _buffers_by_thread[threading.get_ident()] = memory[-memory.data_ptr() % 64 // 4 :]
    return buffer
