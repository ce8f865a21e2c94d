"""File type detection by content, and decompression."""

import bz2
import gzip
import io
import lzma
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from cptrl.errors import InputError
from cptrl.tables.limits import validate_size
from cptrl.utils.formatting import sanitize_text

Content = Path | bytes
"""The path of a plain file, which libraries read fastest, or the bytes of an archive or a pipe."""

_SIGNATURES = {
    "gzip": rb"\x1f\x8b",
    "bzip2": rb"BZh[1-9]",
    "xz": rb"\xfd7zXZ",
    "zip": rb"PK(\x03\x04|\x05\x06)",
    "Parquet": rb"PAR1",
    "Feather": rb"ARROW1",
    "JSON": rb'(\xef\xbb\xbf)?\s*(\[\s*[\[\]{]|\{\s*["}])',
}
_UNSUPPORTED_SIGNATURES = {
    "an Excel 97-2003 or password-protected workbook": rb"\xd0\xcf\x11\xe0",
    "an OpenDocument file": rb"PK\x03\x04.{26}mimetype",
    "a PDF document": rb"%PDF-",
    "an HTML or XML document": rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|\?xml|html|head|meta|table)\b",
    "an image": rb"\x89PNG|\xff\xd8\xff|GIF8[79]a",
    "an SQLite database": rb"SQLite format 3",
    "an HDF5 file": rb"\x89HDF",
    "a Python pickle": rb"\x80[\x02-\x05]",
    "a NumPy array": rb"\x93NUMPY",
    "a MATLAB file": rb"MATLAB \d\.\d MAT",
    "an R data file": rb"(RD[XA]\d\n)?X\n\0\0",
    "a Stata or SPSS file": rb"<stata_dta>|\$FL[23]",
    "an Arrow stream or a Feather version 1 file": rb"\xff\xff\xff\xff|FEA1",
    "a 7z, RAR, tar or Zstandard archive": rb"7z\xbc\xaf|Rar!\x1a|.{257}ustar|\x28\xb5\x2f\xfd",
}
_CHUNK_BYTES = 1 << 20


def open_content(content: Content) -> IO[bytes]:
    return content.open("rb") if isinstance(content, Path) else io.BytesIO(content)


def get_size(content: Content) -> int:
    return content.stat().st_size if isinstance(content, Path) else len(content)


@contextmanager
def translate_errors(source: str) -> Iterator[None]:
    """Convert any failure to `InputError`: the libraries that read files share no exception."""
    try:
        yield
    except InputError:
        raise
    except ImportError:
        raise InputError(f'{source}: reading it needs pip install ".[tables]".') from None
    except Exception as error:
        message = getattr(error, "strerror", None) or str(error) or type(error).__name__
        cause = sanitize_text(message, 80)
        raise InputError(f"{source}: cannot be read ({cause}). Check the path and file.") from None


def load_file(source: str, path: Path) -> tuple[str, Content]:
    """Detect the type of a file from its first bytes, and decompress it.

    Args:
        source: File name for messages.
        path: A regular file or a pipe.

    Returns:
        The type ("text", "xlsx", "Parquet", "Feather" or "JSON"), and the content.
    """
    with translate_errors(source):
        content: Content = path
        if not path.is_file():  # a pipe can be read only once
            with path.open("rb") as pipe:
                content = _read_limited(source, pipe, None)
        validate_size(source, get_size(content), get_size(content))
        if (file_type := _detect_type(source, content)) in _DECOMPRESSORS:
            if file_type == "zip":
                validate_zip_size(source, content)
            with open_content(content) as stored, _DECOMPRESSORS[file_type](stored) as file:
                content = _read_limited(source, file, stored)
            file_type = _detect_type(source, content)
    if file_type in _DECOMPRESSORS:
        raise InputError(f"{source}: the archive contains another {file_type} archive. Extract it.")
    return file_type, content


def validate_zip_size(source: str, content: Content) -> None:
    """Check the sizes that a zip archive declares, before any member is decompressed."""
    with open_content(content) as file, zipfile.ZipFile(file) as archive:
        validate_size(source, sum(x.file_size for x in archive.infolist()), get_size(content))


def _detect_type(source: str, content: Content) -> str:
    with open_content(content) as file:
        start = file.read(512)
        for description, signature in _UNSUPPORTED_SIGNATURES.items():
            if re.match(signature, start, re.DOTALL):
                raise InputError(f"{source}: the file is {description}. Save its table as CSV.")
        file_type = next((name for name, x in _SIGNATURES.items() if re.match(x, start)), "text")
        if file_type == "zip" and "[Content_Types].xml" in (
            names := zipfile.ZipFile(file).namelist()
        ):
            if "xl/workbook.xml" not in names:
                raise InputError(
                    f"{source}: the file is an Office document, not xlsx. Save it as CSV."
                )
            return "xlsx"
    return file_type


def _read_limited(source: str, file: IO[bytes], stored: IO[bytes] | None) -> bytes:
    """Read `file`, checking its expansion against the position reached in `stored`."""
    buffer = io.BytesIO()
    while buffer.write(file.read(_CHUNK_BYTES)):
        validate_size(source, buffer.tell(), (stored or buffer).tell())
    return buffer.getvalue()


def _open_zip(file: IO[bytes]) -> IO[bytes]:
    with zipfile.ZipFile(file) as archive:
        members = [x for x in archive.infolist() if not (x.is_dir() or "__MACOSX" in x.filename)]
        if len(members) != 1 or members[0].flag_bits & 1:
            raise zipfile.BadZipFile("the archive must contain one file, with no password")
        return archive.open(members[0])


_DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    "gzip": gzip.open,
    "bzip2": bz2.open,
    "xz": lzma.open,
    "zip": _open_zip,
}
