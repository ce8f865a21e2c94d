import json
import subprocess
import sys

import pytest

import cptrl
from cptrl.cli import main
from cptrl.envs.problems import ride_sharing

Q_LEARNING = ["train", "--env", "cptrl/RideSharing-v0", "--learner", "q", "--steps", "20000"]


@pytest.fixture(autouse=True)
def temporary_cwd(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_policy_gradient_is_the_default(tmp_path, capsys):
    flags = ["--steps", "1000", "--test-episodes", "8", "--hidden-size", "8", "--out", "run"]
    assert main(["train", "--env", "CartPole-v1", *flags]) == 0
    metrics, agent = json.loads((tmp_path / "run/metrics.json").read_text()), cptrl.load("run")
    assert type(agent) is cptrl.CPTPG
    assert metrics["train"]["steps"] == agent.num_timesteps >= 1000
    assert metrics["test"]["mean_return"] >= 8  # the pole cannot fall sooner
    assert "over 8 episodes" in capsys.readouterr().out


def test_q_learning_finds_the_optimum_and_its_config_reproduces_it(tmp_path):
    assert main([*Q_LEARNING, "--preference", "neutral", "--epsilon", "0.5", "--out", "a"]) == 0
    assert main(["train", "--config", "a/config.toml", "--out", "b"]) == 0
    mdp = ride_sharing()
    optimal_value = cptrl.tabular.solve(mdp, cptrl.Preference()).values @ mdp.start
    metrics = json.loads((tmp_path / "a/metrics.json").read_text())
    assert metrics["test"]["mean_return"] == pytest.approx(optimal_value.item(), abs=0.15)
    assert cptrl.load("a").q.equal(cptrl.load("b").q)
    assert list((tmp_path / "a").glob("tensorboard/*/events*"))


def test_a_q_learning_config_of_the_first_release_gives_the_same_agent(tmp_path):
    (tmp_path / "config.toml").write_text(
        'preference = "tk"\nsteps = 2000.0\npolicy = "gru"\nseed = 0\ndevice = "auto"\n'
        'hidden_size = 64\nmarkov = false\nlearning_rate = 0.04\ncredit = "step"\n'
        "exploration = 0.05\neasing = 0.1\nclip_range = 0.2\ncompile = false\n"
        'env = "cptrl/RideSharing-v0"\nalgorithm = "q"\nacceptance = 0.0\nepsilon = 0.2\n'
    )
    assert main(["train", "--config", "config.toml", "--out", "a"]) == 0
    assert main([*Q_LEARNING, "--steps", "2000", "--out", "b"]) == 0
    assert cptrl.load("a").q.equal(cptrl.load("b").q)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([*Q_LEARNING, "--compile"], "--compile is only for --learner cptpg"),
        ([*Q_LEARNING, "--hidden-size", "8"], "--hidden-size is only for --learner cptpg"),
        ([*Q_LEARNING[:3], "--beta", "2"], "--beta is only for --learner q"),
        ([*Q_LEARNING, "--env", "CartPole-v1"], "discrete observations"),
        (["train", "--env", "Nowhere-v0"], "Cannot make"),
    ],
)
def test_errors_print_one_line_and_leave_no_run(args, message, tmp_path, capsys):
    assert main([*args, "--out", "run"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "run").exists()


def test_the_options_do_not_load_torch():
    code = "import sys, cptrl.cli.commands.train; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_rank_variables_without_torchrun_do_not_affect_training(monkeypatch):
    args = ["train", "--env", "cptrl/Casino-v0", "--steps", "500", "--device", "cpu"]
    assert main([*args, "--out", "plain"]) == 0
    for name, value in {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "4"}.items():
        monkeypatch.setenv(name, value)
    assert main([*args, "--out", "ranked"]) == 0
    plain, ranked = (cptrl.load(run).policy.state_dict() for run in ("plain", "ranked"))
    assert all(ranked[name].equal(tensor) for name, tensor in plain.items())
