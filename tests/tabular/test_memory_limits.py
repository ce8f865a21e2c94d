import numpy as np
import pytest

from cptrl import FiniteMDP, InputError, Preference, tabular
from cptrl.envs import problems
from cptrl.utils import devices

OVERSIZED, NEUTRAL = 10**13, Preference()
BET = [(0.5, 0, -1), (0.5, 0, 1)]
INFINITE_HORIZON = FiniteMDP.from_outcomes([[BET]], discount=0.9)
LONG_HORIZON = FiniteMDP.from_outcomes([[BET]], discount=0.9, horizon=OVERSIZED)


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda: problems.casino(OVERSIZED), "rounds"),
        (lambda: problems.scaling_grid(OVERSIZED), "size"),
        (lambda: problems.ride_sharing(waits=OVERSIZED), "waits"),
        (lambda: FiniteMDP.from_outcomes([{OVERSIZED: BET}]), "actions from 0"),
        (lambda: tabular.solve(LONG_HORIZON, NEUTRAL), "horizon"),
        (lambda: tabular.value_bounds(LONG_HORIZON, [[1]], NEUTRAL), "horizon"),
        (
            lambda: tabular.optimal_plan(problems.casino(), problems.averse(), starts=OVERSIZED),
            "starts",
        ),
        (lambda: tabular.simulate(INFINITE_HORIZON, [[1]], OVERSIZED), "episodes"),
        (lambda: tabular.simulate(LONG_HORIZON, [[1]]), "horizon"),
        (lambda: tabular.QLearning(INFINITE_HORIZON, NEUTRAL, copies=OVERSIZED).learn(1), "copies"),
    ],
)
def test_an_oversized_argument_raises(call, advice):
    with pytest.raises(InputError, match=f"GB of memory.*{advice}"):
        call()


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda: tabular.return_distribution(LONG_HORIZON, [[1]], OVERSIZED), "round the rewards"),
        (
            lambda: tabular.optimal_plan(LONG_HORIZON, NEUTRAL, max_branches=OVERSIZED),
            "round the rewards",
        ),
        (lambda: tabular.simulate(INFINITE_HORIZON, [[1]], 1000), "episodes"),
        (
            lambda: tabular.solve(INFINITE_HORIZON, Preference(reference=np.zeros((20_000, 1)))),
            "fewer",
        ),
        (lambda: tabular.differentiable_q(problems.grid_world(horizon=2), NEUTRAL), "horizon"),
        (lambda: problems.grid_world(["S" * 20] * 20), "smaller map"),
    ],
)
def test_allocation_beyond_the_memory_limit_raises(call, advice, monkeypatch):
    monkeypatch.setattr(devices, "get_memory_capacity", lambda device: 1_000_000)
    with pytest.raises(InputError, match=f"GB of memory.*{advice}"):
        call()
