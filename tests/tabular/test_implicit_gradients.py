import pytest
import torch

from cptrl import FiniteMDP, InputError, Preference, tabular, utility, weighting
from cptrl.envs import problems


def make_random_mdp(**options):
    """State 0 is riskless, action 2 is unavailable in state 1, and state 4 losses the episode."""
    generator = torch.Generator().manual_seed(0)
    probabilities = torch.rand(5, 3, 3, generator=generator, dtype=torch.float64) + 0.2
    probabilities[0, :, 1:], probabilities[1, 2] = 0, 0
    probabilities /= probabilities.sum(-1, keepdim=True).clamp(min=1e-9)
    next_states = torch.randint(5, (5, 3, 3), generator=generator)
    rewards = torch.randn(5, 3, 3, generator=generator, dtype=torch.float64)
    return FiniteMDP(probabilities, next_states, rewards, 1, 0.9, terminal=[4], **options)


def assert_matches_finite_differences(compute_q, tensors):
    def compute_loss():
        q = compute_q().nan_to_num(neginf=0.0).flatten()
        return (q * torch.arange(len(q)).to(q).cos()).sum()

    gradients = torch.autograd.grad(compute_loss(), tensors)
    with torch.no_grad():
        for tensor, gradient in zip(tensors, gradients, strict=True):
            direction, losses = torch.arange(1, tensor.numel() + 1).to(tensor).sin(), []
            for step in (1e-6, -2e-6, 1e-6):
                tensor += step * direction.view_as(tensor)
                losses.append(compute_loss())
            expected = float(losses[0] - losses[1]) / 2e-6
            assert float(gradient.flatten() @ direction) == pytest.approx(expected, 1e-5, 1e-6)


PREFERENCES = {
    "steep at 0": lambda: Preference(utility.Prospect(0.6, 0.8, 2), reference=0.2),
    "flat at 0": lambda: Preference(utility.Prospect(1.5, 1.2, 0.7)),
    "log-prospect": lambda: Preference(utility.LogProspect(1.1, 2, 0.5, 0.8)),
    "entropic at 0": lambda: Preference.entropic(0),
    "logarithmic": lambda: Preference(utility.Logarithmic(0.3)),
    "weighted": lambda: Preference.tversky_kahneman(-0.1),
    "dual": lambda: Preference(None, weighting.Dual(weighting.Prelec()), weighting.Wang(0.3)),
    "cvar": lambda: Preference(
        None, weighting.GoldsteinEinhorn(), weighting.PiecewiseLinear([(0.37, 0.6)])
    ),
    "batch": lambda: Preference(utility.Prospect([[0.7], [1.3]], 0.9, [[[2.0]], [[0.5]]])),
}


@pytest.mark.parametrize("horizon", [None, 3])
@pytest.mark.parametrize("name", PREFERENCES)
def test_every_gradient_matches_finite_differences(name, horizon, device):
    mdp, preference = make_random_mdp(horizon=horizon).to(device), PREFERENCES[name]().to(device)
    discount = mdp.start.new_tensor(0.85, requires_grad=True)
    rewards = mdp.rewards.clone().requires_grad_()
    assert_matches_finite_differences(
        lambda: tabular.differentiable_q(
            mdp, preference, discount=discount, rewards=rewards, tolerance=0
        ),
        [*preference.requires_grad_().parameters(), discount, rewards],
    )


@pytest.mark.parametrize("name", ["steep at 0", "weighted"])
def test_an_acceptance_level_makes_riskless_rows_depend_on_the_utility(name):
    mdp, preference = make_random_mdp(), PREFERENCES[name]().requires_grad_()
    level = torch.tensor(-0.3, dtype=torch.float64, requires_grad=True)
    assert_matches_finite_differences(
        lambda: tabular.differentiable_q(mdp, preference, level, tolerance=0),
        [*preference.parameters(), level],
    )


@pytest.mark.parametrize("agent", [0, 3])
def test_absorbing_cells_keep_the_grid_world_s_gradient_finite(agent):
    mdp, preference = problems.grid_world(), problems.grid_agents()[agent].requires_grad_()
    assert_matches_finite_differences(
        lambda: tabular.differentiable_q(mdp, preference, tolerance=0), [*preference.parameters()]
    )


def test_a_batch_of_discounts_matches_separate_solves():
    preference = problems.grid_agents()[3]
    batch = tabular.solve(problems.grid_world(), preference, discount=[[0.5], [0.9]]).q
    for q, discount in zip(batch, (0.5, 0.9), strict=True):
        expected = tabular.solve(problems.grid_world(discount=discount), preference).q
        torch.testing.assert_close(q, expected)
    with pytest.raises(InputError, match="discount must"):
        tabular.solve(problems.grid_world(), preference, discount=1.1)


def test_an_improper_policy_has_no_gradient():
    mdp = FiniteMDP.from_outcomes([[[(1, 0, 0)]]])
    with pytest.raises(InputError, match="no gradient"):
        tabular.differentiable_q(mdp, Preference())


def test_each_planner_rejects_the_other_valuation():
    with pytest.raises(InputError, match="fitted under the total"):
        tabular.solve(problems.ride_sharing(), Preference(valuation="total"))
    with pytest.raises(InputError, match="fitted under the nested"):
        tabular.optimal_plan(problems.one_choice(), Preference(valuation="nested"))


def test_rewards_may_be_an_array():
    mdp = make_random_mdp()
    doubled = tabular.differentiable_q(mdp, Preference(), rewards=2 * mdp.rewards.numpy())
    torch.testing.assert_close(doubled, 2 * tabular.solve(mdp, Preference()).q)
