"""Conversion of users' numbers to tensors."""

import reprlib

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from cptrl.errors import InputError

type Numbers = Tensor | ArrayLike


def as_float_tensor(numbers: Numbers) -> Tensor:
    """Convert to a floating-point tensor. Floats keep their dtype; others become float64."""
    try:
        tensor = numbers if isinstance(numbers, Tensor) else torch.from_numpy(np.array(numbers))
    except (TypeError, ValueError):
        text = " ".join(reprlib.repr(numbers).split())
        raise InputError(f"Expected numbers in rows of equal length, not {text}.") from None
    return tensor if tensor.is_floating_point() else tensor.double()


def validate_column_shape(name: str, numbers: Tensor) -> None:
    """Raise unless the shape is `[]` or `[..., 1]`: others broadcast along the outcome axis."""
    if (shape := list(numbers.shape))[-1:] not in ([], [1]):
        raise InputError(f"{name} must be a number or a column like [[1], [2]], got shape {shape}.")
