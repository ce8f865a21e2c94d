import copy
import math

import pytest
import torch
from gymnasium.spaces import Box, Discrete
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import cptrl
from cptrl import CPTPG, InputError, Population, Preference
from cptrl.envs import problems
from cptrl.envs.batched import Step
from cptrl.storage import agent_file
from cptrl.training import checkpoints

TK = Preference.tversky_kahneman()
PREFERENCES = [TK, Preference.cvar(0.3)]


class CountdownEnv:
    """It keeps its state in an attribute, so members cannot share one instance."""

    observation_space, action_space, horizon = Box(0, 1, (1,)), Discrete(2), 3

    def reset(self, episodes, generator):
        self.level = torch.rand(episodes, generator=generator, device=generator.device)
        return Step(None, self.level[:, None])

    def step(self, state, action, generator):
        self.level = self.level * 0.5
        return Step(None, self.level[:, None], (self.level - 0.2) * action)


def flatten_weights(agent):
    return torch.cat([x.flatten() for x in agent.last_policy.parameters()]).detach()


def assert_follows(member, alone):
    assert member.num_timesteps == alone.num_timesteps
    assert member.best_timestep == alone.best_timestep
    tolerance = 1e-4 if member.device.type == "cpu" else 2e-2
    assert (
        flatten_weights(member).dist(flatten_weights(alone))
        < tolerance * flatten_weights(alone).norm()
    )
    expected = alone.metrics["rollout/cpt_value"]
    assert member.metrics["rollout/cpt_value"] == pytest.approx(
        expected, rel=tolerance, abs=tolerance
    )


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("market", {}),
        ("market", {"policy": "mlp", "epochs": 2}),
        ("market", {"policy": nn.LSTM(6, 4), "credit": "episode"}),
        ("casino", {}),
        ("casino", {"policy": "tabular"}),
        ("electricity", {}),
        ("countdown", {"markov": True}),
        ("gymnasium", {"horizon": 10}),
    ],
)
def test_each_member_follows_the_agent_trained_alone(name, settings, make_prices, device):
    env = {
        "market": cptrl.trading.Market(make_prices(lag=1), horizon=16),
        "casino": problems.casino(3),
        "electricity": problems.Electricity(),
        "countdown": CountdownEnv(),
        "gymnasium": "CartPole-v1",
    }[name]
    steps, settings = (
        3000 if name in ("market", "electricity") else 500,
        settings | {"device": device},
    )
    population = Population(env, PREFERENCES, seeds=[3, 4], hidden_size=8, **settings).learn(steps)
    for index in (1, 2):
        alone = CPTPG(env, PREFERENCES[index // 2], seed=3 + index % 2, hidden_size=8, **settings)
        assert_follows(population.agents[index], alone.learn(steps))
    if name == "market":  # the seeds and the preferences share each call of step
        assert population.agents[0].cohort.trainer.envs.group_sizes == [4]


def test_members_may_have_their_own_data_and_budget(make_prices, device):
    spans = cptrl.trading.Market(make_prices(), horizon=8).split(0.3, 0.3)
    arguments = {"device": device, "hidden_size": 8, "batch_episodes": 32}
    population = Population(list(spans[:2]), TK, validation_env=list(spans[1:]), **arguments)
    population.learn([2000, 3500])
    for index, steps in enumerate([2000, 3500]):
        alone = CPTPG(spans[index], TK, validation_env=spans[index + 1], **arguments).learn(steps)
        assert_follows(population.agents[index], alone)
        assert population.agents[index].data_ranges == alone.data_ranges


def test_a_nan_in_one_member_leaves_the_others_unchanged(make_prices, device):
    market = cptrl.trading.Market(make_prices(), horizon=16, continuous=True)
    expected, actual = (Population(market, TK, range(3), device=device) for _ in range(2))
    actual.agents[1].policy.readout.weight.data.fill_(math.nan)
    with pytest.raises(InputError, match=r"agents \[1\].*NaN"):
        actual.learn(3000)
    expected.learn(3000)
    for index in (0, 2):
        assert_follows(actual.agents[index], expected.agents[index])


def test_any_checkpoint_resumes_exactly(tmp_path, monkeypatch, device):
    env, written = problems.casino(3), []
    monkeypatch.setattr(checkpoints, "_MAX_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(checkpoints, "_TIME_FRACTION", math.inf)
    expected = Population(
        env, PREFERENCES, range(2), hidden_size=4, validation_env=env, device=device
    )
    with monkeypatch.context() as patch:
        patch.setattr(agent_file, "write_atomically", lambda path, content: written.append(content))
        expected.learn(700, checkpoint=tmp_path / "unused")
    for content in (written[0], written[len(written) // 2], written[-1]):
        (tmp_path / "saved").write_bytes(content)
        resumed = cptrl.load(tmp_path / "saved", env, validation_env=env, device=device).resume()
        torch.testing.assert_close(
            resumed.state_dict()[1], expected.state_dict()[1], atol=0, rtol=0
        )
        assert [x.best_value for x in resumed.agents] == [x.best_value for x in expected.agents]


def test_members_are_ordinary_agents_with_one_tensorboard_run_each(tmp_path):
    env = problems.house_money()
    population = Population(env, PREFERENCES, range(2), tensorboard_log=tmp_path / "logs").learn(
        500
    )
    directories = sorted((tmp_path / "logs").iterdir())
    assert len(directories) == 4
    for agent, directory in zip(population.agents, directories, strict=True):
        last = EventAccumulator(str(directory)).Reload().Scalars("rollout/cpt_value")[-1]
        assert last.step == agent.num_timesteps
        assert last.value == pytest.approx(agent.metrics["rollout/cpt_value"])
    member, neighbor = population.agents[2:]
    member.save(tmp_path / "member")
    before, loaded = flatten_weights(neighbor).clone(), cptrl.load(tmp_path / "member", env)
    assert flatten_weights(member.learn(300)).equal(flatten_weights(loaded.learn(300)))
    assert flatten_weights(neighbor).equal(before)
    assert population.learn(100).agents[2].num_timesteps > neighbor.num_timesteps


def test_agents_with_different_settings_train_together():
    env, variants = problems.casino(3), [{}, {"markov": True}, {"learning_rate": 0.01}, {"seed": 1}]
    population = Population.from_agents([CPTPG(env, TK, **x) for x in variants]).learn(500)
    for member, settings in zip(population.agents, variants, strict=True):
        assert_follows(member, CPTPG(env, TK, **settings).learn(500))


def test_a_callback_can_stop_a_population():
    population = Population(problems.one_choice(), TK, range(2), batch_episodes=10)
    population.learn(1e6, lambda population: population.num_timesteps < 30)
    assert [agent.num_timesteps for agent in population.agents] == [30, 30]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"seeds": 4}, "seeds must be a list"),
        ({"seeds": []}, "from 1 to"),
        ({"seeds": range(10**12)}, "from 1 to"),
        ({"preferences": ["tk"]}, "must be a cptrl.Preference"),
        ({"validation_env": [None, None]}, "a list of 1"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    with pytest.raises(InputError, match=message):
        Population(problems.one_choice(), **{"preferences": TK} | arguments)


class BonusEnv:
    """One step with noise. A batch has one random regime, and only action 1 is allowed."""

    observation_space, action_space, horizon, bonus = Box(0, 1, (1,)), Discrete(2), 1, 0

    def reset(self, episodes, generator):
        regime = torch.rand((), generator=generator) < 0.9
        mask = torch.tensor([False, True]).expand(episodes, 2)
        return Step(regime, torch.zeros(episodes, 1), action_mask=mask)

    def step(self, regime, action, generator):
        assert action.all()
        return Step(regime, torch.zeros(len(action), 1), action * 1.0 * regime + self.bonus)


def test_members_keep_their_own_scalar_state_and_see_changes_to_the_environment():
    env, returns = BonusEnv(), []
    population = Population(env, TK, range(3), device="cpu", batch_episodes=4)

    def record_returns(population):
        returns.append([agent.metrics["rollout/ep_rew_mean"] for agent in population.agents])
        env.bonus += 10

    for _ in range(20):
        population.learn(4, record_returns)
    regimes = torch.tensor(returns) - 10 * torch.arange(20.0)[:, None]
    assert set(regimes.flatten().tolist()) == {0, 1}
    assert not regimes[:, 0].equal(regimes[:, 1])


def test_a_preference_subclass_keeps_its_methods():
    class ShiftedPreference(Preference):
        def utilities(self, outcomes):
            return super().utilities(outcomes) - 100

    population = Population(problems.one_choice(), [Preference(), ShiftedPreference()]).learn(100)
    values = [agent.metrics["rollout/cpt_value"] for agent in population.agents]
    assert values[0] - values[1] == pytest.approx(100, abs=1)


def test_replaced_weights_and_preferences_take_effect():
    class MovingBody(nn.Linear):
        def forward(self, inputs):
            self.weight.data = self.weight.data.clone()  # as flatten_parameters does on a GPU
            return super().forward(inputs)

    env = problems.house_money()
    agent, expected = (CPTPG(env, TK, body(5, 4)) for body in (MovingBody, nn.Linear))
    expected.policy.load_state_dict(agent.policy.state_dict())
    for each in (agent, expected):
        each.learn(300)
    agent.policy.readout.weight.data = agent.policy.readout.weight.data.clone()
    assert_follows(agent.learn(300), expected.learn(300))
    agent.preference = Preference(reference=1000).to(agent.device)
    assert agent.learn(1).metrics["rollout/cpt_value"] < -900
    agent.policy.body.requires_grad_(False)
    with pytest.raises(InputError, match="requires_grad"):
        agent.learn(1)


def test_a_deep_copy_of_a_population_trains_independently():
    population = Population(problems.house_money(), TK, range(2)).learn(200)
    clone = copy.deepcopy(population).learn(200)
    assert population.num_timesteps < clone.num_timesteps
    assert_follows(clone.agents[1], population.learn(200).agents[1])
