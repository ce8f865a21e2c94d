"""Quoting and plurals in messages."""

from collections.abc import Collection
from itertools import islice

_MAX_LISTED = 12


def sanitize_text(text: str, max_length: int) -> str:
    """Truncate `text` to `max_length` and replace its control characters with spaces."""
    printable = "".join(
        character if character.isprintable() else " " for character in text[:max_length]
    )
    return printable + "..." * (len(text) > max_length)


def quote_value(cell: object) -> str:
    """Format `cell` for a message: sanitized, truncated and in double quotes."""
    return f'"{sanitize_text(str(cell), 40)}"'


def format_list(values: Collection[object]) -> str:
    """Quote the first of `values`, and count the rest."""
    listed = ", ".join(map(quote_value, islice(values, _MAX_LISTED)))
    return listed + f" and {len(values) - _MAX_LISTED:,} more" * (len(values) > _MAX_LISTED)


def format_count(count: int, noun: str) -> str:
    """Format a count with its noun, such as "1 row" or "1,200 rows"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"
