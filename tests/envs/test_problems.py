"""The optima of the finite problems are checked in tests/tabular/test_planning.py."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from cptrl.envs import problems

UP, RIGHT, DOWN, LEFT = range(4)


@pytest.mark.parametrize(
    ("mdp", "route", "expected_returns"),
    [
        (problems.scaling_grid(4), [UP, RIGHT, RIGHT, DOWN], [0, 1]),
        (problems.busy_town(), [RIGHT, RIGHT], [-9, 5]),
        (problems.busy_town(), [UP, RIGHT, RIGHT, DOWN], [3]),
        (problems.busy_town(), [DOWN, LEFT], [-21]),
        (problems.busy_city(), [DOWN, RIGHT, RIGHT, RIGHT], [-9, 6]),
        (problems.casino(), [1, 1, 0], [-20, 0, 20]),
    ],
)
def test_routes_have_expected_returns(mdp, route, expected_returns, device):
    generator = torch.Generator(device).manual_seed(0)
    step, returns = mdp.to(device).reset(500, generator), 0
    for action in route:
        assert step.done is None or not step.done.any()
        step = mdp.step(step.state, torch.full((500,), action, device=device), generator)
        returns += step.reward
    assert step.done.all()
    assert returns.unique().tolist() == expected_returns


@pytest.mark.parametrize(
    ("charge", "demand", "action", "reward", "next_charge"),
    [
        (4, 1, 2, 2 * 0.03695, 3.5),
        (4, 1, 8, 5.5 * 0.03695 - 0.25, 0),
        (0, 3, 0, -0.5 * 0.253 - 0.05, 0),
        (14, 0, -1, -0.253, 15),
    ],
)
def test_electricity_matches_closed_form_steps(charge, demand, action, reward, next_charge, device):
    state = torch.tensor([[1, charge, 2.5, demand, 0.03695]], device=device)
    env, sold = problems.Electricity().to(device), torch.tensor([[action]], device=device)
    step = env.step(state, sold, torch.Generator(device))
    assert step.reward.item() == pytest.approx(reward, abs=1e-6)
    assert step.observation[0, [0, 1, 2, 4]].tolist() == pytest.approx(
        [2, next_charge, 4.33, 0.01254]
    )


def test_electricity_demand_is_a_censored_normal(device):
    generator = torch.Generator(device).manual_seed(0)
    demand = problems.Electricity().to(device).reset(200_000, generator).observation[:, 3]
    assert (demand == 0).double().mean().item() == pytest.approx(0.1587, abs=0.004)  # Φ(-1)
    assert demand.mean().item() == pytest.approx(1.0833, abs=0.01)  # Φ(1) + its density at 1


@pytest.mark.parametrize(
    ("preference", "weight_of_best", "weight_of_worst"),
    [
        (problems.seeking(), 0.5, 0.5 / 9),
        (problems.averse(), 0.05, 0.55),
        (problems.very_seeking(), 0.9, 0.1 / 9),
        (problems.very_averse(), 0.01, 0.91),
    ],
)
def test_named_preferences_weigh_the_extreme_tenths(preference, weight_of_best, weight_of_worst):
    values = preference.value([[1, 0], [-1, 0]], [0.1, 0.9])
    assert values.tolist() == pytest.approx([weight_of_best, -weight_of_worst])


def test_random_problems_are_reproducible_and_varied():
    mdps, preferences = zip(*map(problems.random_problem, range(60)), strict=True)
    scales = [mdp.rewards.abs().max() for mdp in mdps]
    repeated, preference = problems.random_problem(7)
    assert repeated.rewards.equal(mdps[7].rewards)
    assert repr(preference) == repr(preferences[7])
    assert min(scales) < 0.01 < 100 < max(scales)
    assert len({type(sampled.utility) for sampled in preferences}) == 5
    assert len({type(sampled.gain_weight) for sampled in preferences}) == 7


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        self.names.add(operator.overloadpacket.__name__)
        return operator(*arguments, **(keywords or {}))


@pytest.mark.parametrize(
    "env", [problems.Electricity(), problems.ride_sharing(), problems.grid_world(horizon=3)]
)
def test_reset_and_step_can_be_captured_in_a_cuda_graph(env, device):
    env, generator = env.to(device), torch.Generator(device)
    action = torch.ones(4, *env.action_space.shape, dtype=torch.int64, device=device)
    # A tensor created without an explicit device lands on the meta device, and fails below.
    with torch.device("meta"), OperatorRecorder() as recorder:
        step = env.step(env.reset(4, generator).state, action, generator)
    assert step.reward.isfinite().all()
    assert not recorder.names & {"_local_scalar_dense", "item", "nonzero", "lift_fresh", "index"}
