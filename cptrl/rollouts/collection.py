"""The rollout loop: one whole episode from each copy of the environment."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cptrl.envs.batched import BatchedEnv, Step, get_capabilities
from cptrl.errors import InputError
from cptrl.policies.actor_critic import Policy, PolicyOutput
from cptrl.rollouts.backend import RolloutBackend
from cptrl.rollouts.batch import RolloutBatch, mask_inactive
from cptrl.rollouts.member_envs import MemberEnvs
from cptrl.rollouts.noise import ActionNoise

_NOISE_BLOCK_STEPS = 128  # bounds the cost of a long horizon that episodes do not reach


class RolloutState(NamedTuple):
    """What one step passes to the next. Tensors are `[members, ..., episodes]`."""

    env_state: Any
    inputs: Tensor
    cumulative_reward: Tensor
    active_mask: Tensor | None
    action_mask: Tensor | None


def step_rollout(
    envs: MemberEnvs,
    generators: Sequence[torch.Generator],
    policy: Policy,
    state: RolloutState,
    action_parameters: Tensor,
    noise: Tensor | None,
    next_time: int | Tensor | None,
) -> tuple[RolloutState, Tensor, Tensor]:
    """Sample actions, step the environment and encode the next inputs, without reading the device.

    This is the unit that `torch.compile` fuses. `next_time` is None at the last step.

    Returns:
        The next state, the raw actions and the rewards.
    """
    shape, active_mask = state.cumulative_reward.shape, state.active_mask
    raw_actions = policy.head.sample_actions(action_parameters, state.action_mask, noise)
    step = envs.step(state.env_state, policy.head.convert_actions(raw_actions), generators)
    if not isinstance(step, Step) or step.reward is None or step.reward.shape != (shape.numel(),):
        raise InputError(f"The environment must return a Step with a reward of shape [{shape[1]}].")
    # Copied, like the action mask, because an environment may overwrite its own buffers.
    reward = step.reward.view(shape)
    reward = reward.clone() if active_mask is None else mask_inactive(reward, active_mask)
    if step.done is not None:
        not_done = step.done.logical_not().view(shape)
        active_mask = not_done if active_mask is None else active_mask & not_done
    if next_time is None:
        # Not `_replace`, which torch 2.11 compiles into a tuple of the wrong length.
        final_state = RolloutState(None, state.inputs, state.cumulative_reward, active_mask, None)
        return final_state, raw_actions, reward
    next_state = _encode_step(
        policy, step, next_time, state.cumulative_reward + reward, active_mask
    )
    return next_state, raw_actions, reward


def collect_rollouts(
    envs: MemberEnvs,
    generators: Sequence[torch.Generator],
    backend: RolloutBackend,
    episode_count: int,
    noise: ActionNoise | None,
    *,
    keep_activations: bool = False,
    keep_inputs: bool = True,
    stop_early: bool = True,
    step_function: Callable[..., tuple[RolloutState, Tensor, Tensor]] = step_rollout,
) -> RolloutBatch:
    """Roll out `episode_count` episodes for each member.

    Args:
        envs: Each member's environment.
        generators: Each member's source of environment noise.
        backend: Runs the members' networks.
        episode_count: Episodes a member.
        noise: The action noise, or None to take the mode of each distribution.
        keep_activations: Record what `backend.backpropagate` needs.
        keep_inputs: If false, keep only their sum over features, which still shows a NaN.
        stop_early: Stop once every episode is done. That reads the device on every step.
        step_function: `step_rollout`, or its compiled form.
    """
    policy, horizon = backend.policies[0], envs.horizon
    with torch.no_grad():
        state = _reset_rollout(envs, generators, policy, episode_count)
        backend.start_rollout(horizon if keep_activations else 1, episode_count)
    transitions = []
    with torch.inference_mode():
        for time in range(horizon):
            if not (offset := time % _NOISE_BLOCK_STEPS):
                block = range(time, min(time + _NOISE_BLOCK_STEPS, horizon))
                times: Sequence[int | Tensor] = range(time + 1, block.stop + 1)
                if step_function is not step_rollout:  # an int would be compiled in as a constant
                    times = torch.arange(time + 1, block.stop + 1, device=policy.device).unbind()
                uniforms = noise and noise.generate(block, policy.head.action_dim, episode_count)
            previous, readout = state, backend.forward_step(state.inputs)
            state, raw_actions, reward = step_function(
                *(envs, generators, policy, state, readout[:, :-1]),
                None if uniforms is None else uniforms[offset],
                times[offset] if time + 1 < horizon else None,
            )
            inputs = previous.inputs if keep_inputs else previous.inputs.sum(1, keepdim=True)
            masks = previous.active_mask, previous.action_mask
            transitions.append((inputs, readout, raw_actions, reward, *masks))
            if stop_early and state.active_mask is not None and not state.active_mask.any():
                break
    *fields, active_masks, action_masks = zip(*transitions, strict=True)
    inputs, readout, raw_actions, rewards = map(torch.stack, fields)
    active_mask = _stack_masks(active_masks, state.active_mask)
    action_mask = _stack_masks(action_masks, None)
    for member in backend.policies if action_mask is not None else ():
        member.uses_action_masks = True
    output = PolicyOutput.unpack(readout)
    return RolloutBatch(inputs, *output, raw_actions, rewards, active_mask, action_mask)


def split_batch_sizes(env: BatchedEnv, episode_count: int, limit: int | None = None) -> list[int]:
    """Split `episode_count` into batches within `limit` and the environment's `max_episodes`."""
    size = min(get_capabilities(env).max_episode_count or episode_count, limit or episode_count)
    return [min(size, episode_count - start) for start in range(0, episode_count, size)]


def _reset_rollout(
    envs: MemberEnvs, generators: Sequence[torch.Generator], policy: Policy, episode_count: int
) -> RolloutState:
    step = envs.reset(episode_count, generators)
    zeros = torch.zeros(len(generators), episode_count, dtype=torch.float32, device=policy.device)
    try:
        return _encode_step(policy, step, 0, zeros, None)
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        expected = f"a Step with {episode_count} observations from {policy.observation_space}"
        raise InputError(f"The environment's reset must return {expected}: {error}") from error


def _encode_step(
    policy: Policy,
    step: Step,
    time: int | Tensor,
    cumulative_reward: Tensor,
    active_mask: Tensor | None,
) -> RolloutState:
    shape, action_mask = cumulative_reward.shape, step.action_mask
    inputs = policy.build_inputs(step.observation, time, cumulative_reward.view(-1))
    inputs = mask_inactive(inputs.view(policy.input_size, *shape), active_mask).transpose(0, 1)
    if action_mask is not None:
        action_mask = action_mask.unflatten(0, shape).mT != 0
    return RolloutState(step.state, inputs, cumulative_reward, active_mask, action_mask)


def _stack_masks(masks: Sequence[Tensor | None], example: Tensor | None) -> Tensor | None:
    """Stack masks over time, where None means all true."""
    example = next((mask for mask in masks if mask is not None), example)
    if example is None:
        return None
    all_true = torch.ones_like(example)
    return torch.stack([all_true if mask is None else mask for mask in masks])
