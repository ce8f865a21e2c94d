"""The user's settings for CPT-PG, and their resolution against an environment."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from gymnasium import spaces
from tyro.conf import DisallowNone

from cptrl.utils.validation import validate_choice, validate_integer, validate_number

if TYPE_CHECKING:
    from cptrl.envs.batched import BatchedEnv, EnvCapabilities

_EPOCHS_WITH_EXPENSIVE_STEPS = 4
_MAX_PAIRED_SIMULATION_STEPS = 128
_GRADIENT_STEPS_PER_LOG_POINT = 10
_MAX_GPU_ITERATIONS = 1000  # there an iteration takes about as long with ten times the episodes


@dataclass(frozen=True)
class LearnerSettings:
    """How the agent learns."""

    hidden_size: int = 64
    """Width of the network."""
    markov: bool = False
    """Act on the current observation alone: no hidden state, time or cumulative reward."""
    batch_episodes: int | None = None
    """Episodes ranked together for each update. By default it follows from the step budget."""
    epochs: int | None = None
    """Gradient steps on each batch. By default 1, or 4 where environment steps are expensive."""
    learning_rate: float = 0.04
    """Step size, of which most layers use a fraction. It decays to zero over the second half."""
    credit: Literal["step", "episode", "published"] = "step"
    """The advantage estimator: GAE with a critic; the episode's leave-one-out advantage; or the
    published algorithm, with plain Adam and no exploration term or warm-up."""
    gae_lambda: float | None = None
    """GAE's λ; 1 uses the critic only as a baseline. By default it starts between 0.8, for noisy
    rewards, and 0.95, and increases to 1."""
    exploration: float = 0.05
    """Coefficient of the log-barrier or entropy term. It biases the optimum, so it decays to 0."""
    easing: float = 0.1
    """Fraction of training over which the preference is annealed from the risk-neutral one."""
    clip_range: float = 0.2
    """Limit on an action's probability ratio while a batch is reused, as in PPO."""
    chunk_steps: int | None = None
    """Steps differentiated at once: by default 2^18, 2^21 on a GPU, or 2^23 with Triton. It
    bounds memory and leaves the gradient unchanged."""
    backend: Literal["auto", "triton", "manual_backprop", "eager"] = "auto"
    """The fastest implementation of the network to try. Training falls back to the next."""
    compile: DisallowNone[bool | None] = None  # so that it is a pair of flags
    """Compile the environment step and the loss. By default, only if the budget repays that."""

    def __post_init__(self) -> None:
        validate_integer("hidden_size", self.hidden_size, 1, 4096)
        for name, minimum in (("batch_episodes", 2), ("epochs", 1), ("chunk_steps", 1)):
            if getattr(self, name) is not None:
                validate_integer(name, getattr(self, name), minimum)
        validate_number("learning_rate", self.learning_rate, 0, 10)
        validate_choice("credit", self.credit, ("step", "episode", "published"))
        if self.gae_lambda is not None:
            validate_number("gae_lambda", self.gae_lambda, 0, 1)
        validate_number("exploration", self.exploration, 0)
        validate_number("easing", self.easing, 0, 1)
        validate_number("clip_range", self.clip_range, 0)
        validate_choice("backend", self.backend, ("auto", "triton", "manual_backprop", "eager"))
        validate_choice("compile", self.compile, (True, False, None))


@dataclass(frozen=True)
class ResolvedSettings:
    """Every choice that follows from the settings, the environment and the device. It is logged."""

    advantage_estimator: str
    epoch_count: int
    warmup_fraction: float
    exploration_coefficient: float
    allow_smoothing: bool
    use_common_random_numbers: bool
    use_eigenbasis: bool
    learning_rate_scaling: Literal["none", "uniform", "fan_in"]
    chunk_steps: int
    max_iteration_count: float
    """With a budget for more, the default batch grows instead, as far as one chunk."""
    log_interval: int
    """In iterations."""
    validation_episode_count: int


def resolve_settings(
    settings: LearnerSettings,
    env: "BatchedEnv",
    capabilities: "EnvCapabilities",
    device_type: str,
    uses_triton: bool,
) -> ResolvedSettings:
    """Decide everything that `settings` leaves open. `credit="published"` is a preset."""
    is_published, is_expensive = settings.credit == "published", capabilities.has_expensive_steps
    is_continuous, is_gpu = isinstance(env.action_space, spaces.Box), device_type != "cpu"
    default_epochs = _EPOCHS_WITH_EXPENSIVE_STEPS if is_expensive and not is_published else 1
    epoch_count = settings.epochs or default_epochs
    # A small change to a continuous action is measurable only against the same environment noise.
    # In a long simulation paired episodes diverge, so that pairing only costs time.
    is_long_simulation = is_expensive and env.horizon > _MAX_PAIRED_SIMULATION_STEPS
    is_paired = is_continuous and settings.credit == "step" and not is_long_simulation
    scaling: Literal["uniform", "fan_in"] = "uniform" if is_continuous else "fan_in"
    return ResolvedSettings(
        advantage_estimator=settings.credit,
        epoch_count=epoch_count,
        warmup_fraction=0 if is_published else settings.easing,
        exploration_coefficient=0 if is_published else settings.exploration,
        # A continuous action changes risk gradually, which a non-smooth weighting does not hide.
        allow_smoothing=not (is_continuous or is_published) and settings.exploration > 0,
        use_common_random_numbers=is_paired,
        use_eigenbasis=not is_published,
        learning_rate_scaling="none" if is_published else scaling,
        chunk_steps=settings.chunk_steps or 2 ** (23 if uses_triton else 21 if is_gpu else 18),
        max_iteration_count=_MAX_GPU_ITERATIONS if is_gpu and not is_expensive else math.inf,
        log_interval=math.ceil(_GRADIENT_STEPS_PER_LOG_POINT / epoch_count),
        validation_episode_count=64 if is_expensive else 1024,
    )
