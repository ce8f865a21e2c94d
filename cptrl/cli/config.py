"""Options as a frozen dataclass: flags override a TOML file, which overrides the defaults."""

import itertools
import os
import re
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, is_dataclass
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, get_type_hints

import tomli_w
import tyro
from tyro import _errors as tyro_errors
from tyro.constructors import ConstructorRegistry, PrimitiveTypeInfo

from cptrl.errors import InputError
from cptrl.utils.encoding import read_text


def parse_options[Options](options_type: type[Options], args: list[str], program: str) -> Options:
    """Parse command-line arguments, and the `--config` file if `options_type` has that field.

    Args:
        options_type: A dataclass. Nested dataclasses share one flat set of flags and config keys.
        args: Command-line arguments after the subcommand's name.
        program: The command's name, for help and error messages.

    Raises:
        InputError: An argument or the config is invalid.
    """
    path = find_flag_value(args, "--config") if hasattr(options_type, "config") else None
    defaults = _load_defaults(options_type, Path(path)) if path else tyro.MISSING_NONPROP
    references = f"{path} and {program} --help" if path else f"{program} --help"
    with tyro_errors.on_parse_error(partial(_raise_input_error, references)):
        markers = (tyro.conf.OmitArgPrefixes,)
        return tyro.cli(options_type, args=args, default=defaults, prog=program, config=markers)


def format_toml(options: Any) -> str:
    """Return an options dataclass as the text of a file that `--config` accepts."""
    values = {
        key: str(value) if isinstance(value, Path) else value
        for key, value in _iterate_leaves(asdict(options))
        if value is not None and key not in ("config", "out")
    }
    text = tomli_w.dumps(values)
    if match := re.search(".*[\ud800-\udfff].*", text):  # surrogates stand for undecodable bytes
        raise InputError(
            f"{match[0].strip()!r} is not Unicode in this locale, so it cannot be saved."
            " Rename it, or use a locale that decodes it."
        )
    return text


def find_flag_value(args: list[str], flag: str) -> str | None:
    """Return the last value of `flag` in `args`, as `flag VALUE` or `flag=VALUE`, if any."""
    tokens = (token for arg in args for token in re.split(f"(?<=^{flag})=", arg))
    values = [value for token, value in itertools.pairwise(tokens) if token == flag]
    return values[-1] if values else None


def _load_defaults(options_type: type, path: Path) -> Any:
    """Return an instance with the file's values, unvalidated because flags may override them."""
    defaults: object = object.__new__(options_type)
    text, fields, assigned = read_text(path), dict(_iterate_fields(defaults)), set()
    try:
        entries = list(_iterate_leaves(tomllib.loads(text)))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None
    for key, value in entries:
        flag = key.lower().replace("-", "_")
        if flag.startswith("no_") and isinstance(value, bool):
            flag, value = flag.removeprefix("no_"), not value
        try:
            if flag not in fields or flag == "config":
                raise InputError("is not an option that a config can set")
            owner, name, annotation = fields[flag]
            if name in assigned:
                raise InputError("is set twice")
            vars(owner)[name] = _convert_value(value, annotation)
        except InputError as error:
            raise InputError(f"{path}: {key!r} {error}. Change or remove that line.") from None
        assigned.add(name)
    return defaults


def _iterate_fields(owner: object) -> Iterator[tuple[str, tuple[object, str, Any]]]:
    """Yield each flag with its owner, field name and type. `owner` receives its defaults."""
    for name, annotation in get_type_hints(type(owner), include_extras=True).items():
        if isinstance(annotation, type) and is_dataclass(annotation):
            yield from _iterate_fields(vars(owner).setdefault(name, object.__new__(annotation)))
        else:
            vars(owner)[name] = getattr(owner, name, tyro.MISSING)
            metadata = getattr(annotation, "__metadata__", ())
            aliases = [alias for x in metadata for alias in getattr(x, "aliases", None) or ()]
            for flag in (name, *aliases):
                yield flag.lstrip("-").replace("-", "_"), (owner, name, annotation)


def _convert_value(value: object, annotation: Any) -> object:
    """Convert a TOML value with tyro's constructor for the field's type."""
    spec: Any = ConstructorRegistry.get_primitive_spec(PrimitiveTypeInfo.make(annotation, set()))
    is_switch = "True" in (spec.choices or ())
    items = value if isinstance(value, list) and not is_switch else [value]
    if any(isinstance(x, bool) != is_switch for x in items):
        raise InputError(f"{'must' if is_switch else 'cannot'} be true or false")
    if any(isinstance(x, list | dict) or "\0" in str(x) for x in items):
        raise InputError(f"cannot hold {value!r:.40}")
    tokens = [os.path.expanduser(x) if x.startswith("~/") else x for x in map(str, items)]  # noqa: PTH111
    with suppress(ValueError):
        if spec.nargs in ("*", len(tokens)):
            return spec.instance_from_str(tokens)
    raise InputError(f"must be {spec.metavar}, got {value!r:.40}")


def _iterate_leaves(table: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        yield from _iterate_leaves(value) if isinstance(value, dict) else [(key, value)]


def _raise_input_error(references: str, event: tyro_errors.ParseErrorEvent) -> NoReturn:
    """Report one of tyro's parse errors in one line."""
    match event:
        case tyro_errors.UnrecognizedArgs(tokens=tokens):
            message = f"Unrecognised arguments: {' '.join(tokens)}"
        case tyro_errors.MissingArgs(missing_arguments=missing):
            message = f"Missing arguments: {', '.join(x.arg.display_name() for x in missing)}"
        case tyro_errors.InvalidChoice(argument=argument, value=value, choices=choices):
            message = (
                f"{argument.display_name()} must be one of {', '.join(choices)}, got {value!r}"
            )
        case tyro_errors.InstantiationFailure(argument=argument, message=message):
            message = (
                f"{argument.display_name()}: {message.splitlines()[0]}" if argument else message
            )
        case tyro_errors.BadValue(argument=argument):
            message = f"{argument.display_name()} requires a value"
        case _:
            message = f"Invalid arguments ({type(event).__name__})"
    raise InputError(f"{message.rstrip('.')}. See {references}.") from None
