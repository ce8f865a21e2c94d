"""`cptrl fit`: estimate a preference from observed decisions."""

import hashlib
import io
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from tyro.conf import Positional

import cptrl
from cptrl.cli.config import parse_options
from cptrl.errors import InputError
from cptrl.inverse.settings import ChoiceTableSettings, FitSettings
from cptrl.storage.files import write_atomically
from cptrl.tables.csv_escape import escape_formula

if TYPE_CHECKING:
    import pandas as pd

    from cptrl.inverse.result import Fit
    from cptrl.preference import Preference


@dataclass(frozen=True)
class Options:
    """Fit a preference to choices, certainty equivalents or trajectories, and save it."""

    file: Positional[str]
    """A table with a row for each trial, or for each step with its state and action."""
    out: Path = Path("preference.json")
    """A new file, for --preference. The estimates and the plot are written beside it."""
    preference: str | None = None
    """The family, the fixed values and the initial values: tk, neutral, entropic:2 or a file. By
    default tk, and for trajectories its utility alone."""
    subject: str | None = None
    """Write this subject's preference, instead of the typical one."""
    unit: str | None = None
    """The unit of the outcomes, such as USD. For choices, money by default."""
    valuation: Literal["total", "nested"] | None = None
    """For choices: total (the default) to train with cptrl trade, nested for Q-learning."""
    env: str | None = None
    """For trajectories: the task, such as FrozenLake-v1 or cptrl/RideSharing-v0. By default it is
    estimated from the file's reward and next_state."""
    discount: float | None = None
    """For trajectories: by default the task's own, or else 0.95."""
    fitting: FitSettings = field(default_factory=FitSettings)
    reading: ChoiceTableSettings = field(default_factory=ChoiceTableSettings)


def main(args: list[str]) -> None:
    options = parse_options(Options, args, "cptrl fit")
    out = options.out
    csv_path, plot_path = (out.parent / f"{out.stem}-{x}" for x in ("estimates.csv", "curves.png"))
    paths = [csv_path, plot_path, out]
    _check_outputs(paths)
    fit = _fit_file(options)
    print(fit)
    selected = fit if options.subject is None else fit.of(options.subject)
    if arbitrary_names := [name for name in selected.arbitrary if name in selected.assumed]:
        raise InputError(
            f"No preference was written, as the data do not identify {', '.join(arbitrary_names)}."
            " Name fewer parameters in --free."
        )
    table = _escape_subject_ids(fit.to_frame().reset_index()).to_csv(index=False)
    cptrl.inverse.draw_curves(selected).savefig(plot := io.BytesIO(), format="png", dpi=130)
    _write_outputs(paths, [table.encode(), plot.getvalue()], selected.typical)
    owner = "the typical subject's" if len(selected.subjects or ()) > 1 else "the"
    print(f"Wrote {owner} preference to {out}, with {csv_path} and {plot_path}.")


def _get_manifest_path(out: Path) -> Path:
    """The manifest lists the hashes of a fit's files until its preference is written."""
    return out.parent / f".{out.name}.pending"


def _check_outputs(paths: list[Path]) -> None:
    """Raise if a path exists, unless it is empty or was left by an interrupted fit."""
    manifest_path = _get_manifest_path(paths[-1])
    pending = manifest_path.read_bytes().split() if manifest_path.exists() else []
    for path in filter(Path.exists, paths):
        if not path.is_file() or _hash_content(path.read_bytes()) not in [
            *pending,
            _hash_content(b""),
        ]:
            raise InputError(f"{path} exists, and is never overwritten. Change --out.")


def _hash_content(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


def _write_outputs(paths: list[Path], contents: list[bytes], preference: "Preference") -> None:
    """Write `contents`, then the preference, so that a fit killed earlier can be run again."""
    _check_outputs(paths)  # another process may have written them during the fit
    for path in paths:
        path.unlink(missing_ok=True)
    manifest_path = _get_manifest_path(paths[-1])
    write_atomically(manifest_path, b"\n".join(map(_hash_content, contents)))
    for path, content in zip(paths[:-1], contents, strict=True):
        write_atomically(path, content)
    cptrl.write_preference(preference, paths[-1])
    manifest_path.unlink()


def _fit_file(options: Options) -> "Fit":
    # Imported here so that --help does not load torch.
    from cptrl.envs.finite.trajectory_log import is_decision_log
    from cptrl.inverse.data.trials import read_decision_table

    initial = cptrl.read_preference(options.preference or "tk")
    settings = asdict(options.fitting) | asdict(options.reading)
    if options.fitting.tied == ("none",):
        settings["tied"] = ()
    if not is_decision_log(read_decision_table(options.file, options.reading)):
        has_task = options.env or options.discount is not None
        _reject_option(has_task, "--env and --discount are for trajectories")
        labels: Any = {"valuation": options.valuation or "total", "unit": options.unit or "money"}
        return cptrl.inverse.fit_choices(options.file, initial, **labels, **settings)
    _reject_option(options.valuation == "total", "trajectories require --valuation nested")
    column_names = [settings.pop(name) for name in ("answer_column", "subject_column")]
    _reject_option(any(column_names), "name a trajectory's columns action and subject")
    initial = initial if options.preference else cptrl.Preference(initial.utility)
    task: Any = {"mdp": options.env, "discount": options.discount, "unit": options.unit}
    return cptrl.inverse.fit_log(options.file, initial, **task, **settings)


def _reject_option(is_set: object, reason: str) -> None:
    if is_set:
        raise InputError(f"An option does not apply to this file: {reason}.")


def _escape_subject_ids(frame: "pd.DataFrame") -> "pd.DataFrame":
    """Keep spreadsheets from evaluating a subject id as a formula."""
    if "subject" in frame:
        frame["subject"] = frame["subject"].map(str).map(escape_formula)
    return frame
