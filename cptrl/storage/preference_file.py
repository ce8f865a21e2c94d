"""Preferences as JSON, in files of their own and inside saved agents."""

import inspect
import json
import os
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from torch import nn

from cptrl import utility, weighting
from cptrl.curve import Curve
from cptrl.errors import InputError
from cptrl.preference import FIT_METADATA_KEYS, Preference
from cptrl.storage.files import write_versioned_json
from cptrl.storage.migrations import get_current_version, migrate_content
from cptrl.utils.encoding import read_text
from cptrl.utils.validation import validate_choice, validate_number

_CURVE_MODULES = {"utility": utility, "gain_weight": weighting, "loss_weight": weighting}
_PRESETS: dict[str, Callable[[], Preference]] = {
    "tk": Preference.tversky_kahneman,
    "neutral": Preference,
}
_PARAMETRIC_PRESETS = {"cvar": Preference.cvar, "entropic": Preference.entropic}


def read_preference(source: str | os.PathLike[str]) -> Preference:
    """Return the preference that `source` names.

    Args:
        source: `tk`, `neutral`, `cvar:LEVEL`, `entropic:RISK_AVERSION`, or a preference file.
    """
    name, _, number = str(source).strip().lower().partition(":")
    if name in _PRESETS and not number:
        return _PRESETS[name]()
    if name in _PARAMETRIC_PRESETS:
        try:
            parameter = float(number)
        except ValueError:
            raise InputError(f"{name} takes a number, as in {name}:0.1, got {number!r}.") from None
        return _PARAMETRIC_PRESETS[name](parameter)
    if not os.path.isfile(path := os.path.expanduser(source)):  # noqa: PTH111, PTH113 (never raise)
        raise InputError(
            f"The preference {source} is not tk, neutral, cvar:X, entropic:X or a file."
        )
    return _read_file(Path(path))


def _read_file(path: Path) -> Preference:
    text = read_text(path)
    try:
        config = _validate_object(
            "The top level", json.loads(text, object_pairs_hook=_build_unique_dict)
        )
        config.setdefault("version", get_current_version("preference"))
        validate_number("version", config["version"], 1)
        return build_preference(migrate_content("preference", path, config))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a usable preference file: {error}") from None


def write_preference(preference: Preference, path: str | os.PathLike[str]) -> None:
    """Write `preference` as JSON for `read_preference`. Custom curves raise `InputError`."""
    config = describe_preference(preference)
    build_preference(config)  # raises if the file could not be read back
    write_versioned_json(Path(path), "preference", config)


def describe_preference(preference: Preference) -> dict[str, Any]:
    """Serialise `preference` to JSON values. A custom curve is recorded by class name only."""
    curves = {
        name: _serialize_curve(getattr(preference, name), module)
        for name, module in _CURVE_MODULES.items()
    }
    fitted = {key: x for key in FIT_METADATA_KEYS if (x := getattr(preference, key))}
    return {**curves, "reference": preference.reference.tolist(), **fitted}


def build_preference(config: dict[str, Any]) -> Preference:
    """Validate the output of `describe_preference`, and construct the preference."""
    arguments = dict(config)
    for key, value in config.items():
        validate_choice(
            "A preference's key", key, (*_CURVE_MODULES, "reference", *FIT_METADATA_KEYS)
        )
        if key in _CURVE_MODULES:
            arguments[key] = _build_curve(key, value, _CURVE_MODULES[key])
        elif key == "reference":
            _validate_numbers(key, value)
    return Preference(**arguments)


def _get_curve_classes(module: ModuleType) -> dict[str, type[nn.Module]]:
    """Return the classes that a file may name: those with a formula, and `Dual`."""
    classes: list[tuple[str, Any]] = inspect.getmembers(module, inspect.isclass)
    return {name: x for name, x in classes if x is weighting.Dual or "formula" in vars(x)}


def _serialize_curve(curve: nn.Module, module: ModuleType) -> dict[str, Any]:
    kind = type(curve).__name__
    if _get_curve_classes(module).get(kind) is not type(curve):
        return {"custom": kind}
    if isinstance(curve, Curve):
        return {"kind": kind, **curve.get_arguments()}
    return {"kind": kind, "weighting": _serialize_curve(curve.get_submodule("weighting"), module)}


def _build_curve(name: str, config: object, module: ModuleType) -> nn.Module:
    arguments = _validate_object(name, config)
    if "custom" in arguments:
        raise InputError(
            f"{arguments['custom']!r} is a custom class, which a file cannot store."
            " Pass the preference itself, as preference=."
        )
    kind = arguments.pop("kind", None)
    validate_choice(f"{name}'s kind", kind, tuple(_get_curve_classes(module)))
    curve_class = _get_curve_classes(module)[kind]
    for key, value in arguments.items():
        validate_choice(
            f"A key of {kind}", key, ("kind", *getattr(curve_class, "domains", ["weighting"]))
        )
        if key == "weighting":
            arguments[key] = _build_curve(key, value, module)
        else:
            _validate_numbers(key, value)
    try:
        inspect.signature(curve_class).bind(**arguments)
    except TypeError as error:
        raise InputError(f"{kind} is {error}.") from None
    return curve_class(**arguments)


def _validate_object(name: str, config: object) -> dict[str, Any]:
    if not isinstance(config, dict):
        raise InputError(f"{name} must be a JSON object, got {config!r:.40}.")
    return dict(config)


def _build_unique_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise InputError(f"{key!r} is a duplicate key. Remove one.")
    return dict(pairs)


def _validate_numbers(name: str, value: object) -> None:
    """Accept a number, a `[..., 1]` batch or knots. Any other list would be broadcast."""
    elements, is_knots = np.array(value, dtype=object), name == "knots"
    is_numeric = all(
        type(x) is float or (type(x) is int and abs(x) < 2**63) for x in elements.ravel()
    )
    if not (is_numeric and (is_knots or elements.shape[-1:] in ((), (1,)))):
        expected = "pairs of numbers" if is_knots else "a number"
        raise InputError(f"{name} must be {expected}, got {value!r:.40}.")
