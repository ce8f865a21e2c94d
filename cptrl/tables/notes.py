"""Notes on how a table was read."""

from typing import Literal, Self

NoteKind = Literal["format", "columns", "skipped_lines", "dropped_rows", "repair", "anomaly"]


class Note(str):
    """A one-line message that users handle as a string, and that code selects by `kind`.

    Attributes:
        kind: "format" for an inferred encoding, sheet or date format; "columns" for the choice of
            columns; "skipped_lines" for titles and totals around the values; "dropped_rows" for
            data that is missing from the result; "repair" for values that were changed or
            reordered; "anomaly" for suspect values that were kept.
    """

    kind: NoteKind

    def __new__(cls, text: str, kind: NoteKind = "format") -> Self:
        note = super().__new__(cls, text)
        note.kind = kind
        return note
