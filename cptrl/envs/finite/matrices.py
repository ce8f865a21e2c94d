"""Conversion of dense and sparse transition matrices to the tables of a `FiniteMDP`.

Only non-zero entries are read, so memory use is proportional to their number.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from cptrl.envs.finite.tables import Tables, copy_to_tensor, is_sparse, pack_outcomes
from cptrl.errors import InputError


class _Entries(NamedTuple):
    """The non-zero entries of an array, by ascending index into the flattened array."""

    shape: tuple[int, ...]
    indices: Tensor
    values: Tensor


def build_matrix_tables(transitions: Any, rewards: Any) -> Tables:
    """See `FiniteMDP.from_dense`."""
    is_per_action = _is_list(transitions) and any(map(is_sparse, transitions))
    shape, indices, probabilities = _read_entries("transitions", transitions, is_per_action)
    if is_sparse(transitions) and len(shape) == 2 and shape[1] and shape[0] % shape[1] == 0:
        shape = shape[1], shape[0] // shape[1], shape[1]
    if len(shape) != 3 or shape[0] != shape[2] or 0 in shape:
        raise InputError(
            "transitions must have shape [states, actions, states], or if sparse also be one"
            f" [states * actions, states] matrix or a list of square ones, got {list(shape)}."
        )
    if not len(indices):
        raise InputError("transitions must have a non-zero probability, got only zeros.")
    state_count, action_count, _ = shape
    pairs, next_states = indices // state_count, indices % state_count
    columns = probabilities, next_states, _gather_rewards(rewards, shape, indices, is_per_action)
    advice = "Every state-action pair is padded to the largest number of next states. Lower it."
    states, actions = pairs // action_count, pairs % action_count
    return pack_outcomes((state_count, action_count), states, actions, columns, advice)


def _gather_rewards(
    rewards: Any, shape: tuple[int, ...], indices: Tensor, is_per_action: bool
) -> Tensor:
    """Return the reward at each of `indices` into the flattened `shape`, `[S, A, S]`."""
    has_matrices = _is_list(rewards) and all(getattr(item, "ndim", 0) == 2 for item in rewards)
    is_per_action = has_matrices and (is_per_action or any(map(is_sparse, rewards)))
    entries = _read_entries("rewards", rewards, is_per_action)
    state_count, pair_count = shape[0], shape[0] * shape[1]
    flat_shapes = (pair_count, state_count), (pair_count,), (pair_count, 1), (state_count, 1)
    if entries.shape not in (shape, shape[:2], shape[:1], *flat_shapes):
        raise InputError(
            f"rewards must have shape {list(shape)}, {list(shape[:2])} or {list(shape[:1])}, or the"
            f" layout of transitions, got {list(entries.shape)}."
        )
    # Each of those shapes flattens to a prefix of the axes of [S, A, S].
    keys = indices // (math.prod(shape) // math.prod(entries.shape))
    positions = torch.searchsorted(entries.indices, keys)
    is_present = pad(entries.indices, (0, 1), value=-1)[positions] == keys
    return pad(entries.values, (0, 1))[positions].where(is_present, 0.0)


def _read_entries(name: str, array: Any, is_per_action: bool = False) -> _Entries:
    """Read `array`. If `is_per_action`, it is a list of matrices to stack along axis 1."""
    if is_per_action:
        matrices = [_read_entries(name, matrix) for matrix in array]
        shapes = sorted({matrix.shape for matrix in matrices})
        if len(shapes) != 1 or len(shapes[0]) != 2 or shapes[0][0] != shapes[0][1]:
            raise InputError(f"{name} must list one [states, states] matrix per action: {shapes}.")
        size, action_count = shapes[0][0], len(matrices)
        indices = torch.cat(
            [
                (matrix.indices // size * action_count + action) * size + matrix.indices % size
                for action, matrix in enumerate(matrices)
            ]
        )
        indices, order = indices.sort()
        values = torch.cat([matrix.values for matrix in matrices])[order]
        return _Entries((size, action_count, size), indices, values)
    if not is_sparse(array):
        dense = copy_to_tensor(name, array)
        (indices,) = dense.flatten().nonzero(as_tuple=True)
        return _Entries(tuple(dense.shape), indices, dense.take(indices))
    if isinstance(array, Tensor):
        tensor = array.detach().cpu().to_sparse_coo().coalesce()
        # A hybrid tensor has a dense block of values at each index.
        entry, *dense_coordinates = positions = tensor.values().nonzero(as_tuple=True)
        coordinates = [axis.numpy() for axis in (*tensor.indices()[:, entry], *dense_coordinates)]
        values = tensor.values()[positions]
    else:
        matrix = array.tocoo()
        coordinates, values = matrix.coords, matrix.data
    shape = tuple(map(int, array.shape))
    flat_indices = torch.from_numpy(np.ravel_multi_index(coordinates, shape))
    indices, inverse = flat_indices.unique(return_inverse=True)
    sums = inverse.bincount(copy_to_tensor(name, values)).double()  # duplicates add up
    return _Entries(shape, indices[sums != 0], sums[sums != 0])


def _is_list(value: object) -> bool:
    is_object_array = isinstance(value, np.ndarray) and value.dtype == object and value.ndim == 1
    return is_object_array or isinstance(value, Sequence)
