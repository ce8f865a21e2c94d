"""A finite Markov decision process with random rewards, which is also a `BatchedEnv`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from gymnasium.spaces import Discrete
from torch import Tensor, nn

from cptrl.envs.batched import Step
from cptrl.envs.finite import tables
from cptrl.envs.finite.graph import compute_length_bounds
from cptrl.envs.finite.matrices import build_matrix_tables
from cptrl.envs.finite.tables import Indexed, Outcome
from cptrl.envs.finite.transitions import build_mdp_tables, read_toy_text_transitions
from cptrl.utils.tensors import Numbers
from cptrl.utils.validation import validate_integer, validate_number

if TYPE_CHECKING:
    from cptrl.tables.reader import Source


class FiniteMDP(nn.Module):
    """An MDP with states and actions indexed from 0, and a list of outcomes for each pair.

    Args:
        probabilities: `[states, actions, outcomes]`, padded with 0. An action whose probabilities
            are all 0 is unavailable; if taken, it acts as the state's first available action.
        next_states: The next state of each outcome, with the same shape.
        rewards: The reward of each outcome, with the same shape.
        start: The initial state, or a probability for each state.
        discount: `step` multiplies the reward of step t by `discount`^t, in float64.
        horizon: The step limit. The default is the maximum episode length, if there is one.
        terminal: A list of states, or a flag for each state. Entering one ends the episode.
    """

    def __init__(
        self,
        probabilities: Numbers,
        next_states: Numbers,
        rewards: Numbers,
        start: Numbers = 0,
        discount: float = 1.0,
        horizon: int | None = None,
        terminal: Numbers | None = None,
    ) -> None:
        super().__init__()
        validate_number("discount", discount, 0, 1)
        if horizon is not None:
            validate_integer("horizon", horizon, 1)
        arguments = probabilities, next_states, rewards, terminal
        tensors, available, terminal = tables.normalize_tables(*arguments)
        self.states, self.actions = available.shape
        self.discount = float(discount)
        self.observation_space: Discrete[np.int64] = Discrete(self.states)
        self.action_space: Discrete[np.int64] = Discrete(self.actions)
        cumulative = tensors[0].cumsum(-1)
        self.probabilities = nn.Buffer(tensors[0] / cumulative[..., -1:])
        self._cumulative = nn.Buffer((cumulative / cumulative[..., -1:]).flatten(0, 1))
        self.next_states, self.rewards = nn.Buffer(tensors[1]), nn.Buffer(tensors[2])
        self.terminal = nn.Buffer(terminal)
        self.available = nn.Buffer(available)
        """`[states, actions]`. In a terminal state every action is a self-loop with reward 0."""
        self.start = nn.Buffer(tables.build_start_distribution(start, self.states))

        min_length, max_length = compute_length_bounds(*tensors[:2], self.start, terminal)
        self.horizon = max_length if horizon is None else int(horizon)
        """The `horizon` argument, else the maximum episode length, or None if unbounded."""
        self.truncates = horizon is not None and (max_length is None or horizon < max_length)
        """Whether the horizon can truncate an episode."""
        self.masked = not available.all()
        """Whether any action is unavailable in any state."""
        self._ends_early = min_length < (self.horizon or np.inf)
        self._fixed_start = int(self.start.argmax()) if self.start.count_nonzero() == 1 else None

    @classmethod
    def from_dense(
        cls,
        transitions: Any,
        rewards: Any,
        start: Numbers = 0,
        discount: float = 1.0,
        horizon: int | None = None,
        terminal: Numbers | None = None,
    ) -> Self:
        """Build an MDP from a transition matrix. See `FiniteMDP` for the remaining arguments.

        Args:
            transitions: P(next state | state, action), `[S, A, S]`. Sparse scipy and torch
                matrices are never made dense, and may also be one `[S * A, S]` matrix with row
                s * A + a, or a list of one `[S, S]` matrix per action.
            rewards: `[S, A]`, `[S]`, `[S * A]` or any layout of `transitions`, dense or sparse.
        """
        tensors = build_matrix_tables(transitions, rewards)
        return cls(*tensors, start, discount, horizon, terminal)

    @classmethod
    def from_outcomes(
        cls,
        outcomes: Indexed[Indexed[Sequence[Outcome]]],
        start: Numbers = 0,
        discount: float = 1.0,
        horizon: int | None = None,
    ) -> Self:
        """Build an MDP from lists of outcomes. See `FiniteMDP` for the remaining arguments.

        Args:
            outcomes: `outcomes[state][action] = [(probability, next state, reward), ...]`, where
                each level is a list or a dict. An omitted action is unavailable, and a state with
                no actions is terminal.
        """
        tensors, terminal = tables.build_listed_tables(outcomes)
        return cls(*tensors, start, discount, horizon, terminal)

    @classmethod
    def from_gymnasium(cls, env: object, discount: float = 1.0, horizon: int | None = None) -> Self:
        """Build an MDP from the table `P` of a toy-text `env` or id, without its time limit."""
        tensors, start, terminal = build_mdp_tables(*read_toy_text_transitions(env))
        return cls(*tensors, start, discount, horizon, terminal)

    @classmethod
    def from_transitions(
        cls,
        log: "Source",
        start: Numbers | None = None,
        discount: float = 1.0,
        horizon: int | None = None,
        **read_options: Any,
    ) -> Self:
        """Estimate an MDP from outcome frequencies. Actions that never occur are unavailable.

        Args:
            log: A file or DataFrame with one row per step, and the columns state, action, reward,
                next_state and optionally terminated and episode.
            start: As for `FiniteMDP`. The default is the log's distribution of initial states.
            discount: As for `FiniteMDP`.
            horizon: As for `FiniteMDP`.
            **read_options: Passed to `read_transitions`.
        """
        from cptrl.envs.finite.trajectory_log import read_transitions  # pandas is slow to import

        transitions, starts = read_transitions(log, **read_options)
        if start is not None:
            starts = tables.build_start_distribution(start, len(starts))
        tensors, starts, terminal = build_mdp_tables(transitions, starts)
        return cls(*tensors, starts, discount, horizon, terminal)

    def with_rewards(self, rewards: Numbers) -> "FiniteMDP":
        """Return a copy with other `rewards`, `[states, actions, outcomes]`."""
        tensors = self.probabilities * self.available.unsqueeze(-1), self.next_states, rewards
        mdp = FiniteMDP(*tensors, self.start, self.discount, self.horizon, self.terminal)
        return mdp.to(self.start.device)

    def reset(self, episodes: int, generator: torch.Generator) -> Step:
        if self._fixed_start is None:
            states = self.start.multinomial(episodes, replacement=True, generator=generator)
        else:
            states = torch.full((episodes,), self._fixed_start, device=generator.device)
        discount = torch.ones((), dtype=torch.float64, device=generator.device)
        return Step((states, discount), states, action_mask=self.get_action_mask(states))

    def step(
        self, state: tuple[Tensor, Tensor], action: Tensor, generator: torch.Generator
    ) -> Step:
        states, discount = state
        states, reward = self.sample(states, action, generator)
        if self.discount != 1:
            reward, discount = reward * discount, discount * self.discount
        done = self.terminal.take(states) if self._ends_early else None
        return Step((states, discount), states, reward, done, self.get_action_mask(states))

    def sample(
        self, states: Tensor, actions: Tensor, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """Sample next states and undiscounted rewards for `states` and `actions`, all `[n]`."""
        index = torch.add(actions, states, alpha=self.actions)
        if self.rewards.shape[-1] > 1:
            index = sample_from_rows(self._cumulative, index, generator)
        return self.next_states.take(index), self.rewards.take(index)

    def absorbing(self) -> Tensor:
        """Return a mask, `[states]`, of those with only self-loops and one constant reward."""
        states = torch.arange(self.states, device=self.start.device).unsqueeze(1)
        probabilities, rewards = self.probabilities.flatten(1), self.rewards.flatten(1)
        is_constant = rewards == rewards.gather(1, probabilities.argmax(1, keepdim=True))
        return ((self.next_states.flatten(1) == states) & is_constant | (probabilities == 0)).all(1)

    def get_action_mask(self, states: Tensor) -> Tensor | None:
        """Return the available actions, `[len(states), actions]`, or None if not `masked`."""
        return self.available.index_select(0, states) if self.masked else None

    def extra_repr(self) -> str:
        names = "states", "actions", "discount", "horizon"
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)


def sample_from_rows(cumulative: Tensor, rows: Tensor, generator: torch.Generator) -> Tensor:
    """Sample one column from each of `rows` by inverse transform sampling.

    The binary search runs in place: gathering whole rows to compare them takes twice as long.

    Args:
        cumulative: Cumulative probabilities, `[row_count, column_count]`. Each row ends at 1.
        rows: Row indices, `[n]`.
        generator: The source of the uniform samples.

    Returns:
        Indices into `cumulative.flatten()`, `[n]`.
    """
    uniform_samples = cumulative.new_empty(len(rows)).uniform_(generator=generator)
    entries, span = cumulative.flatten(), cumulative.shape[-1]
    index = rows * span
    while half := span // 2:
        index.add_(entries[half - 1 :].index_select(0, index) <= uniform_samples, alpha=half)
        span -= half
    return index
