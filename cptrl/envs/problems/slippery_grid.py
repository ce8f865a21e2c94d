"""A stochastic grid world in which the optimal route depends on risk aversion."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np
from numpy.typing import NDArray

from cptrl.curve import Curve
from cptrl.envs.finite import FiniteMDP
from cptrl.envs.finite.tables import BYTES_PER_OUTCOME
from cptrl.errors import InputError
from cptrl.preference import Preference
from cptrl.utility import Entropic, Logarithmic, LogProspect, Prospect
from cptrl.utils.devices import check_memory
from cptrl.utils.validation import validate_choice, validate_number

DEFAULT_MAP = """
    X g . . . . . . .
    X g . . . . . . .
    G g . . . . . . .
    X g X . . . . . .
    X g X . . X . . .
    X g X . . X . . .
    X g X . . . . . .
    X g X . . . . . .
    X S . . . . . . .
"""
_REWARDS = {"X": -1.0, "G": 1.0, "g": -0.1, ".": 0.1, "S": 0.1}
# Clockwise from north.
_MOVES = (0, -1), (1, -1), (1, 0), (1, 1), (0, 1), (-1, 1), (-1, 0), (-1, -1)
_AGENTS: dict[str, tuple[Callable[..., Curve], list[tuple[float, ...]]]] = {
    "prospect": (
        Prospect,
        [(1.5, 0.5, 0.1), (1, 1, 1), (0.9, 1.1, 1), (0.8, 1.1, 5), (0.7, 1.5, 5)],
    ),
    "log-prospect": (
        LogProspect,
        [(1, 0.5, 0.5, 0.5), (1, 3, 1, 0.5), (1, 16, 1, 0.2), (1, 30, 2, 0.2), (1, 200, 2, 0.2)],
    ),
    "logarithmic": (Logarithmic, [(-0.2,), (0,), (0.02,), (0.1,), (0.5,)]),
    "entropic": (Entropic, [(-0.2,), (0,), (0.02,), (0.1,), (0.3,)]),
}


def grid_world(
    layout: str | Iterable[Iterable[str]] = DEFAULT_MAP,
    *,
    rewards: Mapping[str, float] | None = None,
    absorbing: str = "XG",
    accuracy: float = 0.93,
    discount: float = 0.95,
    horizon: int | None = None,
    start_anywhere: bool = False,
) -> FiniteMDP:
    """Build the grid of Ratliff and Mazumdar, reconstructed. Cell (x, y) is state y·width + x.

    Args:
        layout: One character per cell, as lines of text or as rows.
        rewards: Rewards by character, which extend or override the defaults. Each step receives
            the reward of the occupied cell.
        absorbing: The characters of cells that are never left. Their reward repeats.
        accuracy: The probability of the intended move.
        discount: As for `FiniteMDP`.
        horizon: As for `FiniteMDP`.
        start_anywhere: Whether to start uniformly over non-absorbing cells instead of at S.
    """
    validate_number("accuracy", accuracy, 1e-9, 1)
    cell_rewards = {**_REWARDS, **(rewards or {})}
    cells = _parse_layout(layout, cell_rewards)
    check_memory(cells.size * len(_MOVES) ** 2 * BYTES_PER_OUTCOME, "cpu", "Use a smaller map.")
    height, width = cells.shape
    is_absorbing = np.isin(cells, list(absorbing)).ravel()
    starts = ~is_absorbing if start_anywhere else (cells == "S").ravel()
    if not starts.any():
        raise InputError("layout has no start cell. Mark one with S, or pass start_anywhere=True.")

    states = np.arange(cells.size)[:, None]
    x, y = states % width + np.array(_MOVES)[:, 0], states // width + np.array(_MOVES)[:, 1]
    on_grid = (x >= 0) & (x < width) & (y >= 0) & (y < height)
    next_states = np.where(on_grid & ~is_absorbing[:, None], y * width + x, states)
    move_probabilities = np.where(np.eye(len(_MOVES)), accuracy, (1 - accuracy) / (len(_MOVES) - 1))
    # An action with no valid move is unavailable.
    probabilities = move_probabilities * on_grid[:, None, :]
    probabilities[is_absorbing] = np.arange(len(_MOVES)) == 0
    probabilities /= probabilities.sum(-1, keepdims=True).clip(min=1e-300)
    state_rewards = np.array([cell_rewards[cell] for cell in cells.flat])[:, None, None]
    tables = np.broadcast_arrays(probabilities, next_states[:, None, :], state_rewards)
    return FiniteMDP(tables[0], tables[1], tables[2], starts / starts.sum(), discount, horizon)


def grid_agents(family: str = "prospect") -> list[Preference]:
    """Return five preferences of increasing risk aversion, with distinct optimal routes.

    Args:
        family: The utility family: prospect, log-prospect, logarithmic or entropic.
    """
    validate_choice("family", family, tuple(_AGENTS))
    utility_class, parameter_sets = _AGENTS[family]
    return [Preference(utility_class(*parameters)) for parameters in parameter_sets]


def _parse_layout(
    layout: str | Iterable[Iterable[str]], cell_rewards: Mapping[str, float]
) -> NDArray[np.str_]:
    try:
        lines = (
            layout.splitlines() if isinstance(layout, str) else np.array(layout, object).tolist()
        )
        rows = [row for line in lines if (row := list("".join("".join(line).split())))]
    except TypeError:
        rows = []
    if not rows:
        raise InputError("layout must be lines of text, or rows of characters.")
    for row_number, row in enumerate(rows, start=1):
        for cell in sorted(set(row) - set(cell_rewards))[:1]:
            raise InputError(
                f"Row {row_number} has {cell!r}, which is none of {' '.join(cell_rewards)}."
                " Add its reward to rewards=."
            )
        if len(row) != len(rows[0]):
            raise InputError(f"Row {row_number} has {len(row)} cells, expected {len(rows[0])}.")
    return np.array(rows)
