"""Runs the parts of a benchmark."""

from collections.abc import Callable, Mapping

from cptrl.errors import InputError
from cptrl.utils.validation import validate_choice
from experiments.common.options import BenchmarkOptions, require_extras
from experiments.common.tables import Row, print_table, write_table


def run_parts(parts: Mapping[str, Callable[[], list[Row]]], options: BenchmarkOptions) -> None:
    """Run the parts that `options.only` selects, and print and save each one's table."""
    paths = {name: options.out and options.out / f"{name}.csv" for name in options.only or parts}
    for name, path in paths.items():
        validate_choice("--only", name, tuple(parts))
        if path and path.exists():
            raise InputError(f"{path} exists, and results are never overwritten. Change --out.")
    for name, path in paths.items():
        with require_extras("peers,mujoco", f"The part {name}"):
            rows = parts[name]()
        print_table(name, rows)
        if path:
            write_table(path, rows)
