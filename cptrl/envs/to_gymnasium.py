"""Adapter from a `BatchedEnv` to a `gymnasium.Env`."""

from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from cptrl.envs.batched import BatchedEnv, Step, get_capabilities
from cptrl.errors import InputError


class ToGymnasium(gymnasium.Env[Any, Any]):
    """Runs `batched` with batch size 1 on the CPU. Masks are in `info["action_mask"]`.

    Reaching the horizon is a truncation, unless `Step.done` is None: then it is a termination.
    """

    def __init__(self, batched: BatchedEnv) -> None:
        self.batched = batched.cpu() if isinstance(batched, nn.Module) else batched
        self.observation_space = batched.observation_space
        self.action_space = batched.action_space
        self._generator = torch.Generator("cpu")
        self._last_step: Step | None = None
        self._step_count = 0

    def get_data_ranges(self) -> list[tuple[str, str]]:
        """Return those of `batched`. See `EnvCapabilities`."""
        return get_capabilities(self.batched).get_data_ranges()

    def count_data_episodes(self) -> int | None:
        """Count the non-overlapping episodes in the historical data of `batched`, if it has any."""
        step_count = get_capabilities(self.batched).count_data_steps()
        return None if step_count is None else step_count // self.batched.horizon

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._generator.manual_seed(int(self.np_random.integers(2**63)))
        self._last_step = step = self.batched.reset(1, self._generator)
        self._step_count = 0
        return _unbatch_observation(self.observation_space, step.observation), _build_info(step)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self._last_step is None:
            raise gymnasium.error.ResetNeeded("No episode is active. Call reset() first.")
        step = self.batched.step(self._last_step.state, self._batch_action(action), self._generator)
        assert step.reward is not None
        self._step_count += 1
        at_horizon = self._step_count == self.batched.horizon
        terminated = at_horizon if step.done is None else bool(step.done)
        self._last_step = None if terminated or at_horizon else step
        observation = _unbatch_observation(self.observation_space, step.observation)
        truncated = at_horizon and not terminated
        return observation, float(step.reward), terminated, truncated, _build_info(step)

    def _batch_action(self, action: Any) -> Tensor:
        space, array = self.action_space, np.asarray(action)
        is_valid = array.shape == space.shape if isinstance(space, spaces.Box) else array in space
        if not is_valid:
            raise InputError(f"action must be in {space}, got {action!r}.")
        return torch.from_numpy(array[None].astype(space.dtype))


def _unbatch_observation(space: gymnasium.Space[Any], batch: Any) -> Any:
    """Convert a batch of one observation to an element of `space`."""
    if isinstance(space, spaces.Dict):
        return {key: _unbatch_observation(part, batch[key]) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_unbatch_observation, space, batch))
    observation = batch[0].numpy(force=True).astype(space.dtype)
    return observation[()] if isinstance(space, spaces.Discrete) else observation


def _build_info(step: Step) -> dict[str, Any]:
    # `Discrete.sample(mask)` requires int8.
    mask = step.action_mask
    return {} if mask is None else {"action_mask": mask[0].numpy().astype(np.int8)}
