"""Gymnasium spaces: encoding of observations for a network, and JSON serialisation."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from cptrl.errors import InputError


def get_subspaces(space: Space[Any]) -> dict[Any, Space[Any]]:
    """Return the children of a Dict space by key or of a Tuple space by index, else `{}`."""
    if isinstance(space, spaces.Tuple):
        return dict(enumerate(space))
    return space.spaces if isinstance(space, spaces.Dict) else {}


def collect_discrete_ranges(space: Space[Any]) -> Any:
    """Return `get_discrete_ranges` of each leaf of `space`, nested by key. A Box gives None."""
    if space.shape is None:
        return {key: collect_discrete_ranges(x) for key, x in get_subspaces(space).items()}
    return (
        None if isinstance(space, spaces.Box | spaces.MultiBinary) else get_discrete_ranges(space)
    )


def encode_observation(
    space: Space[Any], observation: Any, device: torch.device, ranges: Any
) -> list[Tensor]:
    """Encode a batch of observations as network inputs. Discrete values are one-hot.

    Args:
        space: The space of one observation.
        observation: `[episodes, *space.shape]`, or a dict or tuple of those.
        device: The device of the result.
        ranges: `collect_discrete_ranges(space)`. It is precomputed because `torch.compile` cannot
            read a space's numpy integers.

    Returns:
        Float32 blocks of shape `[features, episodes]`, to concatenate along dimension 0.
    """
    if space.shape is None:
        return [
            rows
            for key, subspace in get_subspaces(space).items()
            for rows in encode_observation(subspace, observation[key], device, ranges[key])
        ]
    rows = _flatten_to_rows(space, observation, device)
    if ranges is None:
        return [rows.float()]
    return [
        (row == torch.arange(start, start + count, device=device).unsqueeze(1)).float()
        for row, (start, count) in zip(rows, ranges, strict=True)
    ]


def _flatten_to_rows(space: Space[Any], observation: Any, device: torch.device) -> Tensor:
    shape = (-1, math.prod(space.shape or ()))
    if isinstance(observation, Tensor):
        return observation.to(device).reshape(shape).T
    return torch.from_numpy(np.array(observation).reshape(shape).T).to(device)


def get_discrete_ranges(space: Space[Any]) -> list[tuple[int, int]]:
    """Return `(start, count)` for each component of a discrete space, in flattened order."""
    if isinstance(space, spaces.Discrete):
        return [(int(space.start), int(space.n))]
    if isinstance(space, spaces.MultiDiscrete):
        return list(zip(space.start.ravel().tolist(), space.nvec.ravel().tolist(), strict=True))
    return [(0, 2)] * spaces.flatdim(space)


def get_batch_shape(space: Space[Any], observation: Any) -> tuple[int, ...]:
    """Return `()` for one observation of `space`, and `(n,)` for a batch of n.

    Raises:
        InputError: If `observation` is neither.
    """
    if space.shape is None:
        items = get_subspaces(space).items()
        try:
            (shape,) = {get_batch_shape(subspace, observation[key]) for key, subspace in items}
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(f"observation does not match {space}: {error}") from None
        return shape
    actual, expected = tuple(np.shape(observation)), space.shape
    if expected not in (actual, actual[1:]):
        raise InputError(
            f"observation must have shape {expected} or (n, *{expected}), got {actual}."
        )
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        start, count = np.array(get_discrete_ranges(space)).T
        cpu_observation = observation.cpu() if isinstance(observation, Tensor) else observation
        index = np.asarray(cpu_observation).reshape(-1, len(start)) - start
        if ((index < 0) | (index >= count) | (index % 1 != 0)).any():
            raise InputError(f"observation must be in {space}, got {observation}.")
    return () if actual == expected else actual[:1]


def get_space_layout(space: Space[Any]) -> object:
    """Return a key that is equal for spaces with the same encoding, ignoring bounds and dtype."""
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return get_discrete_ranges(space)
    subspaces = get_subspaces(space)
    return space.shape, list(subspaces), list(map(get_space_layout, subspaces.values()))


def describe_space(space: Space[Any]) -> dict[str, Any]:
    """Serialise `space` to a JSON-compatible dict."""
    match space:
        case spaces.Box():
            bounds = {"low": space.low.tolist(), "high": space.high.tolist()}
            return {"kind": "Box", **bounds, "dtype": str(space.dtype)}
        case spaces.Discrete():
            counts = {"n": space.n.tolist(), "start": space.start.tolist()}
            return {"kind": "Discrete", **counts, "dtype": str(space.dtype)}
        case spaces.MultiDiscrete():
            counts = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
            return {"kind": "MultiDiscrete", **counts, "dtype": str(space.dtype)}
        case spaces.MultiBinary():
            return {"kind": "MultiBinary", "n": np.array(space.n).tolist()}
        case spaces.Tuple():
            return {"kind": "Tuple", "parts": [describe_space(part) for part in space]}
        case spaces.Dict():
            return {"kind": "Dict", "parts": [[key, describe_space(space[key])] for key in space]}
    raise InputError(
        f"{type(space).__name__} spaces are not supported. Use Box, Discrete, MultiDiscrete,"
        " MultiBinary, or a Tuple or Dict of those."
    )


def build_space(description: dict[str, Any]) -> Space[Any]:
    """Deserialise the output of `describe_space`."""
    match description:
        case {"kind": "Box", "low": low, "high": high, "dtype": dtype}:
            return spaces.Box(np.array(low, dtype), np.array(high, dtype), dtype=dtype)
        case {"kind": "Discrete", "n": n, "start": start, "dtype": dtype}:
            return spaces.Discrete(n, start=start, dtype=dtype)
        case {"kind": "MultiDiscrete", "nvec": nvec, "start": start, "dtype": dtype}:
            return spaces.MultiDiscrete(nvec, dtype, start=start)
        case {"kind": "MultiBinary", "n": n}:
            return spaces.MultiBinary(n)
        case {"kind": "Tuple", "parts": parts}:
            return spaces.Tuple(map(build_space, parts))
        case {"kind": "Dict", "parts": parts}:
            return spaces.Dict([(key, build_space(part)) for key, part in parts])
    raise InputError(f"{description} is not a valid space description.")
