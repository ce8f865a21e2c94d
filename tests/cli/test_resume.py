import json
import multiprocessing
import os
import random
import shutil
import signal
import socket
import sys
import time
from pathlib import Path

import gymnasium
import pandas as pd
import pytest
import torch
from gymnasium.envs.classic_control import CartPoleEnv
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import cptrl
from cptrl.cli import main
from cptrl.storage import agent_file, files
from cptrl.trading import inspect_prices
from cptrl.trading.evaluation import assets

TRADE = ["trade", "--data", "prices.csv", "--horizon", "8", "--hidden-size", "8"]
TRADE += ["--batch-episodes", "32", "--device", "cpu"]
TRAIN = ["train", "--env", "cptrl/HouseMoney-v0", "--device", "cpu"]
# Hundreds of checkpoints per run, so that some kills interrupt a write.
CHILD_SCRIPT = """
import os, sys, cptrl.cli
from cptrl.training import checkpoints, logger
checkpoints._MAX_INTERVAL_SECONDS, checkpoints._TIME_FRACTION = 0.0, 0.5
logger._PLOT_COUNT = 0
os.chdir(cwd)
os.environ.update(variables)
sys.stdout = sys.stderr = open("output.txt", "w", buffering=1)
sys.exit(cptrl.cli.main(args))
"""


@pytest.fixture(autouse=True)
def temporary_cwd(tmp_path, monkeypatch, make_prices):
    monkeypatch.chdir(tmp_path)
    make_prices(400).to_csv("prices.csv")


@pytest.fixture(scope="module")
def start_command():
    """Function that starts a command in a subprocess, with its imports preloaded."""
    if sys.platform == "win32":
        pytest.skip("needs POSIX signals")
    context = multiprocessing.get_context("forkserver")
    modules = ["cli.commands.resume", "algorithms.registry", "training.tensorboard_writer"]
    modules += ["trading.report.html", "envs.problems"]
    context.set_forkserver_preload(["filelock", *(f"cptrl.{name}" for name in modules)])

    def start_command(*args, cwd=".", **variables):
        namespace = {"args": list(args), "cwd": cwd, "variables": variables}
        process = context.Process(target=exec, args=(CHILD_SCRIPT, namespace), daemon=True)
        process.start()
        return process

    return start_command


def wait_for_exit(process):
    process.join(120)
    return process.exitcode


def wait_for_step(step, process, run="run"):
    """Block until the run's checkpoint reaches `step`."""
    path = Path(run, "checkpoint.safetensors")
    while process.is_alive() and not Path(run, "agent.safetensors").exists():
        if path.exists() and agent_file.read_agent(path).header["steps"] >= step:
            return
        time.sleep(0.002)


def read_results(run):
    metrics = json.loads(Path(run, "metrics.json").read_text())
    del metrics["train"]["steps_per_second"]
    (logs,) = Path(run, "tensorboard").iterdir()
    events = EventAccumulator(str(logs), tensor_size_guidance={"scalars": 0}).Reload()
    curves = {
        tag: [(x.step, x.tensor_proto.float_val[0]) for x in events.Tensors(tag)]
        for tag in ("rollout/cpt_value", "eval/cpt_value", "train/learning_rate")
    }
    weights = agent_file.read_agent(Path(run, "agent.safetensors")).tensors
    return metrics, curves, {name: x.tolist() for name, x in weights.items()}


def test_a_run_killed_twenty_times_matches_an_uninterrupted_one(start_command):
    args, rng = [*TRADE, "--steps", "60000"], random.Random(0)
    assert wait_for_exit(start_command(*args, "--out", "uninterrupted")) == 0
    process = start_command(*args, "--out", "run")
    for step in sorted(rng.sample(range(40_000), 20)):
        wait_for_step(step, process)
        time.sleep(rng.uniform(0, 0.02))
        process.kill()
        wait_for_exit(process)
        process = start_command("resume", "run")
    assert wait_for_exit(process) == 0
    assert len(list(Path("run").glob("tensorboard/*/events*"))) > 5
    assert read_results("run") == read_results("uninterrupted")
    assert sorted(os.listdir("run")) == sorted(os.listdir("uninterrupted"))  # noqa: PTH208


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_a_checkpoint_and_prints_the_resume_command(
    signal_number, start_command, capsys
):
    process = start_command(*TRAIN, "--steps", "1e8", "--batch-episodes", "64", "--out", "my run")
    wait_for_step(1, process, "my run")
    for args in (["resume", "my run"], [*TRAIN, "--out", "my run"]):  # the run is locked
        assert main(args) == 2
    assert "Another process is writing" in capsys.readouterr().err
    os.kill(process.pid, signal_number)
    assert wait_for_exit(process) == 128 + signal_number
    steps = cptrl.load("my run/checkpoint.safetensors").num_timesteps
    assert Path("output.txt").read_text().splitlines()[-3:] == [
        "interrupted",
        f"Step {steps:,} is saved in my run/checkpoint.safetensors.",
        "To resume: cptrl resume 'my run'",
    ]
    with pytest.raises(cptrl.InputError, match="unfinished"):
        cptrl.load("my run")


@pytest.mark.parametrize("stop_at", ["agent.safetensors", "report.html"])
def test_a_run_of_format_1_resumes_with_its_training_dates(stop_at, monkeypatch):
    replace, read_agent = Path.replace, agent_file.read_agent

    def replace_or_interrupt(self, target):
        if Path(target).name == stop_at:
            raise KeyboardInterrupt
        return replace(self, target)

    def read_as_format_1(path):
        checkpoint = read_agent(path)
        checkpoint.header.update(data_ranges=[], has_complete_data_ranges=False)
        return checkpoint

    args = [*TRADE, "--steps", "1"]
    assert main([*args, "--out", "uninterrupted"]) == 0
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_or_interrupt)
        assert main([*args, "--out", "run"]) == 130
    monkeypatch.setattr(agent_file, "read_agent", read_as_format_1)
    assert main(["resume", "run"]) == 0
    assert Path("run/trader.json").read_text() == Path("uninterrupted/trader.json").read_text()


@pytest.mark.parametrize("stop_at", ["fold_1_seed_1", "report.html"])
def test_a_study_resumes_from_any_stage(stop_at, monkeypatch, capsys):
    args, replace = [*TRADE, "--steps", "1", "--seeds", "2"], Path.replace

    def replace_or_interrupt(self, target):
        if stop_at in str(target):
            raise KeyboardInterrupt
        return replace(self, target)

    assert main([*args, "--out", "uninterrupted"]) == 0
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_or_interrupt)
        assert main([*args, "--out", "run"]) == 130
    prices = Path("prices.csv").read_text()
    Path("prices.csv").write_text(prices + "2021-01-01 00:00:00,100\n")
    assert main(["resume", "run"]) == 2
    assert "prices.csv is missing on this machine, or has changed" in capsys.readouterr().err
    Path("prices.csv").write_text(prices)
    monkeypatch.chdir("uninterrupted")
    assert main(["resume", "../run"]) == main(["resume", "../run"]) == 0
    assert capsys.readouterr().out.endswith("finished already.\n")
    assert Path("../run/ledger.csv").read_text() == Path("ledger.csv").read_text()


def test_an_environment_exception_prints_one_line_and_saves_the_traceback(monkeypatch, capsys):
    args = ["train", "--env", "CartPole-v1", "--steps", "300", "--test-episodes", "2"]
    with monkeypatch.context() as patch:
        patch.setattr(CartPoleEnv, "step", lambda self, action: 1 / 0)
        assert main([*args, "--out", "run"]) == 2
    *_, error_line, _, hint = capsys.readouterr().err.splitlines()
    assert "test_resume.py, line" in error_line
    assert "ZeroDivisionError" in error_line
    assert hint == "To resume: cptrl resume run"
    assert "Traceback" in Path("run/error.txt").read_text()
    assert main(["resume", "run"]) == 0
    uninterrupted = cptrl.CPTPG(gymnasium.make("CartPole-v1"), cptrl.read_preference("tk")).learn(
        300
    )
    torch.testing.assert_close(
        cptrl.load("run").policy.state_dict(), uninterrupted.policy.state_dict()
    )


@pytest.mark.parametrize(
    ("record", "message"),
    [(None, "no run.json"), ([], "damaged"), ({"version": 1}, "damaged"), ({"version": 99}, "Upg")],
)
def test_an_invalid_run_record_is_rejected(record, message, capsys):
    if record is not None:
        files.write_json(Path("run/run.json"), record)
    assert main(["resume", "run"]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("flag", ["--finite-horizon", "--no-finite-horizon"])
def test_a_run_restores_only_its_own_agent(flag, capsys):
    args = ["train", "--env", "cptrl/Casino-v0", "--learner", "q", flag, "--steps", "200"]
    assert main([*args, "--preference", "neutral", "--out", "run"]) == 0
    Path("run/metrics.json").unlink()
    assert main(["resume", "run"]) == 0
    Path("run/metrics.json").unlink()
    cptrl.tabular.QLearning("cptrl/Casino-v0", cptrl.Preference(), 1).save("run/agent.safetensors")
    assert main(["resume", "run"]) == 2
    assert "agent.safetensors belongs to another run" in capsys.readouterr().err


def test_a_module_is_imported_only_if_the_command_line_names_it(tmp_path, monkeypatch, capsys):
    Path("user_env.py").write_text(
        "import gymnasium\n"
        "gymnasium.register('User-v0', 'gymnasium.envs.classic_control:CartPoleEnv')\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    env_id, run = "user_env:User-v0", "user_env:User-v0"  # naming the run is not consent
    args = ["train", "--env", env_id, "--horizon", "5", "--steps", "1", "--test-episodes", "2"]
    with monkeypatch.context() as patch:
        patch.setattr(CartPoleEnv, "step", lambda self, action: 1 / 0)
        assert main([*args, "--out", run]) == 2
    hint = capsys.readouterr().err.splitlines()[-1]
    del sys.modules["user_env"], gymnasium.registry["User-v0"]

    for args in (["resume", run], ["train", "--config", f"{run}/config.toml"]):
        assert main(args) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert line.endswith(f"add --env {env_id}.")
    assert main(["resume", run, "--env", "CartPole-v1"]) == 2
    assert "--env must match" in capsys.readouterr().err
    assert "user_env" not in sys.modules
    assert Path(run, "error.txt").exists()

    assert main(hint.removeprefix("To resume: cptrl ").split()) == 0
    assert main(["train", "--config", f"{run}/config.toml", f"--env={env_id}"]) == 0
    del sys.modules["user_env"], gymnasium.registry["User-v0"]


@pytest.mark.parametrize("has_stale_copy", [False, True])
def test_every_rank_stops_if_one_lacks_the_checkpoint(has_stale_copy, start_command):
    stored_run = Path(__file__).parents[1] / "stored/format_1/stopped_run"
    shutil.copytree(stored_run, "node_0/run")
    Path("node_1").mkdir()
    if has_stale_copy:
        shutil.copytree(stored_run, "node_1/run", ignore=shutil.ignore_patterns("checkpoint.*"))
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    job = {"TORCHELASTIC_RUN_ID": "job", "WORLD_SIZE": "2"}
    job |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    processes = [
        start_command("resume", "run", cwd=f"node_{rank}", **job, RANK=str(rank)) for rank in (0, 1)
    ]
    assert list(map(wait_for_exit, processes)) == [2, 2]
    for rank in (0, 1):
        (line,) = Path(f"node_{rank}/output.txt").read_text().splitlines()
        assert "do not share a disk" in line


def test_a_format_1_run_keeps_its_volume_column_of_zeros(monkeypatch):
    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    pd.read_csv("prices.csv").assign(volume=0).to_csv("prices.csv", index=False)
    with monkeypatch.context() as patch:
        patch.setattr(
            assets,
            "inspect_prices",
            lambda *args, **_: inspect_prices(*args, keep_zero_volume=True),
        )
        patch.setattr(cptrl.trading.Trader, "save", interrupt)
        assert main([*TRADE, "--steps", "1", "--out", "run"]) == 130
    record = json.loads(Path("run/run.json").read_text())
    del record["keep_zero_volume"]
    Path("run/run.json").write_text(json.dumps(record | {"version": 1}))
    assert main(["resume", "run"]) == 0
    assert "volume" in cptrl.trading.Trader.load("run").features
