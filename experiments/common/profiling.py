"""Wall-clock time and peak memory."""

import math
import sys
import time
from collections.abc import Callable
from pathlib import Path


def time_call[Result](
    function: Callable[..., Result], *args: object, **kwargs: object
) -> tuple[float, Result]:
    """Call `function` with the arguments, and return the elapsed seconds and its result."""
    start_time = time.perf_counter()
    result = function(*args, **kwargs)
    return time.perf_counter() - start_time, result


def get_peak_memory_mb() -> float:
    """Return this process's peak resident set size in MB, or NaN if not on Linux or macOS."""
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    status = Path("/proc/self/status")  # Linux's ru_maxrss starts at the parent's peak
    lines = status.read_text().splitlines() if status.exists() else []
    return next((int(x.split()[1]) * 1.024e-3 for x in lines if x.startswith("VmHWM")), math.nan)
