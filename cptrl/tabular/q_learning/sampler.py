"""Sampling of transitions from a discrete environment, as table indices.

A row is a state index, or `time * state_count + state` if the table is time-dependent.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from gymnasium.spaces import Discrete
from torch import Tensor

from cptrl.envs.batched import BatchedEnv
from cptrl.envs.finite.mdp import FiniteMDP, sample_from_rows
from cptrl.envs.from_gymnasium.base import GymnasiumAdapter
from cptrl.envs.from_gymnasium.episode_buffers import EpisodeBuffers
from cptrl.envs.from_gymnasium.factory import prepare_env
from cptrl.envs.from_gymnasium.horizon import MissingHorizonError
from cptrl.envs.time_limit import BatchedTimeLimit
from cptrl.errors import InputError
from cptrl.tabular.q_learning.space_indexing import count_states, to_state_indices
from cptrl.utils.devices import check_memory

DEFAULT_HORIZON = 200
BYTES_PER_TIME_STEP = 32
type Transform = Callable[[Tensor], Tensor]


class BehaviorPolicy:
    """The policy that a `TransitionSampler` follows.

    Args:
        table: `[states, actions]` or `[time, states, actions]`. Masks are written to it in place.
        generator: Source of the actions' and the environment's randomness.
        from_q: If `table` holds Q values and not probabilities, the map from its rows to those.
    """

    def __init__(self, table: Tensor, generator: torch.Generator, from_q: Transform | None) -> None:
        self.table, self.is_time_dependent = table.flatten(0, -2), table.ndim > 2
        self.state_count, self.generator, self.from_q = table.shape[-2], generator, from_q
        self._masks = torch.full_like(self.table, -1, dtype=torch.int8)  # -1 until observed

    def sample_actions(self, rows: Tensor) -> Tensor:
        """Sample a zero-based action for each index in `rows`."""
        table = self.table
        if not self.from_q and len(states := rows[table[rows].sum(-1) == 0] % self.state_count):
            raise InputError(f"In state {states[0]} the policy allows no available action.")
        if len(table) > len(rows):  # transform the smaller of the table and the selected rows
            table, rows = table[rows], torch.arange(len(rows), device=rows.device)
        cumulative = (self.from_q(table) if self.from_q else table).cumsum(-1)
        flat_indices = sample_from_rows(cumulative / cumulative[:, -1:], rows, self.generator)
        return flat_indices.sub_(rows, alpha=table.shape[-1])

    def apply_mask(self, rows: Tensor, action_mask: Tensor) -> None:
        """Exclude the actions that `action_mask`, `[rows, actions]`, forbids."""
        recorded = self._masks[rows]
        self._masks[rows] = recorded.where(recorded >= 0, action_mask.to(recorded))
        if len(states := rows[(self._masks[rows] != action_mask).any(-1)] % self.state_count):
            raise InputError(
                f"The action mask must depend only on the observation, but state {states[0]} has"
                " had two. Add what it depends on to the observation, or use CPTPG."
            )
        self.table[rows] = self.table[rows].where(action_mask, -torch.inf if self.from_q else 0.0)


class TransitionBatch(NamedTuple):
    """One step of each active environment."""

    env_indices: Tensor
    rows: Tensor
    actions: Tensor
    rewards: Tensor
    """Undiscounted."""
    next_rows: Tensor
    terminated: Tensor
    """False for a truncation. With a time-dependent table, the horizon is a termination."""
    done_indices: Tensor
    """The environments whose episode ended at this step."""
    returns: Tensor
    """The returns of those episodes."""


class TransitionSampler:
    """Steps any discrete environment on `device`, with a default time limit of 200 steps."""

    def __init__(self, env: Any, horizon: int | None, device: torch.device) -> None:
        try:
            self.env: BatchedEnv = prepare_env(env, horizon, device)
        except MissingHorizonError:
            self.env = prepare_env(env, DEFAULT_HORIZON, device)
        unwrapped: object = self.env
        while isinstance(unwrapped, BatchedTimeLimit):
            unwrapped = unwrapped.env
        # Inside a Gymnasium wrapper, a FiniteMDP returns rewards that are already discounted.
        inner_envs = (
            unwrapped.list_batched_envs() if isinstance(unwrapped, GymnasiumAdapter) else []
        )
        if any(isinstance(inner, FiniteMDP) and inner.discount < 1 for inner in inner_envs):
            raise InputError("Pass a discounted FiniteMDP directly, without Gymnasium wrappers.")
        self.mdp = unwrapped if isinstance(unwrapped, FiniteMDP) else None
        if not isinstance(space := self.env.action_space, Discrete):
            raise InputError(f"Tabular methods require Discrete actions, got {space}. Use CPTPG.")
        self.state_count, self.action_count = count_states(self.env.observation_space), int(space.n)
        self._action_offset = int(space.start)
        self.active_episodes: dict[str, Tensor] = {}
        """A FiniteMDP's unfinished episodes, which the next `sample_transitions` resumes."""
        self.is_mid_batch = False
        """Whether another kind of environment has unfinished episodes, which cannot be saved."""

    def sample_transitions(
        self, env_count: int, policy: BehaviorPolicy
    ) -> Iterator[TransitionBatch]:
        """Yield the steps of `env_count` parallel environments indefinitely.

        Action masks are applied to `policy` before any transition into their state is yielded.
        For a FiniteMDP the caller applies `mdp.available` instead.
        """
        self.is_mid_batch = False
        if self.mdp is not None:
            yield from self._sample_mdp(self.mdp, env_count, policy)
        while True:
            yield from self._sample_episodes(env_count, policy)

    def _sample_mdp(
        self, mdp: FiniteMDP, env_count: int, policy: BehaviorPolicy
    ) -> Iterator[TransitionBatch]:
        """Reset each environment as soon as its episode ends, so that the batch is always full.

        With a stationary table, an episode also ends after one step in an absorbing state.
        """
        generator, has_time = policy.generator, policy.is_time_dependent
        horizon, absorbing = self.env.horizon, mdp.absorbing() & (not has_time)
        check_memory(horizon * BYTES_PER_TIME_STEP, generator.device, "Lower horizon.")
        discounts = mdp.discount ** torch.arange(horizon, device=generator.device).double()
        tail_discounts = discounts.flip(0).cumsum(0).flip(0) - discounts
        if not (episodes := self.active_episodes):
            states = mdp.reset(env_count, generator).observation
            totals = mdp.start.new_zeros(env_count)
            episodes |= {"states": states, "times": torch.zeros_like(states), "totals": totals}
        states, times, totals = (episodes[key] for key in ("states", "times", "totals"))
        indices = torch.arange(env_count, device=states.device)
        while True:
            rows = torch.add(states, times, alpha=self.state_count) if has_time else states
            actions = policy.sample_actions(rows)
            next_states, rewards = mdp.sample(states, actions, generator)
            totals.addcmul_(rewards, discounts.index_select(0, times))
            terminated, is_last = mdp.terminal.index_select(0, next_states), times == horizon - 1
            absorbed = absorbing.index_select(0, states)
            (done,) = (terminated | is_last | absorbed).nonzero(as_tuple=True)
            returns = totals[done] + rewards[done] * absorbed[done] * tail_discounts[times[done]]
            times += 1
            states = next_rows = next_states
            if has_time:
                next_rows, terminated = states + times % horizon * mdp.states, terminated | is_last
            if len(done):
                states = states.index_copy(0, done, mdp.reset(len(done), generator).observation)
                times[done], totals[done] = 0, 0
            episodes["states"] = states
            yield TransitionBatch(
                indices, rows, actions, rewards, next_rows, terminated, done, returns
            )

    def _sample_episodes(self, env_count: int, policy: BehaviorPolicy) -> Iterator[TransitionBatch]:
        """Run exactly one episode in each environment."""
        step = self.env.reset(env_count, policy.generator)
        if isinstance(step.state, EpisodeBuffers):
            step.state.enable_truncation_tracking()
        active = torch.arange(env_count, device=policy.generator.device)
        all_false, all_actions = torch.zeros_like(active).bool(), torch.zeros_like(active)
        rows, totals = self._index_states(step.observation, active, all_false), all_false.double()
        if step.action_mask is not None:
            policy.apply_mask(rows, step.action_mask)
        for time in range(1, self.env.horizon + 1):
            all_actions[active] = actions = policy.sample_actions(rows)
            step = self.env.step(step.state, all_actions + self._action_offset, policy.generator)
            assert step.reward is not None
            totals += step.reward
            done = (all_false if step.done is None else step.done)[active]
            truncated = (all_false if step.truncated is None else step.truncated)[active]
            is_last = time == self.env.horizon
            terminated = done & ~truncated | (policy.is_time_dependent and is_last)
            next_rows = self._index_states(step.observation, active, terminated)
            next_rows += policy.is_time_dependent * time % self.env.horizon * self.state_count
            continues = ~(done | is_last)
            if step.action_mask is not None:
                policy.apply_mask(next_rows[continues], step.action_mask[active[continues]])
            rewards, done = step.reward[active].double(), active[~continues]
            if not rewards.isfinite().all():
                raise InputError("The environment returned a reward that is NaN or infinite.")
            self.is_mid_batch = len(done) < len(active)
            yield TransitionBatch(
                active, rows, actions, rewards, next_rows, terminated, done, totals[done]
            )
            active, rows = active[continues], next_rows[continues]
            if not self.is_mid_batch:
                return

    def _index_states(self, observations: Any, active: Tensor, terminated: Tensor) -> Tensor:
        space = self.env.observation_space
        states = to_state_indices(space, observations, active.device)[active]
        if ((states < 0) & ~terminated).any():
            raise InputError(f"The environment returned an observation outside {space}.")
        return states.clamp(min=0)
