"""Prints the results of `cptrl trade` and `cptrl backtest`."""

from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Column, Table

from cptrl.storage import run_directory

_COLUMNS = {
    "cpt_value": ("CPT value", "+,.4f"),
    "log_return": ("log return", "+.3f"),
    "sharpe": ("Sharpe", "+.2f"),
    "max_drawdown": ("drawdown", ".1%"),
}


def print_results(metrics: dict[str, Any], run: Path) -> None:
    """Print a table of the content of metrics.json, the verdict and the report's path in `run`."""
    test, rows = metrics["test"], {}
    for split in filter(metrics.get, ("train", "validation")):
        baselines = {name: metrics[split]["baselines"][name] for name in ("cash", "holding")}
        rows[split] = {"agent": metrics[split]} | baselines
    rows["test"] = {"agent": test, "agent by argmax": test["variants"]["argmax"]}
    rows["test"] |= test["baselines"]
    rows["test by seed"] = metrics.get("seeds", {})
    rows["other files"] = metrics.get("other_files", {})
    table = Table("", "", *(Column(x, justify="right") for x, _ in _COLUMNS.values()), box=None)
    for group, group_rows in rows.items():
        for index, (name, row) in enumerate(group_rows.items()):
            cells = ("" if row[k] is None else format(row[k], f) for k, (_, f) in _COLUMNS.items())
            table.add_row("" if index else group, name, *cells)
    Console(markup=False, emoji=False).print(table)
    print(test["verdict"], f"The report is {run / run_directory.REPORT}", sep="\n")
