"""Two gloo processes on loopback. This file is also the program that each of them runs."""

import json
import os
import subprocess
import sys
from operator import itemgetter

import pytest
import torch

import cptrl
from cptrl.algorithms.cptpg.trainer import Trainer
from cptrl.envs import problems
from cptrl.utils.distributed import ProcessGroup, get_world

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
LOOPBACK = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


def run_torchrun(*args):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    subprocess.run(
        [*TORCHRUN, *LOOPBACK, *map(str, args)], check=True, env=environment, timeout=300
    )


def compute_gradients():
    """Three updates on fixed episodes of uneven length, of which each process takes its shard."""
    env, preference = problems.busy_town(), cptrl.Preference.tversky_kahneman()
    torch.manual_seed(int(os.environ.get("RANK", 0)))  # each process creates a different network
    body = torch.nn.GRU(env.observation_space.n.item() + 2, 16)
    # Adam's first steps magnify rounding, hence the small learning rate.
    agent = cptrl.CPTPG(env, preference, body, device="cpu", epochs=2, learning_rate=1e-5)
    agent.policy.readout.weight.data.normal_(0, 0.3, generator=torch.Generator().manual_seed(0))
    collector, trainer = Trainer([agent], ProcessGroup()), Trainer([agent], agent.processes)
    gradients = []
    for agent.iteration_count in range(3):
        collector.prepare_iteration([0.3])
        trainer.prepare_iteration([0.3])
        batch = collector.collect_batch(64)[0].map_tensors(agent.processes.get_local_shard)
        batch = batch.map_tensors(itemgetter(slice(batch.compute_lengths().max())))
        gradients.append(trainer.update(batch).gradient.tolist())
    return gradients


def resumes_exactly(file):
    env, preference = problems.casino(3), cptrl.Preference.tversky_kahneman()
    whole, part = (cptrl.CPTPG(env, preference, device="cpu") for _ in range(2))
    part.learn(2000, lambda agent: agent.iteration_count < 11, checkpoint=file)
    torch.distributed.barrier()
    resumed = cptrl.load(file, env, device="cpu").resume()
    return resumed.policy.readout.weight.equal(whole.learn(2000).policy.readout.weight)


def train_population(checkpoint_path=None):
    """Return each member's weights, after an interruption if there is a checkpoint."""
    env, preference = problems.casino(3), cptrl.Preference.tversky_kahneman()
    population = cptrl.Population(env, preference, range(3), device="cpu", hidden_size=4)
    if checkpoint_path:
        population.learn(800, lambda x: x.num_timesteps < 300, checkpoint=checkpoint_path)
        torch.distributed.barrier()
        population = cptrl.load(checkpoint_path, env, device="cpu").resume()
        trained_here = [index for index, agent in enumerate(population.agents) if agent.backend]
        assert trained_here == [[0], [1, 2]][get_world().rank]
    else:
        population.learn(800)
    return [agent.policy.readout.weight.tolist() for agent in population.agents]


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
class TestTwoProcesses:
    def test_they_match_one_on_the_same_episodes_and_resume_exactly(self, tmp_path):
        run_torchrun(__file__, tmp_path)
        first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
        assert first == second
        torch.testing.assert_close(
            first, [compute_gradients(), train_population()], atol=1e-4, rtol=0
        )

    def test_they_write_one_run(self, tmp_path):
        options = ["--env", "cptrl/HouseMoney-v0", "--steps", 20_000, "--device", "cpu"]
        run_torchrun("-m", "cptrl.cli", "train", *options, "--out", tmp_path / "run")
        assert 20_000 <= cptrl.load(tmp_path / "run").num_timesteps < 21_000
        assert len(list(tmp_path.glob("run/tensorboard/*/events*"))) == 1

    def test_they_share_out_the_seeds_of_a_trading_run(self, tmp_path):
        options = ["--data", "sp500", "--steps", 3000, "--seeds", 2, "--device", "cpu"]
        run_torchrun("-m", "cptrl.cli", "trade", *options, "--out", tmp_path / "run")
        for directory in (tmp_path / f"run/agents/fold_1_seed_{seed}" for seed in (0, 1)):
            assert cptrl.load(directory).num_timesteps >= 3000
            assert len(list(directory.glob("tensorboard/*/events*"))) == 1


if __name__ == "__main__":
    result = json.dumps([compute_gradients(), train_population(f"{sys.argv[1]}/population")])
    assert resumes_exactly(f"{sys.argv[1]}/checkpoint")
    with open(f"{sys.argv[1]}/{get_world().rank}.json", "w") as file:  # noqa: PTH123
        file.write(result)
