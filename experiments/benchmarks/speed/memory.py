"""Peak memory of a process that trains on the market."""

from experiments.benchmarks.speed.training import create_standard_agent
from experiments.common.parallel import run_in_subprocess
from experiments.common.profiling import get_peak_memory_mb
from experiments.common.tables import Row


def run_benchmark(quick: bool) -> list[Row]:
    sizes = [(64, 16)] if quick else [(1024, 128), (65_536, 128), (1024, 5000)]
    return [run_in_subprocess(_measure_peak, *size) for size in sizes]


def _measure_peak(episode_count: int, horizon: int) -> Row:
    create_standard_agent(episode_count, horizon).learn(2 * episode_count * horizon)
    return {"episodes": episode_count, "horizon": horizon, "peak GB": get_peak_memory_mb() / 1000}
