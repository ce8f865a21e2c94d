"""Adapter over separate Gymnasium environments. Only active episodes are stepped."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cptrl.envs.from_gymnasium.base import GymnasiumAdapter
from cptrl.envs.from_gymnasium.episode_buffers import EpisodeBuffers, write_nested
from cptrl.envs.wrappers import Env, EnvFactory, find_attribute

_MAX_POOL_SIZE = 64  # amortises the policy's forward pass while bounding memory


class EnvPoolAdapter(GymnasiumAdapter):
    """A pool of `gymnasium.Env` instances as a `BatchedEnv`.

    Args:
        envs: The initial environments.
        horizon: The maximum number of steps in an episode.
        owns_envs: Whether `close` closes the environments.
        make_env: Creates further environments on demand. If None, the pool has a fixed size.
    """

    def __init__(
        self, envs: list[Env], horizon: int, owns_envs: bool, make_env: EnvFactory | None = None
    ) -> None:
        pool_size = _MAX_POOL_SIZE if make_env else len(envs)
        super().__init__(envs[0].observation_space, envs[0].action_space, horizon, pool_size)
        self._envs, self._owns_envs, self._make_env = envs, owns_envs, make_env
        self._mask_methods: list[Callable[[], Any] | None] = []

    def close(self) -> None:
        while self._owns_envs and self._envs:
            self._envs.pop().close()

    def list_batched_envs(self) -> list[object]:
        return [getattr(env.unwrapped, "batched", None) for env in self._envs]

    def get_data_ranges(self) -> list[tuple[str, str]]:
        if self._collect_data_ranges():
            self._grow(self.max_episodes)  # a factory may give each environment other data
        return self._collect_data_ranges()

    def _list_data_episode_counts(self) -> list[int | None]:
        methods = filter(None, (find_attribute(env, "count_data_episodes") for env in self._envs))
        return [method() for method in methods]

    def _collect_data_ranges(self) -> list[tuple[str, str]]:
        methods = filter(None, (find_attribute(env, "get_data_ranges") for env in self._envs))
        return sorted({data_range for method in methods for data_range in method()})

    def _grow(self, env_count: int) -> None:
        while self._make_env and len(self._envs) < env_count:
            self._envs.append(self._make_env())

    def _reset_envs(self, buffers: EpisodeBuffers, seeds: list[int]) -> None:
        self._grow(len(seeds))
        self._mask_methods = [find_attribute(env, "action_masks") for env in self._envs]
        for index, seed in enumerate(seeds):
            observation, info = self._envs[index].reset(seed=seed)
            write_nested(buffers.observations, index, observation)
            buffers.masks.set_mask(index, self._get_mask(index, info))

    def _step_envs(self, buffers: EpisodeBuffers, actions: NDArray[Any]) -> None:
        envs, observations, masks = self._envs, buffers.observations, buffers.masks
        is_array = isinstance(observations, np.ndarray)
        write = observations.__setitem__ if is_array else partial(write_nested, observations)
        for index in buffers.active_mask.nonzero()[0].tolist():
            observation, reward, terminated, truncated, info = envs[index].step(actions[index])
            buffers.rewards[index] = reward
            if terminated or truncated:
                buffers.active_mask[index] = False
                if buffers.truncated is not None and not terminated:
                    buffers.truncated[index] = True
                    write(index, observation)
                continue
            write(index, observation)
            if masks.allowed is not None or "action_mask" in info:
                masks.set_mask(index, self._get_mask(index, info))

    def _get_mask(self, index: int, info: dict[str, Any]) -> Any:
        mask, method = info.get("action_mask"), self._mask_methods[index]
        return method() if mask is None and method else mask
