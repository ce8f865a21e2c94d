"""Time and memory of `read_prices` against `pandas.read_csv`, which does not parse dates."""

import tempfile
import timeit
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from cptrl.trading.prices import read_prices
from experiments.benchmarks import simulated
from experiments.common.tables import Row


def run_benchmark(quick: bool) -> list[Row]:
    """Return one row per number of minute bars and timestamp format."""
    rows: list[Row] = []
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "prices.csv"
        for bar_count in (20_000,) if quick else (100_000, 1_000_000):
            values = simulated.generate_prices(bar_count).to_csv(header=False, index=False)
            for time_format, times in _format_timestamps(bar_count).items():
                lines = map(",".join, zip(times, values.splitlines(), strict=True))
                path.write_text("time,open,high,low,close,volume\n" + "\n".join(lines) + "\n")
                rows.append({"times": time_format, "bars": bar_count, **_measure_readers(path)})
    return rows


def _format_timestamps(bar_count: int) -> dict[str, list[str]]:
    times = np.datetime64("2020-01-01", "s") + 60 * np.arange(bar_count)
    iso = np.datetime_as_string(times).tolist()
    return {
        "ISO": iso,
        "Unix ms": [str(1000 * second) for second in times.astype(np.int64).tolist()],
        "day first": [f"{t[8:10]}.{t[5:7]}.{t[:4]} {t[11:]}" for t in iso],
    }


def _measure_readers(path: Path) -> Row:
    ours, peer = (
        min(timeit.repeat(partial(read, path), number=1, repeat=9))
        for read in (read_prices, pd.read_csv)
    )
    tracemalloc.start()  # traces Python and NumPy allocations, but not the parser's buffers
    read_prices(path)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return {
        "read_prices (s)": round(ours, 3),
        "read_csv (s)": round(peer, 3),
        "ratio": round(ours / peer, 2),
        "peak traced (MB)": round(peak_bytes / 1e6, 1),
    }
