"""Function calls in worker processes."""

import multiprocessing
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from typing import Any


def run_in_subprocess[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """Call `function` in a new process, isolated from other libraries' threads and memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def map_in_parallel[Result](
    function: Callable[..., Result], jobs: Iterable[tuple[Any, ...]], workers: int
) -> list[Result]:
    """Return `function(*job)` for each job, in order.

    Args:
        function: A picklable function.
        jobs: The positional arguments of each call.
        workers: Number of single-threaded worker processes. With 1, calls run in this process.
    """
    if workers == 1:
        return [function(*job) for job in jobs]
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _limit_threads) as pool:
        return list(pool.map(function, *zip(*jobs, strict=True)))


def _limit_threads() -> None:
    import torch

    torch.set_num_threads(1)
