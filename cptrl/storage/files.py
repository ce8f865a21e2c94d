"""Atomic writes, versioned JSON and inter-process locks for cptrl's own files."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cptrl.errors import InputError
from cptrl.storage.migrations import FileType, get_current_version, migrate_content

LOCK = ".lock"
TEMPORARY_FILE_PATTERN = ".*.partial"
"""Glob of the temporary files left by a process that was killed in `write_atomically`."""
_STRING_OR_LITERAL = re.compile(r'"(?:[^"\\]|\\.)*"|NaN|-?Infinity')


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path` with `content`, so that a crash leaves the old file or the whole new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(
        TEMPORARY_FILE_PATTERN.replace("*", f"{path.name}.{os.getpid()}")
    )
    try:
        with attach_filename(path), temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def attach_filename(path: Path) -> Iterator[None]:
    """Set `path` as the filename of any `OSError`, since the error from a full disk has none."""
    try:
        yield
    except OSError as error:
        error.filename = str(path)
        raise


def format_json(content: object, indent: int | None = None, keep_infinity: bool = False) -> str:
    """Serialise `content`, which may hold numpy scalars, as standard JSON.

    The standard has no NaN or infinity, so these become null. With `keep_infinity`, infinity
    becomes 1e999 instead, a valid number that parses as infinity.
    """
    infinity = "1e999" if keep_infinity else None
    literals = {"NaN": None, "Infinity": infinity, "-Infinity": infinity and f"-{infinity}"}
    text = json.dumps(content, indent=indent, default=lambda x: x.item())
    return _STRING_OR_LITERAL.sub(lambda x: literals.get(x[0], x[0]) or "null", text)


def write_json(path: Path, content: dict[str, Any], keep_infinity: bool = False) -> None:
    """Write `content` atomically as indented JSON. See `format_json` for `keep_infinity`."""
    write_atomically(path, (format_json(content, 2, keep_infinity) + "\n").encode())


def write_versioned_json(path: Path, file_type: FileType, content: dict[str, Any]) -> None:
    """Write `content` as JSON, with the current format version of `file_type`."""
    write_json(path, {"version": get_current_version(file_type), **content}, keep_infinity=True)


@contextmanager
def open_versioned_json(path: Path, file_type: FileType) -> Iterator[dict[str, Any]]:
    """Yield a versioned JSON file's content, migrated to the current format.

    An `InputError`, missing key or wrong type in the `with` block is reported against `path`.
    """
    try:
        content = migrate_content(file_type, path, json.loads(path.read_bytes()))
        try:
            yield content
        except InputError as error:
            raise InputError(f"Cannot load {path}: {error}") from None
    except InputError:
        raise
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        raise InputError(f"{path} is damaged, or was not written by cptrl.") from None


@contextmanager
def acquire_lock(path: Path, timeout_seconds: float = 0) -> Iterator[None]:
    """Hold an exclusive lock on a file or directory. It is released if the process dies.

    Raises:
        InputError: Another process still holds the lock after `timeout_seconds`.
    """
    import filelock  # slow to import

    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(get_lock_path(path)).acquire(timeout=timeout_seconds)
    except filelock.Timeout:
        raise InputError(f"Another process is writing {path}. Wait for it, or stop it.") from None
    with lock:
        yield


def get_lock_path(path: Path) -> Path:
    """Return the lock file of `path`: inside a directory, or beside a file."""
    return path / LOCK if path.is_dir() else path.with_name(f".{path.name}{LOCK}")
