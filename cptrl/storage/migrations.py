"""Format versions of stored files, and the migrations from each old format to the current one.

This is the only module that knows old keys. A format change appends one function to its file type
in `_MIGRATIONS`, which increments that type's version, and adds a directory to `tests/stored`.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from cptrl.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

type FileType = Literal["agent", "preference", "trader", "live", "run"]
type Content = dict[str, Any]


def _migrate_agent_from_1(header: Content) -> Content:
    """Format 2 records the data and masks seen in training, and requires every progress key."""
    counters = {"validated": False, "logged": 0, "best_value": None} | header["progress"]
    optional = {"course": {"start": 0, "goal": 0, "key": 0}, "seconds": 0.0, "figures": {}}
    return (
        optional
        | header
        | {
            "steps": counters.pop("steps" if "steps" in counters else "num_timesteps"),
            "progress": counters,
            "data_ranges": [],
            "has_complete_data_ranges": False,
            "uses_action_masks": None,
        }
    )


def _migrate_run_from_1(record: Content) -> Content:
    """Format 1 runs treated a volume column of zeros as data, so their agents observe it."""
    return record | {"keep_zero_volume": True}


_MIGRATIONS: dict[FileType, list[Callable[[Content], Content]]] = {
    "agent": [_migrate_agent_from_1],
    "preference": [],
    "trader": [],
    "live": [],
    "run": [_migrate_run_from_1],
}

# Every stored live.json holds a hash of these fields in this order, so the lists never change.
_FINGERPRINT_FIELDS = {
    "settings": "positions continuous fee spread slippage delay interest horizon reference capital"
    " ruin_floor check_leaks",
    **dict.fromkeys(("columns", "features", "bar_seconds", "seen", "best_constant", "seed"), ""),
    "reading": "encoding separator decimal header_line sheet date_format day_first time_column"
    " clock_column open_column high_column low_column close_column volume_column adjusted"
    " repeated_times skip_bad_rows",
}


def get_current_version(file_type: FileType) -> int:
    """Return the format version that this release writes for `file_type`."""
    return len(_MIGRATIONS[file_type]) + 1


def migrate_content(file_type: FileType, path: Path, content: Content) -> Content:
    """Convert the JSON content of the file at `path` to the current format, without `version`."""
    version, current_version = content["version"], get_current_version(file_type)
    if type(version) is not int or version < 1:
        raise InputError(f"{path} has the format {version!r}, which cptrl never wrote.")
    if version > current_version:
        raise InputError(
            f"{path} has format {version}; this cptrl reads up to {current_version}. Upgrade it."
        )
    content = {key: value for key, value in content.items() if key != "version"}
    for migrate in _MIGRATIONS[file_type][version - 1 :]:
        content = migrate(content)
    return content


def migrate_agent_tensors(tensors: "dict[str, Tensor]") -> "dict[str, Tensor]":
    """Add the tensors that are optional in format 1."""
    if "update.visits" not in tensors:
        return tensors
    # Without a recorded range of outcome codes, every state-action pair counts as stochastic.
    zeros = tensors["update.visits"].long() * 0
    return {"update.lowest": zeros - 2**63, "update.highest": zeros + (2**63 - 1)} | tensors


def select_fingerprint_fields(trader_config: Mapping[str, Any]) -> Content:
    """Return the part of `trader.json` that identifies a trader to its `live.json`."""
    return {
        key: {x: trader_config[key][x] for x in names.split()} if names else trader_config[key]
        for key, names in _FINGERPRINT_FIELDS.items()
    }
