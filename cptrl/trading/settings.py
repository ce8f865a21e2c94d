"""Settings of a market and of walk-forward evaluation."""

from dataclasses import dataclass
from typing import Literal

from cptrl.errors import InputError
from cptrl.utils.validation import validate_choice, validate_integer, validate_number


@dataclass(frozen=True)
class MarketSettings:
    """Trading rules."""

    positions: tuple[float, ...] = (-1.0, 0.0, 1.0)
    """Allowed fractions of wealth in the asset: -1 is short, 2 is twice leveraged."""
    continuous: bool = False
    """Allow any position between the minimum and maximum of --positions."""
    fee: float = 0.0005
    """Fraction of each trade's value paid as a fee: 0.0005 is 0.05%."""
    spread: float = 0.0
    """Bid-ask spread, as a fraction of the price. Each trade pays half of it."""
    slippage: float = 0.0
    """Fraction of each trade's value lost to slippage."""
    delay: int = 0
    """Bars from a decision to its fill. With 0 it fills at the close of the observed bar."""
    interest: float = 0.0
    """Interest rate per bar on borrowed cash or a borrowed asset."""
    horizon: int | None = None
    """Bars per period (episode), over which gains and losses are counted. By default 128, or 21 for
    daily and longer bars, but at most a fiftieth of the bars."""
    reference: float | Literal["holding"] = 0.0
    """The reference point of gains and losses: a return per period, such as 0.01, or holding, the
    buy-and-hold return."""
    capital: float | None = None
    """Measure outcomes in money instead of log returns, with this capital in each period."""
    ruin_floor: float = 0.01
    """Fraction of a period's opening wealth at or below which the account is liquidated. Training
    rewards stop at it; backtests and live decisions count the whole loss."""
    check_leaks: bool = True
    """Reject a feature_* column with look-ahead bias."""

    def __post_init__(self) -> None:
        for position in self.positions:
            validate_number("A position", position, -100, 100)
        object.__setattr__(self, "positions", tuple(map(float, self.positions)))
        if not self.continuous < len(self.positions) == len(set(self.positions)):
            minimum = "at least two " * self.continuous
            raise InputError(f"positions must be {minimum}distinct numbers, got {self.positions}.")
        max_cost_rate = 0.1 / max(1, *map(abs, self.positions))
        for name in ("fee", "spread", "slippage"):
            validate_number(name, getattr(self, name), 0, max_cost_rate)
        validate_number("interest", self.interest, 0, 0.1)
        if self.horizon is not None:
            validate_integer("horizon", self.horizon, 1)
        validate_integer("delay", self.delay, 0, self.horizon - 1 if self.horizon else 1000)
        if self.reference != "holding":
            validate_number('reference, unless it is "holding",', self.reference, -0.99, 10)
        if self.capital is not None:
            validate_number("capital", self.capital, 1e-6, 1e12)
        validate_number("ruin_floor", self.ruin_floor, 1e-6, 0.999)

    def require_unit(self, unit: str | None) -> None:
        """Raise unless outcomes are in a preference's `unit`. Any unit but log return is money."""
        is_log_return = unit is not None and unit.casefold().removesuffix("s") == "log return"
        if unit and not is_log_return and self.capital is None:
            raise InputError(
                f"This preference was fitted to amounts in {unit!r}, and outcomes here are log"
                " returns. Set the capital in that unit, as in --capital 1000."
            )
        if is_log_return and self.capital is not None:
            raise InputError(
                "This preference was fitted to log returns, and with a capital outcomes are money."
                " Omit --capital."
            )


@dataclass(frozen=True)
class StudySettings:
    """Data splits, and the number of agents to train."""

    train_end: str | None = None
    """Train on the bars before this date or time, such as 2019-01-01. By default the first 60%."""
    test_start: str | None = None
    """Test from this date or time on. By default the last 20%. The bars between are validation."""
    folds: int = 1
    """Walk forward: divide the test into this many folds, and train a new agent for each."""
    seeds: int = 1
    """Train with this many seeds, counting up from --seed. Validation chooses among them."""
    compare: tuple[Literal["neutral", "markov"], ...] = ()
    """Also train the same network risk-neutral, or without memory, as baselines."""

    def __post_init__(self) -> None:
        validate_integer("folds", self.folds, 1)
        validate_integer("seeds", self.seeds, 1)
        for baseline in self.compare:
            validate_choice("compare", baseline, ("neutral", "markov"))
