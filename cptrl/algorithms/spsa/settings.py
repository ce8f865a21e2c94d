"""The settings of CPT-SPSA-G."""

from dataclasses import dataclass

from cptrl.utils.validation import validate_integer, validate_number


@dataclass(frozen=True)
class SPSASettings:
    """How CPT-SPSA-G learns. Step, perturbation and batch are their values in iteration 1."""

    hidden_size: int = 64
    """Width of the network, unless the policy is a table."""
    markov: bool = False
    """Act on the current observation alone: no memory, clock or reward so far."""
    batch_episodes: int = 100
    """Episodes on each side of a perturbation. It grows as iteration^0.1."""
    learning_rate: float = 0.2
    """Step size. It falls as (1 + iteration/100)^-0.602."""
    perturbation: float = 0.2
    """How far each parameter is moved. It falls as iteration^-0.101."""
    bound: float = 10.0
    """Parameters are kept between plus and minus this."""

    def __post_init__(self) -> None:
        validate_integer("hidden_size", self.hidden_size, 1, 4096)
        validate_integer("batch_episodes", self.batch_episodes, 1)
        validate_number("learning_rate", self.learning_rate, 0)
        validate_number("perturbation", self.perturbation, 1e-9)
        validate_number("bound", self.bound, 1e-9)
