"""One run of a study: its seeds, and the output directory for its tables, plots and logs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from cptrl.cli.config import format_toml, parse_options
from cptrl.storage.run_directory import TENSORBOARD, create_run_directory
from experiments.common import plots, tables
from experiments.common.intervals import compute_mean_interval
from experiments.common.options import TrialOptions
from experiments.common.trials import Trials


@dataclass(frozen=True, kw_only=True)
class StudyOptions(TrialOptions):
    seeds: int = 5
    """Number of seeds per case."""


@dataclass(frozen=True)
class Study(Trials):
    name: str
    output_directory: Path
    options: Any
    """The parsed command line, an instance of the study's own options class."""
    results: list[tables.Row] = field(default_factory=list)
    """The rows of the main table."""

    def get_log_directory(self, case: str, seed: int | None = None) -> Path | None:
        """Return a learner's `tensorboard_log`, or None if `seed` is not the first."""
        is_logged = seed in (None, self.seeds[0])
        return self.output_directory / TENSORBOARD / case if is_logged else None

    def log_curve(self, case: str, tag: str, steps: Iterable[int], values: Iterable[float]) -> None:
        """Write `values` against `steps` to TensorBoard, as the scalar `tag` of the run `case`."""
        from torch.utils.tensorboard import SummaryWriter  # slow to import

        with SummaryWriter(str(self.output_directory / TENSORBOARD / case)) as writer:
            for step, value in zip(steps, values, strict=True):
                writer.add_scalar(tag, value, step)

    def add_result(
        self, quantity: str, ours: ArrayLike, exact: object = None, published: object = None
    ) -> tables.Row:
        """Append a row to `results`, and return it so that the caller can add columns.

        Args:
            quantity: The row's label.
            ours: One value, or one per seed. Several are reported as a mean with a 95% interval.
            exact: The exact value, if it is known.
            published: The value in the source paper, if it has one.
        """
        mean, low, high = (x.item() for x in compute_mean_interval(ours))
        row = {"quantity": quantity, "published": published, "exact": exact, "ours": mean}
        self.results.append(row | {"95% from": low, "95% to": high} if low <= high else row)
        return self.results[-1]

    def save_table(self, name: str, rows: Iterable[Mapping[Any, object]]) -> None:
        """Write `rows` to `name.csv`."""
        tables.write_table(self.output_directory / f"{name}.csv", list(rows))

    def report_table(self, name: str, rows: Sequence[Mapping[Any, object]]) -> None:
        """Print `rows`, and write them to `name.csv`."""
        tables.print_table(name, rows)
        self.save_table(name, rows)

    def save_figure(self, figure: Figure, part: str = "") -> None:
        """Write `figure` as a PNG named after the study, and after `part` if there is one."""
        figure.savefig(self.output_directory / f"{self.name}{part and '-'}{part}.png")


def define_study(
    name: str, options_class: type[StudyOptions]
) -> Callable[[Callable[[Study], None]], Callable[[list[str]], None]]:
    """Return a decorator that turns a function of a `Study` into the command `name`.

    The command parses its arguments as `options_class`, creates the output directory, calls the
    function with the shared plot style active, and reports `Study.results`. A failure before any
    output removes the directory.
    """

    def run_command(run_study: Callable[[Study], None], args: list[str]) -> None:
        options = parse_options(options_class, args, f"python -m experiments {name}")
        config = format_toml(options)
        with create_run_directory(options.out, name, config) as path, rc_context(plots.STYLE):
            study = Study.from_options(options, name, path, options)
            try:
                run_study(study)
            finally:  # keep the results even if plotting fails
                if study.results:
                    study.report_table("results", study.results)
            print(f"Saved in {path}. For the curves: tensorboard --logdir {path}")

    return lambda run_study: partial(run_command, run_study)
