import copy
import math
import random
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import cptrl
from cptrl import CPTPG, InputError, Preference
from cptrl.envs import problems
from cptrl.envs.batched import Step
from cptrl.tabular import exact_value, optimal_plan

TK = Preference.tversky_kahneman()


def measure_gap_fraction(name, steps, **settings):
    case = problems.cases()[name]
    agent = CPTPG(case.env, case.preference, **settings).learn(steps)
    value = exact_value(case.env, agent, case.preference).item()
    return (value - case.simpler) / (case.optimum - case.simpler)


def flatten_weights(agent):
    return torch.cat([x.flatten().float() for x in agent.policy.state_dict().values()])


@pytest.mark.parametrize(("name", "minimum"), [("one-choice", 0.85), ("house-money", 0.9)])
def test_it_finds_optima_that_are_random_or_need_the_history(name, minimum, device):
    assert measure_gap_fraction(name, 120_000, device=device) > minimum


@pytest.mark.parametrize(
    ("preference", "rewards"),
    [
        (Preference.cvar(0.1), (0, 0, 0, 1)),  # φ is flat at first
        (Preference.entropic(1), (-40, -2, -1)),  # early disasters dwarf what matters later
        (Preference.entropic(1), (-100, -99)),  # the utilities do not fit in float32
    ],
)
def test_it_finds_the_best_arm_under_extreme_preferences(preference, rewards):
    bandit = cptrl.FiniteMDP.from_dense(np.ones((1, len(rewards), 1)), [rewards], horizon=1)
    assert CPTPG(bandit, preference, "mlp").learn(100_000).distribution(0)[0][-1] > 0.9


@pytest.mark.parametrize(
    ("preference", "prize"),
    [(Preference.cvar(0.1), 3), (Preference.var(0.1, 0.1), 3), (problems.averse(), 2.1)],
)
def test_a_risk_averse_agent_prefers_a_sure_thing_to_a_bet_of_higher_mean(preference, prize):
    """Unless the bet is rare, the exact gradient is zero or points to it."""
    bandit = cptrl.FiniteMDP.from_outcomes([[[(1, 1, 1)], [(0.5, 1, 0), (0.5, 1, prize)]], []])
    assert preference.value([0, prize]) < 1
    assert CPTPG(bandit, preference).learn(30_000).distribution(0)[0][0] > 0.9


@pytest.mark.parametrize("seed", [9, 12])
def test_it_does_not_stay_at_the_optimum_of_the_smoothed_weighting(seed):
    mdp, cvar = problems.random_problem(5011)
    agents = CPTPG(mdp, cvar), CPTPG(mdp, cvar, seed=seed).learn(200_000)
    uniform, learned = (cptrl.tabular.exact_value(mdp, agent, cvar) for agent in agents)
    assert (learned - uniform) / (cptrl.tabular.optimal_plan(mdp, cvar).value - uniform) > 0.98


def test_rounding_error_does_not_drive_it_off_a_riskless_optimum():
    case = problems.cases()["scaling-grid-9"]
    agent = CPTPG(case.env, case.preference).learn(400_000)
    assert cptrl.evaluate(agent, case.env, 2000).cpt_value > 0.98


class PickTwo:
    """It overwrites its reward and its mask, as tensor simulators often do."""

    observation_space, action_space, horizon = spaces.Box(0, 1, (1,)), spaces.Discrete(3), 2

    def reset(self, episodes, generator):
        self.reward, self.mask = torch.zeros(episodes), torch.ones(episodes, 3, dtype=torch.int)
        return Step(None, torch.zeros(episodes, 1), action_mask=self.mask)

    def step(self, state, action, generator):
        self.mask.scatter_(1, action[:, None], 0)
        return Step(None, torch.zeros(len(action), 1), self.reward.copy_(action), None, self.mask)


def test_an_environment_may_reuse_its_buffers(create_trainer):
    batch, _ = create_trainer(CPTPG(PickTwo(), TK, device="cpu")).collect_batch(50)
    assert torch.equal(batch.rewards, batch.raw_actions[:, :, 0].float())
    assert batch.action_mask[:, 0].sum(1).tolist() == [[3] * 50, [2] * 50]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"horizon": 4}, "allows no action"),
        ({"observation_space": spaces.Box(0, 1, (2,))}, "reset"),
    ],
)
def test_errors_in_a_batched_environment_are_named(change, message):
    with pytest.raises(InputError, match=message):
        CPTPG(type("Faulty", (PickTwo,), change)(), TK, device="cpu").learn(1)


@pytest.mark.parametrize("policy", ["gru", "mlp", "tabular"])
def test_the_default_dtype_does_not_matter(policy):
    torch.set_default_dtype(torch.float64)
    try:
        assert measure_gap_fraction("one-choice", 20_000, policy=policy) > 0.7
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_markov_policy_cannot_use_the_history():
    assert -0.2 < measure_gap_fraction("house-money", 50_000, markov=True) <= 1e-4


def test_it_does_not_stay_out_of_the_casino():
    assert measure_gap_fraction("casino-5", 150_000) > 0.85


@pytest.mark.parametrize("seed", [0, 1])
def test_it_nears_the_planner_on_random_problems(seed):
    mdp, preference = problems.random_problem(seed)
    agent, best = CPTPG(mdp, preference), optimal_plan(mdp, preference).value
    uniform = exact_value(mdp, agent, preference)
    assert best - exact_value(mdp, agent.learn(150_000), preference) < 0.1 * (best - uniform)


def test_only_memory_finds_a_signal_some_bars_back(make_prices):
    training, _, test = cptrl.trading.Market(make_prices(15_000, lag=3), horizon=32).split()
    agents = [CPTPG(training, TK), CPTPG(training, TK, "mlp", markov=True)]
    gru, markov = (cptrl.evaluate(x.learn(1e6), test, 2000).returns.mean() / 32 for x in agents)
    sign_rule = 0.3 * 0.01 * math.sqrt(2 / math.pi) - 0.0005
    assert gru > 0.5 * sign_rule > 2 * markov


@pytest.mark.parametrize("learner", [CPTPG, cptrl.SPSA])
def test_tables_of_logits_learn_the_small_grid(learner):
    case = problems.cases()["scaling-grid-3"]
    # SPSA ends on a plateau in some runs, so it may try three seeds.
    steps, seeds = (40_000, [0]) if learner is CPTPG else (2e5, range(3))
    agents = (learner(case.env, case.preference, "tabular", seed).learn(steps) for seed in seeds)
    assert any(cptrl.evaluate(agent, case.env, 2000).cpt_value > 0.8 for agent in agents)


class CueMatchingEnv(gymnasium.Env):
    """One step, which pays for repeating the cue."""

    observation_space = spaces.Dict(cue=spaces.Discrete(2), noise=spaces.Box(0, 1e4, (2,)))

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = self.np_random.integers(2)
        return {"cue": self.cue, "noise": np.float32(self.np_random.uniform(0, 1e4, 2))}, {}

    def step(self, action):
        assert self.action_space.contains(action)
        reward = -np.abs(action - self.cue).mean()
        return {"cue": 0, "noise": np.zeros(2, np.float32)}, reward, True, False, {}


@pytest.mark.parametrize(
    "actions",
    [
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([2, 3], np.int32),
        spaces.MultiBinary(2),
        spaces.Box(0.1, 4, (2,), np.float64),
        spaces.Box(-np.inf, np.inf, (1, 1)),
    ],
    ids=repr,
)
def test_every_kind_of_action_is_learnt_through_gymnasium(actions, tmp_path):
    env = CueMatchingEnv(actions)
    CPTPG(env, Preference(), horizon=1).learn(4000).save(tmp_path / "agent")
    agent = cptrl.load(tmp_path / "agent", env)
    for seed in range(4):
        assert env.step(agent.predict(env.reset(seed=seed)[0], deterministic=True)[0])[1] > -0.15


def test_masked_actions_are_never_taken():
    class MaskCheckingWrapper(gymnasium.Wrapper):
        def step(self, action):
            assert self.unwrapped.action_mask(self.unwrapped.s)[action]
            return super().step(action)

    taxi = next(name for name in gymnasium.registry if name.startswith("Taxi"))
    agent = CPTPG(lambda: MaskCheckingWrapper(gymnasium.make(taxi)), TK, horizon=10).learn(1000)
    probabilities, _ = agent.distribution(7, action_mask=[0, 1, 0, 1, 0, 0])
    assert probabilities[[1, 3]].sum() == pytest.approx(1)


@pytest.mark.parametrize("body", [nn.LSTM(5, 16), nn.Sequential(nn.LazyLinear(16), nn.Tanh())])
def test_a_users_own_network_learns(body):
    assert measure_gap_fraction("house-money", 120_000, policy=body) > 0.8


def test_the_same_seed_gives_the_same_run_and_disturbs_no_global_state():
    def get_rng_states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    before = get_rng_states()
    first, same, other = (CPTPG("CartPole-v1", TK, seed=s).learn(1000) for s in (1, 1, 2))
    assert torch.equal(flatten_weights(first), flatten_weights(same))
    assert not torch.equal(flatten_weights(first), flatten_weights(other))
    assert get_rng_states() == before


def test_importing_changes_nothing_global():
    code = """if True:
        import warnings, gymnasium, pandas, scipy.stats, torch
        def state():
            return list(warnings.filters), torch.initial_seed(), torch.get_num_threads()
        torch.set_num_threads(3)  # the suite's own 1 would hide a change to 1
        before = state()
        import cptrl, cptrl.algorithms.registry, cptrl.trading.simulator.gym_adapter
        assert state() == before
        gymnasium.make("cptrl/Casino-v0")
    """
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_agent_acts_by_the_weights_that_validated_best():
    def create_bandit(*rewards):
        return cptrl.FiniteMDP.from_dense(np.ones((1, 2, 1)), [rewards], horizon=1)

    agent = CPTPG(create_bandit(1, 0), TK, validation_env=create_bandit(0, 1)).learn(5000)
    assert agent.metrics["rollout/ep_rew_mean"] > 0.9
    assert agent.distribution(0)[0][0] < 0.6
    assert agent.best_value > agent.metrics["eval/cpt_value"]


def test_a_callback_can_stop_training():
    agent = CPTPG(problems.one_choice(), TK, batch_episodes=10)
    assert agent.learn(1e6, lambda agent: np.less(agent.num_timesteps, 30)).num_timesteps == 30


class NanInjectingEnv(problems.Electricity):
    def __init__(self, field):
        super().__init__()
        self.field, self.steps = field, 0

    def step(self, state, action, generator):
        step, self.steps = super().step(state, action.nan_to_num(), generator), self.steps + 1
        if self.steps != 100:
            return step
        return step._replace(**{self.field: getattr(step, self.field) * math.nan})


@pytest.mark.parametrize("field", ["reward", "observation"])
def test_a_nan_between_log_points_is_reported_and_preserves_the_weights(field):
    agent = CPTPG(NanInjectingEnv(field), TK, batch_episodes=16)
    with pytest.raises(InputError, match=f"{field}.* NaN or infinite"):
        agent.learn(10_000)
    assert flatten_weights(agent).isfinite().all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batch_episodes": 1}, "batch_episodes must"),
        ({"policy": "lstm"}, "policy must"),
        ({"policy": "tabular"}, "Discrete"),
        ({"policy": nn.Linear(3, 4)}, r"\[steps, episodes, 7\]"),
        ({"policy": nn.GRU(7, 4, batch_first=True)}, "batch_first"),
        ({"policy": nn.GRU(7, 4, bidirectional=True)}, "look ahead"),
        ({"device": "cuda:99"}, "no CUDA device"),
        ({"validation_env": "CartPole-v1"}, "this environment has"),
    ],
)
def test_bad_arguments_are_rejected(arguments, message):
    with pytest.raises(InputError, match=message):
        CPTPG(problems.Electricity(), TK, **arguments).learn(1)


def test_a_preference_fitted_step_by_step_is_rejected():
    with pytest.raises(InputError, match="nested valuation"):
        CPTPG(problems.one_choice(), Preference(valuation="nested"))


def test_a_preference_in_money_needs_a_market_in_money(make_prices):
    in_dollars = Preference(valuation="total", unit="USD")
    with pytest.raises(InputError, match="USD"):
        CPTPG(cptrl.trading.Market(make_prices()), in_dollars)
    agent = CPTPG(cptrl.trading.Market(make_prices(), capital=1000), in_dollars).learn(1)
    assert agent.metrics["returns/q01"] < -10


def test_tensorboard_gets_every_kind_of_log_and_one_run(tmp_path):
    env = problems.house_money()
    agent = CPTPG(env, TK, tensorboard_log=tmp_path, validation_env=env).learn(2000).learn(2000)
    (directory,) = tmp_path.iterdir()
    events = EventAccumulator(str(directory)).Reload()
    tags = events.Tags()
    assert set(tags["scalars"]) >= {
        *("rollout/ep_rew_mean", "rollout/ep_len_mean", "time/fps", "eval/mean_reward"),
        *("train/learning_rate", "train/loss", "train/value_loss", "train/explained_variance"),
        *("rollout/cpt_value", "eval/cpt_value", "returns/q05", "actions/share_2"),
    }
    assert (tags["histograms"], tags["images"]) == (["rollout/returns"], ["preference/curves"])
    assert b"learning_rate" in b"".join(events.PluginTagToContent("hparams").values())
    steps = [event.step for event in events.Scalars("rollout/cpt_value")]
    assert steps == sorted(set(steps))
    assert steps[-1] == agent.num_timesteps


def test_an_agent_records_all_data_that_it_was_trained_or_selected_on(tmp_path):
    def create_env(year):
        env = problems.house_money()
        env.get_data_ranges = lambda: [(f"{year}-01-01", f"{year}-12-31")]
        return env

    agent = CPTPG(create_env(2001), TK, validation_env=create_env(2002)).learn(1)
    agent.save(tmp_path / "agent")
    agent = cptrl.load(tmp_path / "agent", create_env(2003))
    assert [first[:4] for first, _ in agent.data_ranges] == ["2001", "2002"]
    assert [first[:4] for first, _ in agent.learn(1).data_ranges] == ["2001", "2002", "2003"]
    assert agent.has_complete_data_ranges


def test_a_deep_copy_trains_independently():
    agent = CPTPG(problems.house_money(), TK).learn(1000)
    clone, before = copy.deepcopy(agent), flatten_weights(agent)
    assert not flatten_weights(clone.learn(1000)).equal(before)
    assert flatten_weights(agent).equal(before)
    assert flatten_weights(agent.learn(1000)).equal(flatten_weights(clone))
