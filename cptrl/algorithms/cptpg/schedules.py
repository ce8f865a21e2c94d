"""The coefficients that change over training, and each layer's learning rate."""

from typing import NamedTuple

from torch import Tensor

from cptrl.algorithms.cptpg.settings import ResolvedSettings

_EXPLORATION_FRACTION = 0.8
_INITIAL_GAE_LAMBDA_REDUCTION = 0.2


class Schedule[Value: (float, Tensor)](NamedTuple):
    """Floats for one member, or `[members, 1]` tensors, which a captured CUDA graph rereads."""

    preference_weight: Value
    exploration_coefficient: Value
    smoothing_weight: Value
    max_gae_lambda_reduction: Value
    learning_rate: Value


def compute_schedule(
    resolved: ResolvedSettings, learning_rate: float, progress: float, use_smoothing: bool
) -> Schedule[float]:
    """Return one member's coefficients when the fraction `progress` of its training is done."""
    decay = max(1 - progress / _EXPLORATION_FRACTION, 0) ** 2
    return Schedule(
        min(progress / resolved.warmup_fraction, 1) if resolved.warmup_fraction else 1,
        resolved.exploration_coefficient * decay,
        # Smoothing also biases the optimum. It decays first, so that exploration can undo that.
        decay**2 * use_smoothing,
        _INITIAL_GAE_LAMBDA_REDUCTION * (1 - progress),
        learning_rate * min(2 * (1 - progress), 1),
    )


def compute_learning_rate_multiplier(scaling: str, name: str, parameter: Tensor) -> float:
    """Return the factor on the learning rate of the policy's parameter `name`.

    With discrete actions the output layer learns fastest, because a wide layer at the same rate
    would destabilise its features. Continuous actions need precise features, so one rate serves.
    """
    if scaling != "fan_in":
        return 1 if scaling == "none" else 1 / 4
    fan_in = parameter[0].numel() if parameter.ndim > 1 else 1
    return 1 if name.startswith("readout") else 1 / min(max(fan_in, 8), 32)
