import errno
import math
import os
import shutil
import signal

import gymnasium
import pytest
import torch

import cptrl
from cptrl import InputError, Preference, utility
from cptrl.envs import problems
from cptrl.storage import agent_file, files
from cptrl.tabular import QLearning
from cptrl.training import checkpoints, signals

TK = Preference.tversky_kahneman()
AVERSE = Preference(utility.Prospect(0.9, 0.9, 2))
CASINO = problems.casino(3)
CASES = {
    "choices": (cptrl.CPTPG, CASINO, TK, 3000, {}),
    "validated": (cptrl.CPTPG, CASINO, TK, 3000, {"validation_env": CASINO}),
    "continuous": (cptrl.CPTPG, problems.Electricity(), TK, 5000, {}),
    "gymnasium": (cptrl.CPTPG, "CartPole-v1", TK, 1500, {"horizon": 20}),
    "spsa": (cptrl.SPSA, problems.Electricity(), TK, 12_000, {}),
    "q": (QLearning, problems.grid_world(), AVERSE, 3000, {"copies": 20}),
    "weighted q": (QLearning, problems.ride_sharing(), Preference.cvar(0.5), 1000, {}),
    "gymnasium q": (QLearning, "FrozenLake-v1", AVERSE, 1500, {"copies": 4}),
}


@pytest.fixture
def save_every_iteration(monkeypatch):
    monkeypatch.setattr(checkpoints, "_MAX_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(checkpoints, "_TIME_FRACTION", math.inf)


def read_tensors(agent, directory):
    agent.save(directory / "final")
    return agent_file.read_agent(directory / "final").tensors


@pytest.mark.parametrize("case", CASES)
def test_any_checkpoint_leads_to_the_uninterrupted_result(
    case, save_every_iteration, tmp_path, monkeypatch
):
    learner, env, preference, steps, options = CASES[case]
    expected = learner(env, preference, device="cpu", **options).learn(steps)
    written = []
    with monkeypatch.context() as patch:
        patch.setattr(agent_file, "write_atomically", lambda path, content: written.append(content))
        learner(env, preference, device="cpu", **options).learn(steps, checkpoint=tmp_path / "x")
    assert len(written) > 5
    arguments = {key: x for key, x in options.items() if key == "validation_env"}
    for quarter in (0, 1, 3, 4):
        (tmp_path / "saved").write_bytes(written[(len(written) - 1) * quarter // 4])
        agent = cptrl.load(tmp_path / "saved", env, device="cpu", **arguments).resume()
        assert agent.num_timesteps == expected.num_timesteps
        assert agent.metrics["rollout/ep_rew_mean"] == expected.metrics["rollout/ep_rew_mean"]
        torch.testing.assert_close(
            read_tensors(agent, tmp_path), read_tensors(expected, tmp_path), atol=0, rtol=0
        )


def create_signal_callback(*numbers, after=500):
    def callback(agent):
        for number in numbers if agent.num_timesteps > after else ():
            signal.raise_signal(number)

    return callback


@pytest.mark.parametrize("repeat_count", [1, 2])
def test_ctrl_c_saves_the_current_batch(repeat_count, tmp_path):
    agent, handler = cptrl.CPTPG(CASINO, TK), signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt, match="is saved in"):
        agent.learn(
            10_000,
            create_signal_callback(*[signal.SIGINT] * repeat_count),
            checkpoint=tmp_path / "x",
        )
    assert 500 < cptrl.load(tmp_path / "x").num_timesteps == agent.num_timesteps < 1000
    assert signal.getsignal(signal.SIGINT) is handler
    assert agent.resume(checkpoint=tmp_path / "x").num_timesteps >= 10_000


def test_a_second_ctrl_c_does_not_wait(tmp_path, monkeypatch):
    monkeypatch.setattr(signals, "SIGNAL_DEBOUNCE_SECONDS", -1)
    monkeypatch.setattr(checkpoints, "_TIME_FRACTION", 1e-9)
    with pytest.raises(KeyboardInterrupt, match="Step 0 is saved"):
        cptrl.CPTPG(CASINO, TK).learn(
            10_000, create_signal_callback(signal.SIGINT, signal.SIGINT), checkpoint=tmp_path / "x"
        )


class FailingEnv(gymnasium.Wrapper):
    """Works for 600 steps, over all its copies."""

    steps = 0

    def __init__(self, failure):
        super().__init__(gymnasium.make("FrozenLake-v1"))
        self.failure = failure

    def step(self, action):
        observation, reward, *rest = super().step(action)
        FailingEnv.steps += 1
        if FailingEnv.steps > 600 and self.failure == "raises":
            raise ConnectionError("the simulator is gone")
        return observation, math.nan if FailingEnv.steps > 600 else reward, *rest


@pytest.mark.parametrize("learner", [cptrl.CPTPG, cptrl.SPSA, QLearning])
@pytest.mark.parametrize(
    ("failure", "error", "message"),
    [("raises", ConnectionError, "gone"), ("nan", InputError, "NaN")],
)
def test_a_failing_environment_leaves_the_last_good_checkpoint(
    learner, failure, error, message, save_every_iteration, tmp_path
):
    FailingEnv.steps, batch_settings = (
        0,
        {"copies": 4} if learner is QLearning else {"batch_episodes": 8},
    )
    agent = learner(lambda: FailingEnv(failure), AVERSE, device="cpu", **batch_settings)
    with pytest.raises(error, match=message):
        agent.learn(1000, checkpoint=tmp_path / "x")
    saved = cptrl.load(tmp_path / "x", "FrozenLake-v1", device="cpu")
    assert 0 < saved.num_timesteps <= 600
    reference = learner("FrozenLake-v1", AVERSE, device="cpu", **batch_settings).learn(1000)
    torch.testing.assert_close(*(read_tensors(x, tmp_path) for x in (saved.resume(), reference)))


def test_a_full_disk_leaves_the_last_checkpoint_and_no_temporary_files(
    save_every_iteration, tmp_path, monkeypatch
):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    def fill_disk(agent):
        if agent.num_timesteps > 500:
            monkeypatch.setattr(os, "fsync", raise_disk_full)

    with pytest.raises(OSError, match=r"No space left.*agent"):
        cptrl.CPTPG(CASINO, TK).learn(10_000, fill_disk, checkpoint=tmp_path / "agent")
    assert 0 < cptrl.load(tmp_path / "agent").num_timesteps <= 500
    assert not list(tmp_path.glob(files.TEMPORARY_FILE_PATTERN))


def test_only_its_own_agent_writes_over_a_checkpoint(tmp_path):
    path = tmp_path / "x"
    cptrl.CPTPG(CASINO, TK).learn(100, checkpoint=path).learn(100, checkpoint=path)
    steps = cptrl.load(path, CASINO).learn(100, checkpoint=path).num_timesteps
    with pytest.raises(InputError, match=r"another agent.*resume\(\)"):
        cptrl.CPTPG(CASINO, TK).learn(100, checkpoint=path)
    with files.acquire_lock(path), pytest.raises(InputError, match="Another process"):
        cptrl.load(path, CASINO).learn(100, checkpoint=path)
    assert cptrl.load(path).num_timesteps == steps >= 300
    earlier = cptrl.load(path, CASINO)
    cptrl.load(path, CASINO).learn(100, checkpoint=path)
    with pytest.raises(InputError, match="not overwritten"):
        earlier.learn(1, checkpoint=path)
    shutil.copy(__file__, path)
    with pytest.raises(InputError, match="not a cptrl agent"):
        cptrl.CPTPG(CASINO, TK).learn(100, checkpoint=path)


def test_resuming_needs_the_validation_that_training_began_with(tmp_path):
    agent = cptrl.CPTPG(CASINO, TK, validation_env=CASINO)
    agent.learn(10_000, lambda _: False, checkpoint=tmp_path / "x")
    with pytest.raises(InputError, match="with a validation_env"):
        cptrl.load(tmp_path / "x", CASINO).resume()


def test_an_older_copy_does_not_write_over_a_later_state(tmp_path):
    agent, path = cptrl.CPTPG(CASINO, TK), tmp_path / "x"
    agent.learn(500, lambda _: False, checkpoint=path)
    earlier = cptrl.load(path, CASINO)
    agent.resume(checkpoint=path)
    with pytest.raises(InputError, match="later state"):
        earlier.resume(checkpoint=path)


def test_a_nan_observation_is_rejected_in_evaluation():
    def make_nan_observation_env():
        env = gymnasium.make("CartPole-v1")
        return gymnasium.wrappers.TransformObservation(env, lambda x: x * math.nan, None)

    with pytest.raises(InputError, match="observation that is NaN"):
        cptrl.evaluate(cptrl.SPSA(make_nan_observation_env, TK), make_nan_observation_env, 4)
