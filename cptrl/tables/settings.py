"""Options that override what the table reader would infer."""

from dataclasses import dataclass, fields
from typing import Literal

from tyro.conf import DisallowNone

from cptrl.errors import InputError
from cptrl.utils.validation import validate_choice, validate_integer


@dataclass(frozen=True, kw_only=True)
class TableSettings:
    """Format of a table. An option left as None is inferred."""

    encoding: str | None = None
    """Text encoding of the file, such as utf-8 or cp1252."""
    separator: str | None = None
    """The character between cells, or "tab"."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark. The other one may group thousands."""
    header_line: int | None = None
    """The line that holds the column names, or 0 if none does."""
    sheet: str | None = None
    """The sheet of a workbook, or the key of a JSON document, that holds several tables."""
    date_format: str | None = None
    """A strptime format such as %d/%m/%y; or s, ms, us, ns or serial for dates given as numbers."""
    day_first: DisallowNone[bool | None] = None  # so that it is a pair of flags
    """Whether 01/02/2024 is 1 February. If not, it is 2 January."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type is bool:
                validate_choice(field.name, value, (True, False))
            elif field.type == str | None and not isinstance(value, str | None):
                raise InputError(f"{field.name} must be a string, got {value!r}.")
        validate_choice("day_first", self.day_first, (True, False, None))
        validate_choice("decimal", self.decimal, (".", ",", None))
        if self.header_line is not None:
            validate_integer("header_line", self.header_line, 0)
        if (delimiter := self.delimiter) is not None and (
            len(delimiter.encode()) != 1 or delimiter in '"\r\n\0'
        ):
            raise InputError(f'separator must be one ASCII character or "tab", got {delimiter!r}.')
        try:
            "a".encode("utf-8" if self.encoding is None else self.encoding)
        except (LookupError, ValueError):
            raise InputError(f"encoding {self.encoding!r} is unknown. Try utf-8.") from None

    @property
    def delimiter(self) -> str | None:
        """`separator` as a character, with "tab" translated."""
        return "\t" if self.separator in ("tab", r"\t") else self.separator
