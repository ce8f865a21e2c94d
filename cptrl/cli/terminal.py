"""Output streams that keep control characters in file names and cell text from the terminal."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

# Libraries emit colour codes even to a non-terminal if FORCE_COLOR is set, so these are dropped.
_COLOR_CODE = re.compile(r"\x1b\[[\d;]*m")
# C0 and C1 controls except newline, bidirectional overrides, and surrogates (undecodable bytes).
_CONTROL_CHARACTER = re.compile(
    r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)


class _EscapingStream:
    """Text stream that backslash-escapes control characters and any that it cannot encode."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def isatty(self) -> bool:
        return False

    def write(self, text: str) -> int:
        escaped = _CONTROL_CHARACTER.sub(lambda x: ascii(x[0])[1:-1], _COLOR_CODE.sub("", text))
        encoding = self._stream.encoding or "utf-8"
        self._stream.write(escaped.encode(encoding, "backslashreplace").decode(encoding))
        return len(text)


@contextmanager
def escape_output() -> Iterator[None]:
    """Escape everything written to `sys.stdout` and `sys.stderr`, except progress bars.

    A rich console on stderr bypasses the filter, since a progress bar needs cursor control.
    It must not display text from the user's files.
    """
    stdout: Any = sys.stdout and _EscapingStream(sys.stdout)  # None if the descriptor is closed
    stderr: Any = sys.stderr and _EscapingStream(sys.stderr)
    if stderr:
        stderr.rich_proxied_file = sys.stderr
    with redirect_stdout(stdout), redirect_stderr(stderr):
        yield
