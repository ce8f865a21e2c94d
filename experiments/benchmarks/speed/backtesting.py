"""Time and memory of a backtest by number of bars, each size in a new process."""

import time

import cptrl
from cptrl.trading import Market, Trader, backtest
from experiments.benchmarks import simulated
from experiments.common.parallel import run_in_subprocess
from experiments.common.profiling import get_peak_memory_mb
from experiments.common.tables import Row


def run_benchmark(quick: bool) -> list[Row]:
    """Return one row per number of minute bars, with the default GRU and horizon."""
    sizes = (2_000,) if quick else (100_000, 300_000, 1_000_000)
    return [run_in_subprocess(_measure_backtest, bar_count) for bar_count in sizes]


def _measure_backtest(bar_count: int) -> Row:
    prices = simulated.generate_prices(bar_count)[["close"]]
    market = Market(prices[:1000], horizon=128)
    trader = Trader.of(cptrl.CPTPG(market, cptrl.Preference.tversky_kahneman(), device="cpu"))
    initial_memory, start_time = get_peak_memory_mb(), time.perf_counter()
    result = backtest(trader, prices)
    decision_count, ledger_time = len(result.ledger), time.perf_counter()
    _ = result.metrics
    return {
        "bars": bar_count,
        "ledger (s)": round(ledger_time - start_time, 2),
        "decisions/s": round(decision_count / (ledger_time - start_time)),
        "with baselines, variants and verdict (s)": round(time.perf_counter() - start_time, 2),
        "added peak memory (MB)": round(get_peak_memory_mb() - initial_memory),
    }
