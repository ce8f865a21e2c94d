"""Weighted transitions, and their conversion to the tables of a `FiniteMDP`."""

import warnings
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from cptrl.envs.finite.graph import compute_distances
from cptrl.envs.finite.tables import Tables, pack_outcomes
from cptrl.envs.from_gymnasium.factory import make_registered_env
from cptrl.envs.wrappers import list_wrappers
from cptrl.errors import InputError

MAX_OUTCOMES = 30_000_000
# Classes whose `step` changes neither the transitions nor the rewards.
_PASSIVE_WRAPPERS = (
    *("Wrapper", "ObservationWrapper", "TimeLimit", "OrderEnforcing", "PassiveEnvChecker"),
    *("Autoreset", "RecordEpisodeStatistics", "Monitor"),
    *("HumanRendering", "RecordVideo", "RenderCollection"),
)


class Transitions(NamedTuple):
    """Parallel CPU tensors, each `[transitions]`."""

    states: Tensor
    actions: Tensor
    next_states: Tensor
    rewards: Tensor
    terminated: Tensor
    weights: Tensor
    """A count or a probability."""

    def merge_duplicates(self) -> "Transitions":
        """Sort by state and action, and merge duplicates by summing their weights."""
        keys = [column.numpy() for column in self[:-1]]
        order = np.lexsort(keys[::-1])
        is_new_group = np.any([key[order[1:]] != key[order[:-1]] for key in keys], axis=0)
        group_starts = np.flatnonzero(np.r_[True, is_new_group])
        weights = np.add.reduceat(self.weights.numpy()[order], group_starts)
        columns = *(key[order[group_starts]] for key in keys), weights
        return Transitions._make(map(torch.from_numpy, columns))

    def build_tables(self, state_count: int, action_count: int) -> Tables:
        """Return the probabilities, next states and rewards, `[states, actions, outcomes]`."""
        states, actions, next_states, rewards, _, weights = self.merge_duplicates()
        advice = "Round the rewards, and number states and actions from 0."
        _, counts = (states * action_count + actions).unique_consecutive(return_counts=True)
        if (entry_count := state_count * action_count * int(counts.max())) > MAX_OUTCOMES:
            raise InputError(f"{entry_count:,} table entries exceed {MAX_OUTCOMES:,}. {advice}")
        shape, columns = (state_count, action_count), (weights, next_states, rewards)
        weights, next_states, rewards = pack_outcomes(shape, states, actions, columns, advice)
        return weights / weights.sum(-1, keepdim=True).clamp(min=1e-300), next_states, rewards


def build_mdp_tables(transitions: Transitions, start: Tensor) -> tuple[Tables, Tensor, Tensor]:
    """Return a `FiniteMDP`'s tables, start distribution and terminal mask.

    If a state is terminal in only some transitions, terminations go to an extra, last state.

    Args:
        transitions: Observed or enumerated transitions.
        start: The unnormalised weight of each initial state, `[states]`.
    """
    states, actions, next_states, _, terminated, _ = transitions
    distances, _ = compute_distances(states[~terminated], next_states[~terminated], start)
    reachable, terminal = distances.isfinite(), states.bincount(minlength=len(start)) == 0
    if terminated.any() and len(unlogged_states := (terminal & reachable).nonzero()):
        warnings.warn(
            f"No action was logged in {len(unlogged_states)} reachable non-terminal states, such"
            f" as state {int(unlogged_states[0])}. They are treated as terminal, with value 0.",
            stacklevel=3,
        )
    if reachable[next_states[terminated]].any():
        next_states = next_states.masked_fill(terminated, len(start))
        start, terminal = pad(start, (0, 1)), pad(terminal, (0, 1))
    terminal[next_states[terminated]] = True
    transitions = transitions._replace(next_states=next_states)
    return (
        transitions.build_tables(len(start), int(actions.max()) + 1),
        start / start.sum(),
        terminal,
    )


def read_toy_text_transitions(env: Any) -> tuple[Transitions, Tensor]:
    """Return the transitions and the start distribution of a toy-text `env` or id."""
    gym_env = make_registered_env(env) if isinstance(env, str) else env
    base_env: Any = gym_env.unwrapped if isinstance(gym_env, gymnasium.Env) else None
    try:
        rows = [
            (state, action, next_state, reward, terminated, probability)
            for state, actions in base_env.P.items()
            for action, outcomes in actions.items()
            for probability, next_state, reward, terminated in outcomes
            if probability
        ]
        start = torch.tensor(base_env.initial_state_distrib, dtype=torch.float64, device="cpu")
    except (AttributeError, TypeError, ValueError):
        raise InputError(
            f"{env} has no P and initial_state_distrib, unlike FrozenLake and Taxi. Log its steps"
            " for FiniteMDP.from_transitions, or use QLearning."
        ) from None
    for wrapper in list_wrappers(gym_env)[:-1]:
        if type(wrapper).step.__qualname__.removesuffix(".step") not in _PASSIVE_WRAPPERS:
            raise InputError(
                f"The table P does not include the effect of {type(wrapper).__name__}. Pass"
                " env.unwrapped to ignore it, or log steps for FiniteMDP.from_transitions."
            )
    if getattr(base_env, "fickle_passenger", False):
        raise InputError("Taxi's table P does not model fickle_passenger=True. Use QLearning.")
    columns = torch.tensor(rows, dtype=torch.float64, device="cpu").T.contiguous()
    indices, (rewards, terminated, probabilities) = columns[:3].long(), columns[3:]
    if (indices < 0).any() or indices[::2].max() >= len(start):
        raise InputError(f"The table P of {env} contains a state outside 0 to {len(start) - 1}.")
    pairs, index = indices[:2].unique(dim=1, return_inverse=True)
    for state, action in pairs.T[(index.bincount(probabilities) - 1).abs() > 1e-5][:1].tolist():
        raise InputError(f"The probabilities of state {state}, action {action} must sum to 1.")
    return Transitions._make([*indices, rewards, terminated.bool(), probabilities]), start
