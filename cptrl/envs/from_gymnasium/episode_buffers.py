"""NumPy buffers for the current step of a batch of Gymnasium episodes."""

from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.vector.utils import create_empty_array
from numpy.typing import NDArray

from cptrl.envs.batched import Step
from cptrl.envs.from_gymnasium.action_masks import ActionMasks


class EpisodeBuffers:
    """The latest observation and action mask of each episode while it was active.

    Final observations are not stored: no action depends on them, and they may lie outside the
    space. A learner that bootstraps at a truncation enables them with `enable_truncation_tracking`.
    """

    def __init__(
        self, observation_space: Space[Any], action_space: Space[Any], episode_count: int
    ) -> None:
        self.step_count = 0
        self.active_mask = np.ones(episode_count, dtype=bool)
        self.rewards = np.zeros(episode_count)
        self.observations: Any = create_empty_array(observation_space, episode_count)
        self.masks = ActionMasks(action_space, episode_count)
        self.truncated: NDArray[np.bool_] | None = None

    def enable_truncation_tracking(self) -> None:
        """Enable `Step.truncated`, and store the final observations of truncated episodes."""
        self.truncated = np.zeros_like(self.active_mask)

    def build_step(self, device: torch.device) -> Step:
        """Copy the buffers to a `Step` of tensors on `device`."""
        self.masks.validate_nonempty()
        rewards, done = (self.rewards, ~self.active_mask) if self.step_count else (None, None)
        arrays = self.observations, rewards, done, self.masks.allowed, self.truncated
        return Step(self, *_convert_to_tensors(arrays, device))


def write_nested(arrays: Any, index: Any, values: Any, is_batched: bool = False) -> None:
    """Set `arrays[index]` to `values` (`values[index]` if `is_batched`) in nested containers."""
    if isinstance(arrays, np.ndarray):
        arrays[index] = np.asarray(values)[index] if is_batched else values
    else:
        for key in arrays if isinstance(arrays, dict) else range(len(arrays)):
            write_nested(arrays[key], index, values[key], is_batched)


def _convert_to_tensors(arrays: Any, device: torch.device) -> Any:
    if isinstance(arrays, np.ndarray):
        # torch indexes with int64 and has few kernels for uint16 and wider. Images stay uint8.
        needs_int64 = arrays.dtype.kind in "iu" and (arrays.ndim == 1 or arrays.itemsize > 1)
        return torch.from_numpy(arrays.astype(np.int64 if needs_int64 else arrays.dtype)).to(device)
    if isinstance(arrays, dict):
        return {key: _convert_to_tensors(item, device) for key, item in arrays.items()}
    return None if arrays is None else tuple(_convert_to_tensors(item, device) for item in arrays)
