"""The environments of a population's members, stepped as one batch."""

import copy
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from cptrl.envs.batched import BatchedEnv, Step, get_capabilities
from cptrl.policies.actor_critic import Policy

_PROBE_EPISODE_COUNT, _MAX_PROBE_STEPS = 7, 256


class MemberEnvs:
    """A batch of `members * episodes`, in which each member sees the noise that it would alone.

    Each member resets with its own generator. If `can_merge` is true, consecutive members that
    share an environment then take each step in one call. Otherwise each steps its own copy.
    """

    def __init__(self, envs: Sequence[BatchedEnv], policy: Policy) -> None:
        self.horizon, self.envs = envs[0].horizon, list(envs)
        self.group_sizes: list[int] = []
        for _, group in groupby(envs, id):
            size, start = len(list(group)), sum(self.group_sizes)
            is_merged = size == 1 or can_merge(envs[start], policy)
            self.group_sizes += [size] if is_merged else [1] * size
        self.group_starts = [sum(self.group_sizes[:i]) for i in range(len(self.group_sizes))]
        self.has_copies = False
        for start, size in zip(self.group_starts, self.group_sizes, strict=True):
            if any(env is envs[start] for env in envs[:start]):  # it may keep state in attributes
                self.envs[start : start + size] = [copy.deepcopy(envs[start])] * size
                self.has_copies = True

    def reset(self, episode_count: int, generators: Sequence[torch.Generator]) -> Step:
        steps = [env.reset(episode_count, x) for env, x in zip(self.envs, generators, strict=True)]
        if len(steps) == 1:
            return steps[0]
        bounds = zip(self.group_starts, self.group_sizes, strict=True)
        states = [_concatenate([x.state for x in steps[i : i + size]]) for i, size in bounds]
        return _concatenate_steps(steps, states)

    def step(self, state: Any, action: Tensor, generators: Sequence[torch.Generator]) -> Step:
        if len(self.envs) == 1:
            return self.envs[0].step(state, action, generators[0])
        actions = action.split([len(action) // len(self.envs) * x for x in self.group_sizes])
        steps = [
            self.envs[start].step(state[index], actions[index], generators[start])
            for index, start in enumerate(self.group_starts)
        ]
        return _concatenate_steps(steps, [step.state for step in steps])


def can_step_in_lockstep(env: BatchedEnv) -> bool:
    """Return whether several members can have episodes of `env` in progress at once."""
    capabilities = get_capabilities(env)
    if capabilities.has_expensive_steps or capabilities.max_episode_count:
        return False
    try:
        copy.deepcopy(env)
    except Exception:  # a user's environment may hold a lock, a socket or a simulator handle
        return False
    return True


@torch.no_grad()
def can_merge(env: BatchedEnv, policy: Policy) -> bool:
    """Return whether two batches with concatenated states step exactly as they do separately.

    That holds if all randomness is drawn in `reset`, as in a market, and the state holds
    only tensors with an episode axis.
    """
    head, device, count = policy.head, policy.device, _PROBE_EPISODE_COUNT
    *copies, merged_env = (copy.deepcopy(env) for _ in range(3))
    generators = [torch.Generator(device).manual_seed(seed) for seed in (0, 1, 0, 1, 2)]
    parameters = torch.zeros(head.parameter_count, 2 * count, dtype=torch.float32, device=device)
    try:
        steps = [x.reset(count, generators[i]) for i, x in enumerate(copies)]
        leaves = [x for x in tree_leaves(steps[0].state) if x is not None]
        if not all(isinstance(x, Tensor) and x.shape[:1] == (count,) for x in leaves):
            return False
        state = _concatenate([merged_env.reset(count, x).state for x in generators[2:4]])
        rng_state = generators[2].get_state()
        for _ in range(min(env.horizon, _MAX_PROBE_STEPS)):
            noise = parameters.new_empty(head.action_dim, 2 * count)
            noise.uniform_(generator=generators[4])
            mask = _concatenate_steps(steps, None).action_mask
            raw_actions = head.sample_actions(
                parameters, None if mask is None else mask.T != 0, noise
            )
            action = head.convert_actions(raw_actions)
            steps = [
                copies[i].step(steps[i].state, action.chunk(2)[i], generators[i]) for i in (0, 1)
            ]
            merged = merged_env.step(state, action, generators[2])
            if not generators[2].get_state().equal(rng_state):
                return False
            state = merged.state
            torch.testing.assert_close(merged[1:5], _concatenate_steps(steps, None)[1:5])
    except Exception:  # whatever the cause, separate steps are correct
        return False
    return True


def list_attributes(envs: Iterable[BatchedEnv]) -> list[tuple[str, object]]:
    """Return a snapshot that differs after an assignment to a tensor environment's attribute."""
    distinct = {id(x): x for x in envs if not get_capabilities(x).has_expensive_steps}.values()
    objects = [
        x for env in distinct for x in (env.modules() if isinstance(env, nn.Module) else [env])
    ]
    attributes = [getattr(x, "__dict__", {}) for x in objects]
    attributes += [x._buffers for x in objects if isinstance(x, nn.Module)]
    return [
        (
            name,
            value
            if isinstance(value, int | float | str)
            else len(value)
            if isinstance(value, list)
            else id(value),
        )
        for mapping in attributes
        for name, value in mapping.items()
    ]


def _concatenate(trees: Sequence[Any]) -> Any:
    """Concatenate the tensors in `trees` along the episode axis."""
    if len(trees) == 1:
        return trees[0]
    return tree_map(lambda *leaves: None if leaves[0] is None else torch.cat(leaves), *trees)


def _concatenate_steps(steps: Sequence[Step], state: Any) -> Step:
    if len(steps) == 1:
        return Step(state, *steps[0][1:])
    observation, reward = (_concatenate([step[index] for step in steps]) for index in (1, 2))
    done = action_mask = None
    if any(step.done is not None for step in steps):
        done = torch.cat([_get_done(step) for step in steps])
    if masks := [step.action_mask for step in steps if step.action_mask is not None]:
        action_mask = torch.cat([_get_action_mask(step, masks[0]) for step in steps])
    return Step(state, observation, reward, done, action_mask)


def _get_done(step: Step) -> Tensor:
    assert step.reward is not None
    return torch.zeros_like(step.reward, dtype=torch.bool) if step.done is None else step.done


def _get_action_mask(step: Step, example: Tensor) -> Tensor:
    if step.action_mask is not None:
        return step.action_mask
    return example.new_ones(len(example if step.reward is None else step.reward), example.shape[1])
