"""Size limits, checked before a table is decoded so that oversized input fails quickly."""

from cptrl.errors import InputError

MAX_BYTES = 2_000_000_000
"""After decoding. Ten years of minute bars, twelve columns wide, take under half of it."""
MAX_COLUMNS = 5_000
MAX_EXPANSION = 100
"""Decoded bytes per stored byte. Real prices compress 3 to 30 times."""
CELL_BYTES = 8
_EXEMPT_BYTES = 4_000_000  # a table of this size is harmless at any compression ratio


def validate_size(source: str, decoded_bytes: int, stored_bytes: int) -> None:
    """Raise if `decoded_bytes` exceeds `MAX_BYTES`, or `MAX_EXPANSION` times `stored_bytes`."""
    if decoded_bytes > MAX_BYTES:
        raise InputError(
            f"{source}: the table is over the limit of {MAX_BYTES / 1e9:g} GB. Split it."
        )
    if decoded_bytes > _EXEMPT_BYTES + MAX_EXPANSION * stored_bytes:
        raise InputError(
            f"{source}: the table expands to at least {decoded_bytes / 1e6:,.0f} MB, over the "
            f"limit of {MAX_EXPANSION} times its stored size. Save it as plain CSV."
        )


def validate_width(source: str, column_count: int) -> None:
    """Raise if `column_count` exceeds `MAX_COLUMNS`."""
    if column_count > MAX_COLUMNS:
        raise InputError(
            f"{source}: the table has {column_count:,} columns, over the limit of {MAX_COLUMNS:,}. "
            "Remove the unused ones."
        )
