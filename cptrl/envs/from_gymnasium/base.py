"""Base class of the adapters, which run exactly one episode per environment in lockstep."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from numpy.typing import NDArray
from torch import Tensor

from cptrl.envs.batched import Step
from cptrl.envs.from_gymnasium.episode_buffers import EpisodeBuffers
from cptrl.envs.spaces import get_subspaces
from cptrl.errors import InputError
from cptrl.utils.validation import validate_integer

_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_MAX_SEED = 2**32 - 2**20  # many simulators take 32-bit seeds, and a VectorEnv may add an index


class GymnasiumAdapter(ABC):
    """A `BatchedEnv` whose state is held by Gymnasium environments: one batch runs at a time."""

    slow = True

    def __init__(
        self, observation_space: Space[Any], action_space: Space[Any], horizon: int, env_count: int
    ) -> None:
        _validate_observation_space(observation_space)
        if not isinstance(action_space, _ARRAY_SPACES):
            raise InputError(
                f"Actions must be Discrete, MultiDiscrete, MultiBinary or Box, got "
                f"{type(action_space).__name__}. Convert them with a gymnasium.ActionWrapper."
            )
        self.observation_space = observation_space
        self.action_space: Space[Any] = action_space
        self.horizon, self.max_episodes = horizon, env_count
        self._buffers: EpisodeBuffers | None = None

    def reset(self, episodes: int, generator: torch.Generator) -> Step:
        validate_integer("episodes", episodes, 1, self.max_episodes)
        seeds = torch.randint(_MAX_SEED, (episodes,), generator=generator, device=generator.device)
        self._buffers = EpisodeBuffers(self.observation_space, self.action_space, episodes)
        self._reset_envs(self._buffers, seeds.tolist())
        return self._buffers.build_step(generator.device)

    def step(self, state: EpisodeBuffers, action: Tensor, generator: torch.Generator) -> Step:
        if state is not self._buffers:
            raise InputError("state predates the last reset: the adapter runs one batch at a time.")
        state.rewards.fill(0)
        if state.active_mask.any():
            self._step_envs(state, self._convert_actions(action))
        state.step_count += 1
        if state.step_count >= self.horizon:
            if state.truncated is not None:
                state.truncated |= state.active_mask
            state.active_mask[:] = False
        return state.build_step(generator.device)

    def count_data_steps(self) -> int | None:
        """Return the steps in the longest history of any environment. See `EnvCapabilities`."""
        counts = [count for count in self._list_data_episode_counts() if count is not None]
        return max(counts) * self.horizon if counts else None

    @abstractmethod
    def _list_data_episode_counts(self) -> list[int | None]:
        """Call `count_data_episodes` on each environment that has it."""

    @abstractmethod
    def close(self) -> None:
        """Close the environments that the adapter created. The caller's own stay open."""

    @abstractmethod
    def get_data_ranges(self) -> list[tuple[str, str]]:
        """Return the distinct data ranges of all environments. See `EnvCapabilities`."""

    @abstractmethod
    def list_batched_envs(self) -> list[object]:
        """Return the `BatchedEnv` that each environment wraps through `ToGymnasium`, or None."""

    @abstractmethod
    def _reset_envs(self, buffers: EpisodeBuffers, seeds: list[int]) -> None:
        """Reset one environment per seed, and write observations and masks to `buffers`."""

    @abstractmethod
    def _step_envs(self, buffers: EpisodeBuffers, actions: NDArray[Any]) -> None:
        """Step the active episodes, and write the results to `buffers`."""

    def _convert_actions(self, action: Tensor) -> NDArray[Any]:
        space, actions = self.action_space, action.numpy(force=True)
        if isinstance(space, spaces.Box):
            if space.low.dtype.kind != "f":
                actions = actions.round()
            # float32 can round past a bound. On a small array this is faster than `clip`.
            actions = np.minimum(np.maximum(actions, space.low), space.high)
        return actions.astype(space.dtype)


def _validate_observation_space(space: Space[Any]) -> None:
    for subspace in get_subspaces(space).values():
        _validate_observation_space(subspace)
    if not isinstance(space, (*_ARRAY_SPACES, spaces.Dict, spaces.Tuple)):
        raise InputError(
            f"Observations must be arrays of a fixed shape, got {type(space).__name__}. "
            "Convert them with a gymnasium.ObservationWrapper."
        )
