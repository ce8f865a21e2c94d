"""Adapter over a `VectorEnv`: one episode per sub-environment, in any autoreset mode."""

import copy
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray

from cptrl.envs.from_gymnasium.action_masks import ActionMasks
from cptrl.envs.from_gymnasium.base import GymnasiumAdapter
from cptrl.envs.from_gymnasium.episode_buffers import EpisodeBuffers, write_nested
from cptrl.errors import InputError

_MAX_FLUSH_ATTEMPTS = 1000


class VectorEnvAdapter(GymnasiumAdapter):
    """A `VectorEnv` as a `BatchedEnv`.

    No autoreset mode pauses a finished sub-environment, so it is stepped and its output ignored.

    Args:
        env: The vector environment, used without copying.
        horizon: The maximum number of steps in an episode.
        owns_envs: Whether `close` closes `env`.
    """

    def __init__(self, env: VectorEnv, horizon: int, owns_envs: bool) -> None:
        env_count = env.num_envs
        if isinstance(env, VectorWrapper):
            _validate_single_spaces(env)
        super().__init__(env.single_observation_space, env.single_action_space, horizon, env_count)
        self._env, self._owns_envs = env, owns_envs
        self._mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._get_masks = getattr(env.unwrapped, "action_masks", None)
        if all_sub_envs_have(env, "action_masks"):
            self._get_masks = partial(call_sub_envs, env, "action_masks")
        self._masks = ActionMasks(self.action_space, env_count)
        space = copy.deepcopy(self.action_space)
        space.seed(0)
        self._default_actions = np.stack([space.sample()] * env_count)

    def close(self) -> None:
        if self._owns_envs:
            self._env.close()

    def list_batched_envs(self) -> list[object]:
        has_batched = all_sub_envs_have(self._env, "batched")
        # `get_attr` would call a module.
        return call_sub_envs(self._env, "get_wrapper_attr", "batched") if has_batched else []

    def get_data_ranges(self) -> list[tuple[str, str]]:
        if not all_sub_envs_have(self._env, "get_data_ranges"):
            return getattr(self._env.unwrapped, "get_data_ranges", list)()
        return sorted(set().union(*call_sub_envs(self._env, "get_data_ranges")))

    def _list_data_episode_counts(self) -> list[int | None]:
        name = "count_data_episodes"
        return call_sub_envs(self._env, name) if all_sub_envs_have(self._env, name) else []

    def _reset_envs(self, buffers: EpisodeBuffers, seeds: list[int]) -> None:
        padding = [0] * (self.max_episodes - len(seeds))
        seed = seeds + padding if _has_sub_envs(self._env) else seeds[0]
        self._flush_pending_resets(seed)
        self._write_active(buffers, self._reset(seed))

    def _step_envs(self, buffers: EpisodeBuffers, actions: NDArray[Any]) -> None:
        active = buffers.active_mask.nonzero()[0]
        padded_actions = self._get_padding_actions()
        padded_actions[active] = actions[active]
        observations, rewards, terminated, truncated, info = self._env.step(padded_actions)
        terminated = np.asarray(terminated, dtype=bool)
        done = terminated | np.asarray(truncated, dtype=bool)
        buffers.rewards[active] = np.asarray(rewards)[active]
        buffers.active_mask[active] = ~done[active]
        self._read_masks(info)
        self._write_active(buffers, observations)
        if buffers.truncated is not None:
            indices = active[(done & ~terminated)[active]]
            buffers.truncated[indices] = True
            write_nested(buffers.observations, indices, observations, is_batched=True)
            for index in indices.tolist() if self._mode is AutoresetMode.SAME_STEP else ():
                write_nested(buffers.observations, index, _get_info_value(info, "final_obs", index))
        if self._mode is AutoresetMode.DISABLED and done.any():
            self._read_masks(self._env.reset(options={"reset_mask": done})[1], reset_mask=done)

    def _reset(self, seed: Any) -> Any:
        observations, info = self._env.reset(seed=seed)
        self._read_masks(info)
        return observations

    def _write_active(self, buffers: EpisodeBuffers, observations: Any) -> None:
        active_indices = buffers.active_mask.nonzero()[0]
        write_nested(buffers.observations, active_indices, observations, is_batched=True)
        if self._masks.allowed is not None:
            for index in active_indices.tolist():
                buffers.masks.set_mask(index, self._masks.allowed[index])

    def _read_masks(self, info: Any, reset_mask: NDArray[np.bool_] | None = None) -> None:
        infos = info if isinstance(info, list) else [info]
        masks: Any = [None] * self.max_episodes
        if any("action_mask" in entry for entry in infos):
            masks = [_get_info_value(info, "action_mask", i) for i in range(self.max_episodes)]
        elif self._get_masks:
            masks = self._get_masks()
        elif self._masks.allowed is None:
            return
        for index, mask in enumerate(masks):
            if reset_mask is None or reset_mask[index]:
                self._masks.set_mask(index, mask)

    def _get_padding_actions(self) -> NDArray[Any]:
        """Return valid actions for inactive sub-environments, which may raise on masked ones."""
        actions = self._default_actions.copy()
        if self._masks.allowed is not None:
            actions.flat = self._masks.get_first_allowed_actions()
        return actions

    def _flush_pending_resets(self, seed: Any) -> None:
        """Without shared memory, a pending autoreset survives `reset` and consumes a step."""
        base_env = self._env.unwrapped
        uses_pipes = isinstance(base_env, AsyncVectorEnv) and not base_env.shared_memory
        if not (uses_pipes and self._mode is AutoresetMode.NEXT_STEP):
            return
        for attempt in range(1, _MAX_FLUSH_ATTEMPTS):
            self._reset([value + attempt for value in seed])
            _, _, terminated, truncated, _ = self._env.step(self._get_padding_actions())
            if not np.logical_or(terminated, truncated).any():
                return
        raise InputError("Cannot reset this AsyncVectorEnv. Create it with shared_memory=True.")


def _validate_single_spaces(env: VectorEnv) -> None:
    """Buffers follow the single spaces, and NumPy would silently broadcast a narrower array."""
    for name in ("observation_space", "action_space"):
        space, single_space = getattr(env, name), getattr(env, f"single_{name}")
        if batch_space(single_space, env.num_envs).shape != space.shape:
            raise InputError(
                f"{env} has {name} of shape {space.shape}, but single_{name} of shape"
                f" {single_space.shape}. Pass single_{name} to the wrapper that changes it."
            )


def _get_info_value(info: Any, key: str, index: int) -> Any:
    """Return one sub-environment's entry of a vector `info`, or None if it has none."""
    if isinstance(info, list):  # from `DictInfoToList`
        return info[index].get(key)
    is_present = key in info and (f"_{key}" not in info or info[f"_{key}"][index])
    return info[key][index] if is_present else None


def call_sub_envs(env: Any, name: str, *arguments: object) -> list[Any]:
    """Call the method `name`, or read that attribute, in each sub-environment of `env`."""
    return list(env.unwrapped.call(name, *arguments))


def all_sub_envs_have(env: VectorEnv, name: str) -> bool:
    """Return whether `env` is a sync or async vector whose environments all have `name`."""
    return _has_sub_envs(env) and all(call_sub_envs(env, "has_wrapper_attr", name))


def _has_sub_envs(env: VectorEnv) -> bool:
    return isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
