"""The gradient against exact enumeration, on a problem small enough to list every batch."""

import itertools
import math
from types import SimpleNamespace

import pytest
import torch
from gymnasium.spaces import Box, Discrete

import cptrl
from cptrl.algorithms.advantages import potential
from cptrl.algorithms.advantages.annealing import compute_annealed_phi
from cptrl.algorithms.cptpg.trainer import Trainer
from cptrl.envs import problems
from cptrl.envs.batched import Step
from cptrl.rollouts.collection import collect_rollouts
from cptrl.rollouts.member_envs import MemberEnvs
from cptrl.utils.distributed import ProcessGroup

TK = cptrl.Preference.tversky_kahneman()
REWARDS = torch.tensor([[0.4, -0.1], [2.0, -1.3]])  # by action, then by a fair coin


class TwoBets:
    """Twice, choose a small bet or a large one. The coins are given, so episodes can be listed."""

    observation_space, action_space, horizon = Box(0, 1, (1,)), Discrete(2), 2

    def __init__(self, coins=None):
        self.coins = coins

    def reset(self, episodes, generator):
        return Step(0, torch.zeros(episodes, 1))

    def step(self, time, action, generator):
        random_coin = torch.randint(2, action.shape, generator=generator)
        coin = random_coin if self.coins is None else self.coins[time]
        return Step(time + 1, torch.zeros(len(action), 1), REWARDS[action, coin])


def create_random_trainer(**settings):
    """A trainer with a random policy, at the end of its schedule, where the learning rate is 0."""
    agent = cptrl.CPTPG(TwoBets(), TK, device="cpu", hidden_size=4, **settings)
    generator = torch.Generator().manual_seed(1)
    for parameter in agent.last_policy.parameters():
        parameter.data.normal_(0, 0.5, generator=generator)
    trainer = Trainer([agent], agent.processes)
    trainer.prepare_iteration([1])
    return trainer


def enumerate_episodes(trainer):
    """All 16 episodes, and their differentiable probabilities."""
    choices = torch.tensor(list(itertools.product((0, 1), repeat=4))).T
    noise = SimpleNamespace(generate=lambda *_: choices[:2].view(2, 1, 1, 16) * 0.999999)
    policy = trainer.members[0].last_policy
    envs = MemberEnvs([TwoBets(choices[2:])], policy)
    batch = collect_rollouts(envs, [torch.Generator()], trainer.backend, 16, noise)
    probabilities = policy(batch.inputs[:, 0])[0].action_parameters.softmax(1)
    return batch, probabilities.gather(1, batch.raw_actions[:, 0]).prod(0)[0].double() / 4


def differentiate(value, trainer):
    parameters = list(trainer.members[0].last_policy.parameters())
    return torch.cat(
        [x.flatten() for x in torch.autograd.grad(value, parameters, retain_graph=True)]
    )


def estimate_gradient(trainer, batch):
    """The learner's gradient of the CPT value, in the preference's own units."""
    gradient = trainer.updater.update(batch, trainer.schedule, has_activations=False).gradient[0]
    *body, weight, bias = gradient.split([x.numel() for x in trainer.state.policy.parameters()])
    weight[-trainer.updater.settings.hidden_size :], bias[-1] = 0, 0  # the critic's
    return -torch.cat([*body, weight, bias]) * trainer.state.scale().item() * len(batch.rewards)


def compute_expectations(trainer, episodes, probabilities, n):
    """The exact means of the gradient estimate and of Ĉ, over every batch of n episodes."""
    gradient = value = 0
    for indices in map(list, itertools.combinations_with_replacement(range(16), n)):
        repeats = math.prod(math.factorial(indices.count(i)) for i in set(indices))
        probability = math.factorial(n) / repeats * probabilities[indices].prod()
        batch = episodes.select_episodes(indices)
        gradient = gradient + probability.item() * estimate_gradient(trainer, batch)
        value = value + probability * TK.value(batch.compute_returns()[0])
    return gradient, value


def test_leave_one_out_advantages_are_unbiased_for_the_batch_value():
    trainer = create_random_trainer(credit="episode", learning_rate=0)
    reference = create_random_trainer()
    gradient, value = compute_expectations(trainer, *enumerate_episodes(reference), n=3)
    torch.testing.assert_close(gradient, differentiate(value, reference), atol=1e-5, rtol=0)


@pytest.mark.parametrize("credit", ["step", "step, smoothed", "episode", "published"])
def test_the_bias_vanishes_as_the_batch_grows(credit, monkeypatch):
    if credit.endswith("smoothed"):
        monkeypatch.setattr(potential, "_MIN_STEPS_FOR_NORMAL", 1)
    trainer = create_random_trainer(credit=credit.partition(",")[0], gae_lambda=1)
    episodes, probabilities = enumerate_episodes(trainer)
    exact = differentiate(TK.value(episodes.compute_returns()[0], probabilities), trainer)

    def measure_error(gradient):
        return ((gradient - exact).norm() / exact.norm()).item()

    def measure_bias(n):  # on a batch without sampling noise
        counts = (probabilities.detach() * n).round().long()
        batch = episodes.select_episodes(torch.arange(16).repeat_interleave(counts))
        return measure_error(estimate_gradient(trainer, batch))

    pair_bias = measure_error(compute_expectations(trainer, episodes, probabilities, n=2)[0])
    assert pair_bias > measure_bias(2_000) > measure_bias(100_000)
    assert measure_bias(100_000) < 1e-3


def test_sampled_per_step_gradients_average_to_the_exact_one():
    trainer, estimates = create_random_trainer(gae_lambda=1), []
    episodes, probabilities = enumerate_episodes(trainer)
    exact = differentiate(TK.value(episodes.compute_returns()[0], probabilities), trainer)
    for trainer.members[0].iteration_count in range(40):
        trainer.prepare_iteration([1])
        estimates.append(estimate_gradient(trainer, trainer.collect_batch(8192)[0]))
    error = torch.stack(estimates).std(0) / math.sqrt(40)
    assert ((torch.stack(estimates).mean(0) - exact).abs() <= 4 * error + 1e-6).all()
    assert error.norm() < 0.05 * exact.norm()


def test_the_potential_of_a_random_walk_is_its_expected_utility():
    """Loss aversion λ makes that m - (λ - 1) E max(-X, 0), for a normal X of mean m."""
    preference = cptrl.Preference(cptrl.utility.Prospect(1, 1, 3))
    rewards = 0.1 + torch.randn(16, 1, 50_000, generator=torch.Generator().manual_seed(0))
    cumulative, returns = rewards.cumsum(0) - rewards, rewards.sum(0)
    ranking = preference.rank(returns)
    phi = compute_annealed_phi(ranking, returns.double(), torch.ones((), dtype=torch.float64))
    arguments = preference, ranking, phi, cumulative, returns, ProcessGroup()
    actual = potential.compute_expected_potential(*arguments)
    steps_left = torch.arange(16.0, 0, -1).view(-1, 1, 1)
    mean, normal = cumulative + 0.1 * steps_left, torch.distributions.Normal(0, steps_left.sqrt())
    losses = steps_left * normal.log_prob(mean).exp() - mean * normal.cdf(-mean)
    assert (actual + phi.mean - (mean - 2 * losses)).abs().quantile(0.999) < 0.1


def test_reuse_keeps_phi_with_the_moving_policy():
    """On a frozen φ, many steps on one batch would run past the optimum of 0.8 to certainty."""
    case = problems.cases()["one-choice"]
    settings = {"epochs": 150, "clip_range": 10, "exploration": 0, "easing": 0}
    agent = cptrl.CPTPG(case.env, case.preference, "mlp", batch_episodes=8192, **settings).learn(1)
    assert agent.distribution(0)[0][0] == pytest.approx(0.8, abs=0.1)


@pytest.mark.parametrize("policy", ["gru", "mlp"])
def test_chunks_leave_the_gradient_unchanged(policy, make_prices, create_trainer):
    market, gradients = cptrl.trading.Market(make_prices(), horizon=20), []
    checkpoint = cptrl.CPTPG(market, TK, policy, device="cpu").learn(5000).create_checkpoint()
    for chunk_steps in (10**6, 1500, 1):
        agent = cptrl.CPTPG(market, TK, policy, device="cpu", chunk_steps=chunk_steps)
        agent.restore(checkpoint)
        gradients.append(create_trainer(agent).run_iteration(200).gradient)
    for chunked in gradients[1:]:
        torch.testing.assert_close(chunked, gradients[0], atol=1e-6, rtol=1e-4)
