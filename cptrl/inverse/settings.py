"""Settings of a fit, and of the table that it reads."""

import math
from dataclasses import dataclass, fields
from typing import Any, Literal

from cptrl.tables.settings import TableSettings
from cptrl.utils.validation import validate_choice, validate_integer, validate_number


@dataclass(frozen=True, kw_only=True)
class FitSettings:
    """The free parameters, the pooling and the optimiser."""

    free: tuple[str, ...] | None = None
    """The parameters to fit, such as loss_aversion, utility, weighting, reference, beta, discount
    or lapse. By default the utility's shape and beta, and in one-step choices the weighting."""
    tied: tuple[str, ...] | None = None
    """Parameters that share one value, such as gain_exponent=loss_exponent. By default those two
    in one-step choices. Give none to tie nothing."""
    beta: float | None = None
    """The softmax inverse temperature: its fixed value (by default 1), or its initial value."""
    lapse: float = 0.0
    """The probability of a uniformly random choice: its fixed or initial value."""
    acceptance: float = 0.0
    """The acceptance level of the nested valuation: its fixed or initial value."""
    pooling: Literal["none", "partial", "complete"] = "none"
    """Fit subjects independently, shrink them towards a population, or fit one preference."""
    loss: Literal["likelihood", "kl"] = "likelihood"
    """With kl, every state or stimulus has the same weight, whatever its frequency."""
    method: Literal["natural", "lbfgs"] = "natural"
    """Natural gradient by the Fisher information, or quasi-Newton."""
    starts: int | None = None
    """Optimiser runs per subject. By default 5; with several subjects, one from the pooled
    estimate, and 5 more only if it does not converge or leaves a parameter unidentified."""
    max_iterations: int = 200
    """The iteration limit of each optimiser run."""
    confidence: float = 0.95
    """The confidence level of intervals and error bounds."""
    seed: int = 0
    """Seeds the random starting points."""

    def __post_init__(self) -> None:
        for name in ("free", "tied"):
            if (names := getattr(self, name)) is not None:
                object.__setattr__(self, name, (names,) if isinstance(names, str) else tuple(names))
        if self.beta is not None:
            validate_number("beta", self.beta, 1e-300)
        validate_number("lapse", self.lapse, 0, 0.999)
        validate_number("acceptance", self.acceptance, -math.inf)
        validate_choice("pooling", self.pooling, ("none", "partial", "complete"))
        validate_choice("loss", self.loss, ("likelihood", "kl"))
        validate_choice("method", self.method, ("natural", "lbfgs"))
        if self.starts is not None:
            validate_integer("starts", self.starts, 1)
        validate_integer("max_iterations", self.max_iterations, 1)
        validate_number("confidence", self.confidence, 0.5, 0.999999)
        validate_integer("seed", self.seed, 0)


@dataclass(frozen=True, kw_only=True)
class ChoiceTableSettings(TableSettings):
    """The format of the table. A setting left as None is inferred."""

    answer_column: str | None = None
    """The column of choices, if it is not named choice, accept or response."""
    subject_column: str | None = None
    """The column of subject ids, if it is not named subject or participant."""
    skip_bad_rows: bool = False
    """Skip invalid rows with a note, instead of raising an error."""


def pop_fields(options: dict[str, Any], settings_type: type[TableSettings]) -> dict[str, Any]:
    """Remove the fields of `settings_type` from the keywords `options`, and return them."""
    return {x.name: options.pop(x.name) for x in fields(settings_type) if x.name in options}
