"""A lower estimate of the memory that a training batch needs."""

import torch

from cptrl.envs.batched import BatchedEnv
from cptrl.envs.time_limit import BatchedTimeLimit
from cptrl.policies.actor_critic import Policy
from cptrl.rollouts.sampling import sample_returns
from cptrl.utils.devices import check_memory, get_memory_capacity

_ADVANTAGE_FLOATS_PER_STEP = 24  # besides the network's inputs and outputs
_ACTIVATIONS_PER_FEATURE = 5
_OVERHEAD_BYTES_PER_STEP = 3000  # the tensor objects themselves, however few the episodes
_PROBE_EPISODE_COUNT, _MAX_PROBE_STEPS = 8, 5000


def check_batch_memory(
    env: BatchedEnv, policy: Policy, episode_count: int, chunk_steps: int
) -> None:
    """Raise if a batch cannot fit. If only full-horizon episodes would not, measure the lengths."""
    capacity, head = get_memory_capacity(policy.device), policy.head
    floats_per_step = 2 * (policy.input_size + head.parameter_count) + _ADVANTAGE_FLOATS_PER_STEP
    activation_count = policy.input_size + _ACTIVATIONS_PER_FEATURE * policy.readout.in_features

    def estimate_bytes(step_count: int, chunk_steps: int = chunk_steps) -> int:
        stored = episode_count * (step_count * floats_per_step + env.horizon * head.action_dim)
        recorded = max(min(chunk_steps, episode_count * step_count), step_count, 2 * episode_count)
        return 4 * (stored + recorded * activation_count) + _OVERHEAD_BYTES_PER_STEP * step_count

    step_count = env.horizon
    if estimate_bytes(1) <= capacity < estimate_bytes(step_count):
        probe_env = BatchedTimeLimit(env, min(step_count, _MAX_PROBE_STEPS))
        generator = torch.Generator(policy.device).manual_seed(0)
        _, lengths = sample_returns(probe_env, policy, _PROBE_EPISODE_COUNT, generator)
        step_count = int(lengths.max()) if lengths.min() < probe_env.horizon else step_count
    advice = f"Lower batch_episodes ({episode_count:,}) or the horizon ({env.horizon:,})."
    if estimate_bytes(step_count, 1) <= capacity:
        advice = f"Lower chunk_steps ({chunk_steps:,})."
    check_memory(estimate_bytes(step_count), policy.device, advice)
