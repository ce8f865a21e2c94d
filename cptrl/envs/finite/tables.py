"""Construction and validation of the tensors of a `FiniteMDP`."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from scipy.sparse import issparse
from torch import Tensor
from torch.nn.functional import one_hot

from cptrl.errors import InputError
from cptrl.utils.devices import check_memory
from cptrl.utils.tensors import Numbers, as_float_tensor
from cptrl.utils.validation import validate_integer

type Indexed[T] = Sequence[T] | Mapping[int, T]
type Outcome = tuple[float, int, float]
"""A probability, the next state and the reward."""
type Tables = tuple[Tensor, Tensor, Tensor]
"""Probabilities, next states and rewards, each `[states, actions, outcomes]`."""

BYTES_PER_OUTCOME = 150
"""Peak memory of building a `FiniteMDP`, per table entry."""
BYTES_PER_OUTCOME_TUPLE = 450
"""Peak memory per `Outcome` passed to `FiniteMDP.from_outcomes`."""


def is_sparse(array: object) -> bool:
    """Return whether `array` is a sparse scipy matrix or array, or a sparse tensor."""
    return array.layout != torch.strided if isinstance(array, Tensor) else bool(issparse(array))


def build_listed_tables(outcomes: Indexed[Indexed[Sequence[Outcome]]]) -> tuple[Tables, Tensor]:
    """See `FiniteMDP.from_outcomes`. Also returns a mask of the states that have no action."""
    format_message = "outcomes[state][action] must be a list of (probability, next state, reward)."
    try:
        entries = [
            ((state, action), outcome)
            for state, actions in _enumerate_items("state", outcomes, len(outcomes))
            for action, action_outcomes in _enumerate_items("action", actions, 2**62)
            for outcome in action_outcomes
        ]
    except TypeError as error:
        raise InputError(format_message) from error
    values = copy_to_tensor("outcomes", [outcome for _, outcome in entries])
    if values.shape[1:] != (3,):
        raise InputError(format_message)
    states, actions = torch.tensor([pair for pair, _ in entries], device="cpu").T
    shape = len(outcomes), int(actions.max()) + 1
    tables = pack_outcomes(shape, states, actions, values.unbind(1), "Number the actions from 0.")
    return tables, states.bincount(minlength=len(outcomes)) == 0


def pack_outcomes(
    shape: tuple[int, int], states: Tensor, actions: Tensor, columns: Sequence[Tensor], advice: str
) -> Tables:
    """Scatter a list of outcomes into zero-padded tables.

    Args:
        shape: The number of states and of actions.
        states: The state of each outcome, `[outcomes]`.
        actions: Its action. The outcomes of one state-action pair must be consecutive.
        columns: Its probability, next state and reward.
        advice: Appended to the error if the tables do not fit in memory.
    """
    _, groups, counts = (states * shape[1] + actions).unique_consecutive(True, True)
    slots = torch.arange(len(groups), device="cpu") - (counts.cumsum(0) - counts)[groups]
    table_shape = *shape, int(counts.max())
    check_memory(math.prod(table_shape) * BYTES_PER_OUTCOME, "cpu", advice)
    probabilities, next_states, rewards = (
        column.new_zeros(table_shape).index_put_((states, actions, slots), column)
        for column in columns
    )
    return probabilities, next_states, rewards


def normalize_tables(
    probabilities: Numbers, next_states: Numbers, rewards: Numbers, terminal: Numbers | None
) -> tuple[Tables, Tensor, Tensor]:
    """Validate the arguments of `FiniteMDP`, and fill in terminal states and unavailable actions.

    Returns:
        Copies of the tables on the CPU, the mask of available actions, `[states, actions]`, and
        the mask of terminal states, `[states]`.
    """
    probabilities = copy_to_tensor("probabilities", probabilities)
    next_states = copy_to_tensor("next_states", next_states)
    rewards = copy_to_tensor("rewards", rewards)
    shapes = [list(table.shape) for table in (probabilities, next_states, rewards)]
    if probabilities.ndim != 3 or 0 in probabilities.shape or shapes.count(shapes[0]) != 3:
        raise InputError(f"The tables must all be [states, actions, outcomes], got {shapes}.")
    next_states = _convert_states("Next state", next_states, len(probabilities))
    terminal = _build_terminal_mask(terminal, len(probabilities))
    probabilities[terminal], rewards[terminal] = 0, 0
    probabilities[terminal, :, 0], next_states[terminal] = 1, terminal.nonzero().unsqueeze(-1)
    available = _find_available_actions(probabilities)
    states, actions = (~available).nonzero(as_tuple=True)
    for table in (probabilities, next_states, rewards):
        table[states, actions] = table[states, available.byte().argmax(-1)[states]]
    return (probabilities, next_states, rewards), available, terminal


def _build_terminal_mask(terminal: Numbers | None, state_count: int) -> Tensor:
    """Convert a list of states, or one flag per state, to a boolean mask, `[states]`."""
    terminal = [] if terminal is None else terminal
    values = np.asarray(terminal.cpu() if isinstance(terminal, Tensor) else terminal)
    if values.dtype == bool:
        if values.shape != (state_count,):
            raise InputError(f"terminal must be states or {state_count} flags, got {values.shape}.")
        values = np.flatnonzero(values)
    states = _convert_states("Terminal state", copy_to_tensor("terminal", values), state_count)
    return states.flatten().bincount(minlength=state_count) > 0


def build_start_distribution(start: Numbers, state_count: int) -> Tensor:
    """Convert a state, or one probability per state, to probabilities, `[states]`."""
    values = copy_to_tensor("start", start)
    if values.ndim == 0:
        return one_hot(_convert_states("Start state", values, state_count), state_count).double()
    if values.shape != (state_count,) or not are_distributions(values):
        raise InputError(
            f"start must be a state or {state_count} probabilities that sum to 1, got"
            f" {values.numel()} values that sum to {values.sum():g}."
        )
    return values / values.sum()


def _find_available_actions(probabilities: Tensor) -> Tensor:
    """Validate `probabilities`, and return the mask of available actions, `[states, actions]`."""
    available = (probabilities != 0).any(-1)
    for state, action in (available & ~are_distributions(probabilities)).nonzero()[:1].tolist():
        raise InputError(
            f"The probabilities of state {state}, action {action} must be non-negative and sum"
            f" to 1, got {[value for value in probabilities[state, action].tolist() if value]}."
        )
    for (state,) in (~available.any(-1)).nonzero()[:1].tolist():
        raise InputError(f"State {state} has no available action. Add one or make it terminal.")
    return available


def are_distributions(rows: Tensor) -> Tensor:
    """Return whether each row is non-negative and sums to 1, within float32 tolerance."""
    return (rows >= 0).all(-1) & ((rows.sum(-1) - 1).abs() < 1e-5)


def _enumerate_items[T](kind: str, items: Indexed[T], count: int) -> Iterable[tuple[int, T]]:
    if not isinstance(items, Mapping):
        return enumerate(items)
    for key in items:
        validate_integer(f"Each {kind}", key, 0, count - 1)
    return items.items()


def copy_to_tensor(name: str, numbers: Numbers) -> Tensor:
    """Return a float64 copy on the CPU of `numbers`, the argument `name`. It must be finite."""
    if is_sparse(numbers):
        raise InputError(f"{name} must be dense. FiniteMDP.from_dense takes sparse matrices.")
    try:
        table = as_float_tensor(numbers).detach().to("cpu", torch.float64, copy=True)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must contain only numbers, in rows of equal length.") from error
    if not table.isfinite().all():
        raise InputError(f"{name} must not contain NaN or infinity.")
    return table


def _convert_states(name: str, numbers: Tensor, state_count: int) -> Tensor:
    for state in numbers[(numbers < 0) | (numbers >= state_count) | (numbers % 1 != 0)][:1]:
        raise InputError(f"{name} {state:g} is unknown: the states are 0 to {state_count - 1}.")
    return numbers.long()
