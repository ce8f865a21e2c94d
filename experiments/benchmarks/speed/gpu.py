"""Checks the GPU path against the CPU, and times it beside JAX on the same card."""

import subprocess
import sys
import tempfile

import torch

from cptrl.algorithms.cptpg.trainer import Trainer
from experiments.benchmarks.speed import training
from experiments.benchmarks.speed.training import HORIZON
from experiments.common.parallel import run_in_subprocess
from experiments.common.profiling import time_call
from experiments.common.tables import Row

_CASES = (("gru", 1024, 1), ("gru", 65_536, 1), ("gru", 1024, 64), ("mlp", 1024, 1))
_WARM_UP_BATCHES, _TIMED_BATCHES = 12, 50
_MAX_GRADIENT_ERROR = 0.05


def run_benchmark(quick: bool, device: str) -> list[Row]:
    """Time each case with and without `torch.compile`, and `cptrl trade` on both devices."""
    rows = []
    for case in _CASES[:1] if quick else _CASES:
        peer_rate = run_in_subprocess(training.measure_jax_throughput, *case, "cuda")
        for is_compiled in (False, True):
            rate, checks = run_in_subprocess(_measure_case, *case, device, is_compiled)
            rows.append(
                training.build_row(training.describe_case(*case), rate, "JAX", peer_rate) | checks
            )
    for name in () if quick else (device, "cpu"):
        with tempfile.TemporaryDirectory() as directory:
            command = [
                sys.executable,
                "-m",
                "cptrl.cli",
                "trade",
                "--device",
                name,
                "--out",
                directory,
            ]
            seconds, _ = time_call(subprocess.run, command, check=True, capture_output=True)
        rows.append({"case": f"cptrl trade on {name}", "seconds": seconds})
    return rows


def _measure_case(
    policy: str, episode_count: int, agent_count: int, device: str, is_compiled: bool
) -> tuple[float, Row]:
    population = training.create_standard_population(
        episode_count, agent_count, policy=policy, device=device, compile=is_compiled
    )
    seconds, _ = time_call(population.learn, _WARM_UP_BATCHES * episode_count * HORIZON)
    rate = agent_count * training.measure_throughput(
        population, _TIMED_BATCHES * episode_count * HORIZON
    )
    agent = population.agents[-1]
    checks: Row = {"backend": agent.backend, "seconds": seconds}
    checks["GB"] = torch.cuda.max_memory_reserved(agent.device) / 1e9

    cpu_agent = training.create_standard_agent(episode_count, policy=policy)
    cpu_agent.restore(agent.create_checkpoint())
    trainer, cpu_trainer = (Trainer([x], x.processes) for x in (agent, cpu_agent))
    for each in (trainer, cpu_trainer):
        each.prepare_iteration([0.5])
    result = trainer.run_iteration(1024)
    expected = cpu_trainer.update(result.batch.map_tensors(torch.Tensor.cpu)).gradient
    error = (result.gradient.cpu().dist(expected) / expected.norm()).item()
    if not error < _MAX_GRADIENT_ERROR:
        raise RuntimeError(f"The gradient on {device} differs from the CPU's by {error:.1%}.")
    return rate, checks | {"gradient error": error}
