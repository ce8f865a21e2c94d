"""Text decoding for tables, configs and preference files."""

from contextlib import suppress
from pathlib import Path

import charset_normalizer

from cptrl.errors import InputError

MAX_BYTES = 10_000_000
_WIDE_CODECS = ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]


def detect_encoding(sample: bytes) -> str | None:
    """Return the Unicode or cp1252 codec of `sample`, or None. Valid UTF-8 takes priority."""
    has_null_bytes = b"\0" in sample  # UTF-16, UTF-32 or a corrupt file
    with suppress(UnicodeError):
        if not has_null_bytes and sample.decode():
            return "utf-8"
    # These files have too few words to distinguish code pages or to meet the default threshold.
    codecs = ["utf_8", "cp1252", *(_WIDE_CODECS if has_null_bytes else ())]
    match = charset_normalizer.from_bytes(sample, cp_isolation=codecs, threshold=1).best()
    return None if match is None else match.encoding.replace("utf_8", "utf-8")


def read_text(path: Path) -> str:
    """Read and decode a small text file, such as a config, of at most `MAX_BYTES`."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). Check the path.") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES / 1e6:g} MB. Check that it is the right file.")
    if (encoding := detect_encoding(content)) is None:
        raise InputError(f"{path} is not text. Save it as UTF-8.")
    return content.decode(encoding).removeprefix("\ufeff")
