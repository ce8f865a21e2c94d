"""`solve` against value iteration with bisection, and `QLearning` against a Python loop."""

import bisect
import random

import numpy as np
import torch
from torch import Tensor

from cptrl import FiniteMDP, tabular
from cptrl.envs import problems
from experiments.common.parallel import run_in_subprocess
from experiments.common.profiling import get_peak_memory_mb, time_call
from experiments.common.tables import Row

_DISCOUNT, _TOLERANCE = 0.99, 1e-6
_PREFERENCE = problems.grid_agents()[3]  # Prospect(0.8, 1.1, 5)


def run_benchmark(quick: bool) -> list[Row]:
    """Return one row per method and problem."""
    return [*_compare_planners(quick), *_measure_scaling(quick), *_compare_learners(quick)]


def _build_row(task: str, method: str, seconds: float, result: str) -> Row:
    return {"task": task, "method": method, "seconds": round(seconds, 3), "figure": result}


def _compare_planners(quick: bool) -> list[Row]:
    mdp = problems.grid_world(discount=0.8 if quick else _DISCOUNT)
    task = f"plan 81 states, γ = {mdp.discount}"
    tabular.solve(mdp, _PREFERENCE)  # the first call loads autograd
    seconds, solution = time_call(tabular.solve, mdp, _PREFERENCE)
    peer_seconds, q = time_call(_run_value_iteration, mdp)
    error = (q - solution.q).abs().max()
    return [
        _build_row(task, "value iteration with bisection", peer_seconds, f"differs by {error:.0e}"),
        _build_row(task, "solve", seconds, f"{peer_seconds / seconds:.0f} times as fast"),
    ]


def _run_value_iteration(mdp: FiniteMDP) -> Tensor:
    """Iterate on all state-action pairs at once, to a looser tolerance than `solve`'s."""
    values, tolerance = torch.zeros_like(mdp.start), _TOLERANCE * (1 - mdp.discount)
    while True:
        outcomes = mdp.rewards + mdp.discount * values[mdp.next_states]
        low, high = outcomes.aminmax(dim=-1, keepdim=True)
        while (high - low).max() > tolerance:
            middle = (low + high) / 2
            value = (mdp.probabilities * _PREFERENCE.utilities(outcomes - middle)).sum(-1, True)
            low, high = middle.where(value >= 0, low), high.where(value >= 0, middle)
        q = (low + high).squeeze(-1) / 2
        if (q.amax(-1) - values).abs().max() <= tolerance:
            return q
        values = q.amax(-1)


def _measure_scaling(quick: bool) -> list[Row]:
    rows = []
    for side in (10, 32) if quick else (100, 317):
        seconds, iterations, import_mb, peak_mb = run_in_subprocess(_solve_large_grid, side)
        result = (
            f"{iterations} iterations, peak {peak_mb:,.0f} MB, {import_mb:,.0f} MB of it imports"
        )
        rows.append(
            _build_row(f"plan {side * side:,} states, γ = {_DISCOUNT}", "solve", seconds, result)
        )
    return rows


def _solve_large_grid(side: int) -> tuple[float, int, float, float]:
    """Solve a random map with the default map's fraction of each cell type."""
    tabular.solve(problems.grid_world(), _PREFERENCE)
    import_mb = get_peak_memory_mb()
    cells = np.random.default_rng(0).choice(
        [*"XGg."], (side, side), p=np.divide([16, 1, 8, 56], 81)
    )
    mdp = problems.grid_world(cells, discount=_DISCOUNT, start_anywhere=True)
    seconds, solution = time_call(tabular.solve, mdp, _PREFERENCE)
    return seconds, solution.iterations, import_mb, get_peak_memory_mb()


def _compare_learners(quick: bool) -> list[Row]:
    mdp = problems.grid_world(start_anywhere=True)
    steps, task = 5000 if quick else 200_000, "Q-learning on the grid world"
    seconds, _ = time_call(_run_python_loop, mdp, steps)
    baseline_rate = steps / seconds
    rows = [_build_row(task, "plain Python loop", seconds, f"{baseline_rate:,.0f} steps/s")]
    for copies in None, 16_384:
        agent = tabular.QLearning(mdp, _PREFERENCE, device="cpu", copies=copies)
        rate = agent.learn(100 * steps).metrics["time/fps"]
        result = f"{rate:,.0f} steps/s, {rate / baseline_rate:.0f} times as many"
        method = f"QLearning, {copies or 'default'} copies"
        rows.append(_build_row(task, method, agent.metrics["time/time_elapsed"], result))
    return rows


def _run_python_loop(mdp: FiniteMDP, steps: int) -> None:
    """Run textbook Q-learning on a NumPy table, with the environment and utility inlined."""
    thresholds = mdp.probabilities.cumsum(-1)[..., :-1].tolist()
    next_states, rewards = mdp.next_states.tolist(), mdp.rewards.tolist()
    starts, is_absorbing = np.flatnonzero(mdp.start).tolist(), mdp.absorbing().tolist()
    rng = random.Random(0)
    gain, loss, aversion = map(float, _PREFERENCE.utility.parameters())
    q, visits = np.zeros((2, mdp.states, mdp.actions))
    state = rng.choice(starts)
    for _ in range(steps):
        action = rng.randrange(mdp.actions) if rng.random() < 0.5 else int(q[state].argmax())
        outcome = bisect.bisect(thresholds[state][action], rng.random())
        next_state, reward = next_states[state][action][outcome], rewards[state][action][outcome]
        td_error = reward + mdp.discount * q[next_state].max() - q[state, action]
        visits[state, action] += 1
        utility = td_error**gain if td_error >= 0 else -aversion * (-td_error) ** loss
        q[state, action] += 2 / (20 + visits[state, action]) * utility
        state = rng.choice(starts) if is_absorbing[state] else next_state
