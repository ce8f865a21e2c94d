"""Square grids. Cell (x, y) is state y·size + x; the actions are up, right, down and left."""

from collections.abc import Callable

from cptrl.envs.finite import FiniteMDP
from cptrl.envs.finite.tables import BYTES_PER_OUTCOME_TUPLE, Outcome
from cptrl.envs.problems.bets import make_outcomes
from cptrl.utils.devices import check_memory
from cptrl.utils.validation import validate_integer

type Cell = tuple[int, int]
type OutcomeFunction = Callable[[Cell, Cell], list[Outcome]]


def scaling_grid(size: int = 9) -> FiniteMDP:
    """Move from a corner to the anti-diagonal, whose reward variance grows towards its ends."""
    validate_integer("size", size, 2)
    check_memory(4 * size**2 * BYTES_PER_OUTCOME_TUPLE, "cpu", "Lower size.")

    def get_outcomes(source: Cell, target: Cell) -> list[Outcome]:
        if (state := _get_state_index(target, size)) is None:
            return make_outcomes(source[1] * size + source[0], -2 / size)
        if sum(target) == size - 1:
            return make_outcomes(state, 4 * target[0] / size, 4 * target[1] / size)
        return make_outcomes(state, -1 / size)

    outcomes = _build_outcomes(size, get_outcomes, is_terminal=lambda cell: sum(cell) >= size - 1)
    return FiniteMDP.from_outcomes(outcomes, horizon=10 * size)


def busy_town() -> FiniteMDP:
    """Cross a 3 × 3 grid, either through a centre with random congestion or around it."""
    return _build_traffic_grid(3, 6, -15, is_congested=lambda _, target: target == (1, 1))


def busy_city() -> FiniteMDP:
    """Cross a 4 × 4 grid with random congestion between the four central cells."""
    return _build_traffic_grid(4, 9, -16, lambda source, target: {*source, *target} <= {1, 2})


def _build_traffic_grid(
    size: int, goal_reward: float, jam_reward: float, is_congested: Callable[[Cell, Cell], bool]
) -> FiniteMDP:
    """Build a route from (0, 1) to the goal. Leaving the grid enters an extra, last state."""
    goal = size - 1, size - 2

    def get_outcomes(source: Cell, target: Cell) -> list[Outcome]:
        if (state := _get_state_index(target, size)) is None:
            return make_outcomes(size * size, -20)
        if is_congested(source, target):
            return [(0.9, state, -1), (0.1, state, jam_reward)]
        return make_outcomes(state, goal_reward if target == goal else -1)

    outcomes = _build_outcomes(size, get_outcomes, is_terminal=lambda cell: cell == goal)
    return FiniteMDP.from_outcomes([*outcomes, []], start=size, horizon=100)


def _build_outcomes(
    size: int, get_outcomes: OutcomeFunction, is_terminal: Callable[[Cell], bool]
) -> list[list[list[Outcome]]]:
    moves = (0, -1), (1, 0), (0, 1), (-1, 0)
    return [
        [get_outcomes((x, y), (x + dx, y + dy)) for dx, dy in moves if not is_terminal((x, y))]
        for y in range(size)
        for x in range(size)
    ]


def _get_state_index(cell: Cell, size: int) -> int | None:
    x, y = cell
    return y * size + x if 0 <= x < size and 0 <= y < size else None
