"""The MLP's forward and backward passes, one kernel each.

They take the arguments of the GRU's kernels, and ignore `hidden`: nothing is stored.
"""

import triton
import triton.language as tl

from cptrl.rollouts.backends.triton.common_kernels import (
    get_tile,
    load_actor_weight,
    load_inputs,
    load_matrix,
    locate_readouts,
    store_matrix,
)


@triton.jit
def _compute_layers(x, w_1, w_2, b_2):
    first = tl.maximum(tl.dot(x, w_1), 0.0).to(x.dtype)
    return first, tl.maximum(tl.dot(first, w_2) + b_2, 0.0).to(x.dtype)


@triton.jit(do_not_specialize=["step_count"])
def forward_kernel(
    inputs, step_stride, member_stride, row_stride, scale, shift,
    input_weight, hidden_weight, hidden_bias, output_weight, output_bias,
    hidden, next_hidden, readouts, step_count, episode_count,
    INPUT_SIZE: tl.constexpr, OUTPUT_SIZE: tl.constexpr,
    INPUTS: tl.constexpr, HIDDEN: tl.constexpr, OUTPUTS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    member, episodes, _ = get_tile(BLOCK)
    w_1 = load_matrix(input_weight, member, INPUTS, HIDDEN)
    w_2 = load_matrix(hidden_weight, member, HIDDEN, HIDDEN)
    b_2 = load_matrix(hidden_bias, member, 1, HIDDEN)
    w_out = load_matrix(output_weight, member, HIDDEN, OUTPUTS)
    b_out = load_matrix(output_bias, member, 1, OUTPUTS)
    inputs += member * member_stride
    for time in range(step_count):
        x = load_inputs(
            inputs, row_stride, scale, shift, member, episodes, episode_count, INPUT_SIZE, INPUTS
        )
        layers = _compute_layers(x.to(w_1.dtype), w_1, w_2, b_2)
        indices, is_valid = locate_readouts(
            time, member, episodes, episode_count, OUTPUT_SIZE, OUTPUTS
        )
        tl.store(readouts + indices, tl.dot(layers[1], w_out) + b_out, is_valid)
        inputs += step_stride


@triton.jit(do_not_specialize=["step_count"])
def backward_kernel(
    inputs, step_stride, member_stride, row_stride, scale, shift,
    input_weight, hidden_weight, hidden_bias, output_weight, output_bias,
    hidden, readout_gradients, d_input_weight, d_hidden_weight, d_hidden_bias, d_output_weight,
    step_count, episode_count, INPUT_SIZE: tl.constexpr, OUTPUT_SIZE: tl.constexpr,
    INPUTS: tl.constexpr, HIDDEN: tl.constexpr, OUTPUTS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    member, episodes, program = get_tile(BLOCK)
    w_1 = load_matrix(input_weight, member, INPUTS, HIDDEN)
    w_2 = load_matrix(hidden_weight, member, HIDDEN, HIDDEN)
    b_2 = load_matrix(hidden_bias, member, 1, HIDDEN)
    w_actor = load_actor_weight(output_weight, member, OUTPUT_SIZE, HIDDEN, OUTPUTS)
    dtype: tl.constexpr = input_weight.dtype.element_ty
    g_1 = tl.zeros((HIDDEN, INPUTS), tl.float32)
    g_2 = tl.zeros((HIDDEN, HIDDEN), tl.float32)
    g_bias = tl.zeros((HIDDEN, INPUTS), tl.float32)
    g_out = tl.zeros((HIDDEN, OUTPUTS), tl.float32)
    inputs += member * member_stride
    for time in range(step_count):
        x = load_inputs(
            inputs, row_stride, scale, shift, member, episodes, episode_count, INPUT_SIZE, INPUTS
        )
        x = x.to(dtype)
        first, second = _compute_layers(x, w_1, w_2, b_2)
        indices, is_valid = locate_readouts(
            time, member, episodes, episode_count, OUTPUT_SIZE, OUTPUTS
        )
        d_out = tl.load(readout_gradients + indices, is_valid, 0.0).to(dtype)
        d_second = tl.where(second > 0, tl.dot(d_out, tl.trans(w_actor)), 0.0).to(dtype)
        d_first = tl.where(first > 0, tl.dot(d_second, tl.trans(w_2)), 0.0).to(dtype)
        g_out = tl.dot(tl.trans(second), d_out, g_out)
        g_2, g_bias = tl.dot(tl.trans(d_second), first, g_2), tl.dot(tl.trans(d_second), x, g_bias)
        g_1 = tl.dot(tl.trans(d_first), x, g_1)
        inputs += step_stride
    store_matrix(d_input_weight, program, g_1, HIDDEN, INPUTS)
    store_matrix(d_hidden_weight, program, g_2, HIDDEN, HIDDEN)
    store_matrix(d_hidden_bias, program, g_bias, HIDDEN, INPUTS)
    store_matrix(d_output_weight, program, g_out, HIDDEN, OUTPUTS)
