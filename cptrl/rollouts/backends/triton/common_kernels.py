"""Device functions that the GRU and MLP kernels share.

A program handles one tile of `BLOCK` episodes of one member. `INPUTS`, `HIDDEN` and `OUTPUTS` are
the layer widths, padded with zeros to powers of two. Products use the dtype of the packed weights,
and accumulate in float32.
"""

import triton
import triton.language as tl

from cptrl.policies.normalization import CLIP_LIMIT

_CLIP_LIMIT = tl.constexpr(CLIP_LIMIT)


@triton.jit
def get_offsets(rows, COLUMNS: tl.constexpr):
    return rows[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def load_matrix(pointer, index, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return tl.load(pointer + index * (ROWS * COLUMNS) + get_offsets(tl.arange(0, ROWS), COLUMNS))


@triton.jit
def store_matrix(pointer, index, matrix, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    tl.store(pointer + index * (ROWS * COLUMNS) + get_offsets(tl.arange(0, ROWS), COLUMNS), matrix)


@triton.jit
def get_tile(BLOCK: tl.constexpr):
    """Return this program's member, its episodes, and its index among all programs."""
    member = tl.program_id(1).to(tl.int64)
    episodes = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    return member, episodes, member * tl.num_programs(0) + tl.program_id(0)


@triton.jit
def load_inputs(
    pointer, row_stride, scale, shift, member, episodes, episode_count,
    SIZE: tl.constexpr, INPUTS: tl.constexpr,
):  # fmt: skip
    """Load and normalise `[BLOCK, INPUTS]`. Column `SIZE` is 1, so that weights include biases."""
    columns = tl.arange(0, INPUTS)[None, :]
    mask = (episodes < episode_count)[:, None] & (columns < SIZE)
    raw = tl.load(pointer + columns * row_stride + episodes[:, None], mask, 0.0)
    scale = tl.load(scale + member * SIZE + columns, columns < SIZE, 0.0)
    shift = tl.load(shift + member * SIZE + columns, columns < SIZE, 0.0)
    normalized = tl.minimum(tl.maximum(raw * scale + shift, -_CLIP_LIMIT), _CLIP_LIMIT)
    return tl.where(columns == SIZE, 1.0, normalized)


@triton.jit
def locate_readouts(
    time, member, episodes, episode_count, SIZE: tl.constexpr, OUTPUTS: tl.constexpr
):
    """Return the offsets and mask of a tile of `[steps, members, SIZE, episodes]`, transposed."""
    columns = tl.arange(0, OUTPUTS)[None, :]
    rows = (time * tl.num_programs(1) + member) * SIZE + columns
    mask = (episodes < episode_count)[:, None] & (columns < SIZE)
    return rows * episode_count + episodes[:, None], mask


@triton.jit
def load_actor_weight(
    pointer, member, SIZE: tl.constexpr, HIDDEN: tl.constexpr, OUTPUTS: tl.constexpr
):
    """Load the output layer without the critic, whose gradient must not reach the features."""
    weight = load_matrix(pointer, member, HIDDEN, OUTPUTS)
    return tl.where(tl.arange(0, OUTPUTS)[None, :] < SIZE - 1, weight, 0.0).to(weight.dtype)
