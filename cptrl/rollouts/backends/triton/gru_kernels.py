"""The GRU's forward pass and its backpropagation through time, one kernel each.

Gates are in torch's order: reset, update, candidate. `hidden` is `[steps + 1, members, episodes,
HIDDEN]`. The other conventions are in `common_kernels`.
"""

import triton
import triton.language as tl

from cptrl.rollouts.backends.triton.common_kernels import (
    get_offsets,
    get_tile,
    load_actor_weight,
    load_inputs,
    load_matrix,
    locate_readouts,
    store_matrix,
)


@triton.jit
def _load_gate_weights(pointer, member, ROWS: tl.constexpr, HIDDEN: tl.constexpr):
    reset = load_matrix(pointer, 3 * member, ROWS, HIDDEN)
    update = load_matrix(pointer, 3 * member + 1, ROWS, HIDDEN)
    return reset, update, load_matrix(pointer, 3 * member + 2, ROWS, HIDDEN)


@triton.jit
def _compute_gates(x, h, w_ir, w_iz, w_in, w_hr, w_hz, w_hn, b_hn):
    reset = tl.sigmoid(tl.dot(h, w_hr, tl.dot(x, w_ir)))
    update = tl.sigmoid(tl.dot(h, w_hz, tl.dot(x, w_iz)))
    hidden_term = tl.dot(h, w_hn) + b_hn
    candidate = 2 * tl.sigmoid(2 * tl.dot(x, w_in, reset * hidden_term)) - 1
    return reset, update, hidden_term, candidate


@triton.jit(do_not_specialize=["step_count"])
def forward_kernel(
    inputs, step_stride, member_stride, row_stride, scale, shift,
    input_weight, hidden_weight, hidden_bias, output_weight, output_bias,
    hidden, next_hidden, readouts, step_count, episode_count,
    INPUT_SIZE: tl.constexpr, OUTPUT_SIZE: tl.constexpr,
    INPUTS: tl.constexpr, HIDDEN: tl.constexpr, OUTPUTS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    member, episodes, _ = get_tile(BLOCK)
    w_ir, w_iz, w_in = _load_gate_weights(input_weight, member, INPUTS, HIDDEN)
    w_hr, w_hz, w_hn = _load_gate_weights(hidden_weight, member, HIDDEN, HIDDEN)
    b_hn = load_matrix(hidden_bias, member, 1, HIDDEN)
    w_out = load_matrix(output_weight, member, HIDDEN, OUTPUTS)
    b_out = load_matrix(output_bias, member, 1, OUTPUTS)
    offsets = get_offsets(member * episode_count + episodes, HIDDEN)
    mask = (episodes < episode_count)[:, None]
    h = tl.load(hidden + offsets, mask, 0.0)
    inputs += member * member_stride
    for time in range(step_count):
        x = load_inputs(
            inputs, row_stride, scale, shift, member, episodes, episode_count, INPUT_SIZE, INPUTS
        )
        gates = _compute_gates(x.to(h.dtype), h, w_ir, w_iz, w_in, w_hr, w_hz, w_hn, b_hn)
        h = (gates[3] + gates[1] * (h - gates[3])).to(h.dtype)
        tl.store(next_hidden + offsets, h, mask)
        indices, is_valid = locate_readouts(
            time, member, episodes, episode_count, OUTPUT_SIZE, OUTPUTS
        )
        tl.store(readouts + indices, tl.dot(h, w_out) + b_out, is_valid)
        inputs += step_stride
        next_hidden += tl.num_programs(1) * episode_count * HIDDEN


@triton.jit(do_not_specialize=["step_count"])
def backward_kernel(
    inputs, step_stride, member_stride, row_stride, scale, shift,
    input_weight, hidden_weight, hidden_bias, output_weight, output_bias,
    hidden, readout_gradients, d_input_weight, d_hidden_weight, d_hidden_bias, d_output_weight,
    step_count, episode_count, INPUT_SIZE: tl.constexpr, OUTPUT_SIZE: tl.constexpr,
    INPUTS: tl.constexpr, HIDDEN: tl.constexpr, OUTPUTS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Write each program's own gradient sums. Without atomics, runs repeat exactly."""
    member, episodes, program = get_tile(BLOCK)
    w_ir, w_iz, w_in = _load_gate_weights(input_weight, member, INPUTS, HIDDEN)
    w_hr, w_hz, w_hn = _load_gate_weights(hidden_weight, member, HIDDEN, HIDDEN)
    b_hn = load_matrix(hidden_bias, member, 1, HIDDEN)
    w_actor = load_actor_weight(output_weight, member, OUTPUT_SIZE, HIDDEN, OUTPUTS)
    dtype: tl.constexpr = hidden.dtype.element_ty
    g_ir = tl.zeros((HIDDEN, INPUTS), tl.float32)
    g_hr = tl.zeros((HIDDEN, HIDDEN), tl.float32)
    g_iz, g_in, g_bn, g_hz, g_hn = g_ir, g_ir, g_ir, g_hr, g_hr
    g_out = tl.zeros((HIDDEN, OUTPUTS), tl.float32)
    d_hidden = tl.zeros((BLOCK, HIDDEN), tl.float32)
    mask = (episodes < episode_count)[:, None]
    for index in range(step_count):
        time = (step_count - 1 - index).to(tl.int64)
        pointer = inputs + time * step_stride + member * member_stride
        x = load_inputs(
            pointer, row_stride, scale, shift, member, episodes, episode_count, INPUT_SIZE, INPUTS
        )
        x = x.to(dtype)
        first_row = (time * tl.num_programs(1) + member) * episode_count
        h = tl.load(hidden + first_row * HIDDEN + get_offsets(episodes, HIDDEN), mask, 0.0)
        indices, is_valid = locate_readouts(
            time, member, episodes, episode_count, OUTPUT_SIZE, OUTPUTS
        )
        d_out = tl.load(readout_gradients + indices, is_valid, 0.0).to(dtype)
        # Recomputing the gates costs less than reading them from memory.
        reset, update, hidden_term, candidate = _compute_gates(
            x, h, w_ir, w_iz, w_in, w_hr, w_hz, w_hn, b_hn
        )
        g_out = tl.dot(tl.trans((candidate + update * (h - candidate)).to(dtype)), d_out, g_out)
        d_hidden = tl.dot(d_out, tl.trans(w_actor), d_hidden)
        d_candidate = d_hidden * (1 - update) * (1 - candidate * candidate)
        d_update = (d_hidden * (h - candidate) * update * (1 - update)).to(dtype)
        d_reset = (d_candidate * hidden_term * reset * (1 - reset)).to(dtype)
        d_term = (d_candidate * reset).to(dtype)
        d_hidden = tl.dot(d_reset, tl.trans(w_hr), d_hidden * update)
        d_hidden = tl.dot(d_term, tl.trans(w_hn), tl.dot(d_update, tl.trans(w_hz), d_hidden))
        g_ir, g_hr = tl.dot(tl.trans(d_reset), x, g_ir), tl.dot(tl.trans(d_reset), h, g_hr)
        g_iz, g_hz = tl.dot(tl.trans(d_update), x, g_iz), tl.dot(tl.trans(d_update), h, g_hz)
        g_bn, g_hn = tl.dot(tl.trans(d_term), x, g_bn), tl.dot(tl.trans(d_term), h, g_hn)
        g_in = tl.dot(tl.trans(d_candidate.to(dtype)), x, g_in)
    store_matrix(d_input_weight, 3 * program, g_ir, HIDDEN, INPUTS)
    store_matrix(d_input_weight, 3 * program + 1, g_iz, HIDDEN, INPUTS)
    store_matrix(d_input_weight, 3 * program + 2, g_in, HIDDEN, INPUTS)
    store_matrix(d_hidden_weight, 3 * program, g_hr, HIDDEN, HIDDEN)
    store_matrix(d_hidden_weight, 3 * program + 1, g_hz, HIDDEN, HIDDEN)
    store_matrix(d_hidden_weight, 3 * program + 2, g_hn, HIDDEN, HIDDEN)
    store_matrix(d_hidden_bias, program, g_bn, HIDDEN, INPUTS)
    store_matrix(d_output_weight, program, g_out, HIDDEN, OUTPUTS)
