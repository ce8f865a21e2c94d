"""Conversion of discrete observations of any structure to state indices."""

import math
from typing import Any

import torch
from gymnasium import Space, spaces
from torch import Tensor

from cptrl.envs.spaces import get_discrete_ranges
from cptrl.errors import InputError
from cptrl.utils.tensors import as_float_tensor


def count_states(space: Space[Any]) -> int:
    """Return the number of distinct observations in the discrete `space`."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        subspaces = space.values() if isinstance(space, spaces.Dict) else space
        return math.prod(map(count_states, subspaces))
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        raise InputError(
            f"Tabular methods require discrete observations, got {type(space).__name__}. Bin them"
            " with gymnasium.wrappers.DiscretizeObservation, or use CPTPG."
        )
    return math.prod(count for _, count in get_discrete_ranges(space))


def to_state_indices(space: Space[Any], observations: Any, device: torch.device) -> Tensor:
    """Return the row-major index of each observation, `[batch]`, or -1 if it is outside `space`."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        keys: Any = space.keys() if isinstance(space, spaces.Dict) else range(len(space))
        digits = [to_state_indices(space[key], observations[key], device) for key in keys]
        counts = [count_states(space[key]) for key in keys]
    else:
        offsets, counts = map(list, zip(*get_discrete_ranges(space), strict=True))
        batch = observations if isinstance(observations, Tensor) else as_float_tensor(observations)
        columns = batch.to(device, torch.int64).reshape(-1, len(counts)).unbind(-1)
        digits = [column - offset for column, offset in zip(columns, offsets, strict=True)]
    index = torch.zeros_like(digits[0])
    for digit, count in zip(digits, counts, strict=True):
        index = (index * count + digit).where((index >= 0) & (digit >= 0) & (digit < count), -1)
    return index
