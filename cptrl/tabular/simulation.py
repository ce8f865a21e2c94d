"""Trajectory simulation for a planned or learned tabular policy."""

from typing import Any

import pandas as pd
import torch
from torch import Tensor

from cptrl.envs.batched import get_capabilities
from cptrl.envs.finite.tables import are_distributions
from cptrl.errors import InputError
from cptrl.tabular.nested.solver import Solution
from cptrl.tabular.q_learning.learner import QLearning
from cptrl.tabular.q_learning.policy import compute_action_probabilities
from cptrl.tabular.q_learning.sampler import BehaviorPolicy, TransitionSampler
from cptrl.utils.devices import check_memory
from cptrl.utils.seeds import spawn_seeds
from cptrl.utils.tensors import Numbers, as_float_tensor
from cptrl.utils.validation import validate_integer

COLUMNS = ("episode", "time", "state", "action", "reward", "next_state", "terminated")
BYTES_PER_ROW, MEMORY_ADVICE = 300, "Lower episodes or horizon."


@torch.no_grad()
def simulate(
    env: Any,
    agent: Solution | QLearning | Numbers,
    episodes: int = 1000,
    *,
    beta: float | None = None,
    horizon: int | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """Roll out a tabular policy and return its transitions.

    Under a stationary policy, an episode of a FiniteMDP ends after one step in an absorbing state.

    Args:
        env: Any environment that `QLearning` accepts.
        agent: A `Solution`, a `QLearning`, or action probabilities of shape `[states, actions]`
            or `[time, states, actions]`.
        episodes: Number of episodes.
        beta: Inverse temperature of softmax(β Q). By default a `Solution` is greedy, and a
            `QLearning` uses its own setting.
        horizon: Time limit in steps.
        seed: Seed of the actions and the environment.

    Returns:
        One row per step, with undiscounted rewards, as `FiniteMDP.from_transitions` accepts.
    """
    validate_integer("episodes", episodes, 1)
    check_memory(episodes * BYTES_PER_ROW, "cpu", MEMORY_ADVICE)
    table = _get_policy_table(agent, beta)
    sampler = TransitionSampler(env, horizon, table.device)
    state_count, mdp = sampler.state_count, sampler.mdp
    shape = [sampler.env.horizon, state_count, sampler.action_count]
    if list((table[: shape[0]] if table.ndim > 2 else table).shape) not in (shape, shape[1:]):
        raise InputError(f"agent must have shape {shape[1:]} or {shape}, got {list(table.shape)}.")
    if not are_distributions(table).all():
        raise InputError("The probabilities of agent must be non-negative and sum to 1.")
    table = table.clone() if mdp is None else table * mdp.available
    generator = torch.Generator(table.device).manual_seed(spawn_seeds(seed).acting)
    policy = BehaviorPolicy(table, generator, None)
    batch_size = get_capabilities(sampler.env).max_episode_count or episodes
    records, row_count = [], 0
    for offset in range(0, episodes, batch_size):
        active = table.new_ones(min(batch_size, episodes - offset), dtype=torch.bool)
        for time, batch in enumerate(sampler.sample_transitions(len(active), policy)):
            states, next_states = batch.rows % state_count, batch.next_rows % state_count
            keys = batch.env_indices + offset, torch.full_like(states, time)
            fields = *keys, states, batch.actions, batch.rewards, next_states, batch.terminated
            records.append([field[active[batch.env_indices]] for field in fields])
            row_count += len(records[-1][0])
            check_memory(row_count * BYTES_PER_ROW, "cpu", MEMORY_ADVICE)
            active[batch.done_indices] = False
            if not active.any():
                break
    columns = (torch.cat(chunks).numpy(force=True) for chunks in zip(*records, strict=True))
    frame = pd.DataFrame(dict(zip(COLUMNS, columns, strict=True)))
    return frame.sort_values("episode", kind="stable", ignore_index=True)


def _get_policy_table(agent: Solution | QLearning | Numbers, beta: float | None) -> Tensor:
    if isinstance(agent, QLearning):
        return compute_action_probabilities(agent.q, agent.settings.beta if beta is None else beta)
    if isinstance(agent, Solution):
        if agent.bellman.batch_shape:
            raise InputError("agent must be unbatched. Pass solution.policy(beta)[i] for each i.")
        return agent.policy(beta)
    if beta is not None:
        raise InputError("beta applies to a Solution or a QLearning, not to a probability table.")
    try:
        return as_float_tensor(agent).double()
    except (TypeError, ValueError):
        raise InputError("agent must be a Solution, a QLearning or a probability table.") from None
