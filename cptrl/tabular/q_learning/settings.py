"""The settings of risk-sensitive Q-learning."""

import math
from dataclasses import dataclass

from tyro.conf import DisallowNone

from cptrl.utils.validation import validate_choice, validate_integer, validate_number


@dataclass(frozen=True)
class QSettings:
    """Hyperparameters of `QLearning`."""

    discount: float | None = None
    """Discount factor. Defaults to that of a FiniteMDP, and otherwise to 0.99."""
    acceptance: float = 0.0
    """Acceptance level: the required expected utility of the TD error."""
    beta: float | None = None
    """Explore and act by softmax(beta Q). By default, explore epsilon-greedily and act greedily."""
    epsilon: float = 0.2
    """Final probability of a random action, annealed from 1. Unused with beta."""
    step_scale: float | None = None
    """c in the learning rate c / (c + visit count). Defaults to about 1.5 / (1 - discount)."""
    copies: int | None = None
    """Number of parallel environments. By default it is derived from the step budget."""
    finite_horizon: DisallowNone[bool | None] = None
    """Learn a Q-table for each time step, with value 0 past the horizon. By default, only if a
    FiniteMDP's own horizon can truncate episodes. Otherwise Q bootstraps past a time limit."""

    def __post_init__(self) -> None:
        validate_number("acceptance", self.acceptance, -math.inf)
        validate_number("epsilon", self.epsilon, 0, 1)
        validate_choice("finite_horizon", self.finite_horizon, (None, True, False))
        if self.discount is not None:
            validate_number("discount", self.discount, 0, 1)
        if self.beta is not None:
            validate_number("beta", self.beta, 0)
        if self.step_scale is not None:
            validate_number("step_scale", self.step_scale, 1e-9)
        if self.copies is not None:
            validate_integer("copies", self.copies, 1)
