"""The fastest peer: the standard workload as one jit-compiled JAX program, in PureJaxRL's style.

It does slightly less than cptrl must (no critic, logging or borrowing, and a mean baseline in
place of the CPT coefficients), so the comparison favours it. Compilation is not timed.
"""

import statistics
import time
from typing import Any

import jax
import jax.numpy as jnp
import optax

BAR_COUNT, FEATURE_COUNT, HORIZON, HIDDEN_SIZE, FEE = 20_000, 5, 128, 64, 5e-4
POSITIONS = jnp.array([-1.0, 0.0, 1.0])


def apply_gru(params: Any, hidden_state: Any, x: Any) -> Any:
    input_gates = jnp.split(x @ params["input"], 3, axis=1)
    hidden_gates = jnp.split(hidden_state @ params["hidden"], 3, axis=1)
    reset_gate = jax.nn.sigmoid(input_gates[0] + hidden_gates[0])
    update_gate = jax.nn.sigmoid(input_gates[1] + hidden_gates[1])
    candidate = jnp.tanh(input_gates[2] + reset_gate * hidden_gates[2])
    hidden_state = candidate + update_gate * (hidden_state - candidate)
    return hidden_state, hidden_state @ params["head"]


def apply_mlp(params: Any, hidden_state: Any, x: Any) -> Any:
    return hidden_state, jnp.tanh(jnp.tanh(x @ params["input"]) @ params["hidden"]) @ params["head"]


def measure_throughput(
    policy: str = "gru", episode_count: int = 1024, agent_count: int = 1
) -> float:
    """Return the median training steps per second of a `"gru"` or `"mlp"` policy.

    Several agents are trained by `jax.vmap`.
    """
    cell, width = (apply_gru, 3 * HIDDEN_SIZE) if policy == "gru" else (apply_mlp, HIDDEN_SIZE)
    keys = jax.random.split(jax.random.key(0), 5)
    features = jax.random.normal(keys[0], (BAR_COUNT, FEATURE_COUNT))
    growth = jnp.exp(0.01 * jax.random.normal(keys[1], (BAR_COUNT,)))
    params = {
        "input": 0.1 * jax.random.normal(keys[2], (FEATURE_COUNT + 3, width)),
        "hidden": 0.1 * jax.random.normal(keys[3], (HIDDEN_SIZE, width)),
        "head": 0.1 * jax.random.normal(keys[4], (HIDDEN_SIZE, len(POSITIONS))),
    }

    def compute_loss(params: Any, key: Any) -> Any:
        start_key, action_key = jax.random.split(key)
        start = jax.random.randint(start_key, (episode_count,), 0, BAR_COUNT - HORIZON)

        def step(carry: Any, inputs: Any) -> Any:
            hidden_state, target, exposure, cumulative_reward, log_prob = carry
            t, uniform = inputs
            x = jnp.concatenate(
                [features[start + t], jnp.stack([target, exposure, cumulative_reward], 1)], 1
            )
            hidden_state, logits = cell(params, hidden_state, x)
            log_p = jax.nn.log_softmax(logits)
            cumulative = jnp.cumsum(jnp.exp(jax.lax.stop_gradient(log_p)), 1)
            action = (cumulative[:, :-1] < uniform[:, None]).sum(1)
            new_target = POSITIONS[action]
            position = jnp.where(new_target != target, new_target, exposure)
            wealth = 1 + position * (growth[start + t] - 1)
            cumulative_reward += jnp.log(wealth * (1 - FEE * jnp.abs(position - exposure)))
            log_prob += jnp.take_along_axis(log_p, action[:, None], 1)[:, 0]
            return (
                hidden_state,
                new_target,
                position * growth[start + t] / wealth,
                cumulative_reward,
                log_prob,
            ), None

        zeros = jnp.zeros(episode_count)
        carry = (jnp.zeros((episode_count, HIDDEN_SIZE)), zeros, zeros, zeros, zeros)
        noise = jax.random.uniform(action_key, (HORIZON, episode_count))
        (*_, cumulative_reward, log_prob), _ = jax.lax.scan(
            step, carry, (jnp.arange(HORIZON), noise)
        )
        return -((cumulative_reward - cumulative_reward.mean()) * log_prob).mean()

    optimizer = optax.adam(1e-3)

    def update(params: Any, state: Any, key: Any) -> Any:
        updates, state = optimizer.update(jax.grad(compute_loss)(params, key), state)
        return optax.apply_updates(params, updates), state

    compiled = jax.jit(jax.vmap(update) if agent_count > 1 else update)
    state, seconds = optimizer.init(params), []
    if agent_count > 1:
        params, state = jax.tree.map(lambda x: jnp.stack([x] * agent_count), (params, state))
    for i in range(11):
        key = jax.random.split(jax.random.key(i), agent_count if agent_count > 1 else ())
        start_time = time.perf_counter()
        params, state = jax.block_until_ready(compiled(params, state, key))
        seconds.append(time.perf_counter() - start_time)
    return agent_count * episode_count * HORIZON / statistics.median(seconds[1:])
