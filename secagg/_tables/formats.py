"""What kind of file some bytes are, whatever its name says, and how a compressed one unpacks."""

import bz2
import gzip
import io
import lzma
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum
from importlib.util import find_spec
from typing import Any

from .._base.errors import SecaggError, UsageError
from .._base.extras import MissingExtraError
from . import limits

SAVE_AS_CSV = "save the table as CSV or .xlsx"
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zip")


class FileFormat(Enum):
    """Each value is what a message calls the format."""

    TEXT = "text"
    XLSX = "an .xlsx workbook"
    XLS = "an .xls workbook, or one with a password"
    ODS = "an .ods workbook"
    STATA = "a Stata file"
    SPSS = "an SPSS file"
    SAS = "a SAS file"
    SAS_TRANSPORT = "a SAS transport file"
    PARQUET = "a Parquet file"
    GZIP = "a gzip file"
    BZIP2 = "a bzip2 file"
    XZ = "an xz file"
    ZIP = "a zip archive"


_STARTS = {
    FileFormat.XLS: rb"\xd0\xcf\x11\xe0",
    # Before format 117: the format's number, the byte order, and a 1.
    FileFormat.STATA: rb"<stata_dta>|[\x66-\x73][\x01\x02]\x01|\x66\x00\x01\x00",
    FileFormat.SPSS: rb"\$FL[23]",
    FileFormat.SAS: rb"\x00{12}\xc2\xea\x81\x60",
    FileFormat.SAS_TRANSPORT: rb"HEADER RECORD\*{7}LIB",
    FileFormat.PARQUET: rb"PAR1[\x00-\x08\x15]",
    FileFormat.GZIP: rb"\x1f\x8b",
    FileFormat.BZIP2: rb"BZh\d1AY&SY",
    FileFormat.XZ: rb"\xfd7zXZ",
    FileFormat.ZIP: rb"PK\x03\x04",
}
# These hold enough text to pass for a table, or are common enough to deserve their name.
_REFUSED = {
    "a pickle, which could run code": rb"\x80[\x02-\x05]",
    "a PDF": rb"%PDF",
    "a file of R": rb"RD[XA]\d\n|X\n\x00\x00\x00",
    "an SQLite database": rb"SQLite format 3\x00",
    "a tar archive": rb"(?s).{257}ustar[\x00 ][0 ][0\x00]",
    "compressed with Zstandard": rb"\x28\xb5\x2f\xfd",
    "a web page or XML": rb"(?i)(\xef\xbb\xbf)?\s*<(\?xml|!doctype|html|table)\b",
}


def identify(data: bytes, source: str) -> FileFormat:
    """Raises UsageError for a format that is known, and not read."""
    for kind, start in _REFUSED.items():
        if re.match(start, data):
            raise UsageError(f"{source} is {kind}; {SAVE_AS_CSV}")
    for found, start in _STARTS.items():
        if re.match(start, data):
            return _kind_of_zip(data, source) if found is FileFormat.ZIP else found
    return FileFormat.TEXT


def _kind_of_zip(data: bytes, source: str) -> FileFormat:
    with reading(source, FileFormat.ZIP), zipfile.ZipFile(io.BytesIO(data)) as archive:
        size = sum(part.file_size for part in archive.infolist())
        limits.check_bytes(f"{source}, unpacked,", size)
        names = archive.namelist()
    if "[Content_Types].xml" in names:
        return FileFormat.XLSX
    return FileFormat.ODS if "content.xml" in names else FileFormat.ZIP


def unpack(data: bytes, source: str) -> tuple[bytes, FileFormat]:
    """Return a file's content and its format, with one layer of compression taken off.

    Raises UsageError if it is damaged, too large, or in a format that is not read.
    """
    outer = identify(data, source)
    if outer not in _OPENERS:
        return data, outer
    with reading(source, outer), _OPENERS[outer](io.BytesIO(data)) as file:
        content: bytes = file.read(limits.MAX_BYTES + 1)
    limits.check_bytes(f"{source}, unpacked,", len(content))
    inner = identify(content, source)
    if inner in _OPENERS:
        raise UsageError(f"{source} holds {inner.value}; unpack it first")
    return content, inner


def _open_only_member(file: io.BytesIO) -> io.BytesIO:
    with zipfile.ZipFile(file) as archive:
        # macOS adds a folder of its own to each archive.
        names = [name for name in archive.namelist() if not re.search(r"^__MACOSX/|/$", name)]
        if len(names) != 1:
            raise ValueError(f"it holds {len(names)} files, and not one")
        return io.BytesIO(archive.read(names[0]))


_OPENERS: dict[FileFormat, Callable[[io.BytesIO], Any]] = {
    FileFormat.GZIP: gzip.open,
    FileFormat.BZIP2: bz2.open,
    FileFormat.XZ: lzma.open,
    FileFormat.ZIP: _open_only_member,
}


@contextmanager
def reading(source: str, kind: FileFormat) -> Iterator[None]:
    """Turn a library's failure into our error. None has a class that covers a damaged file."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of styles, extensions and speed
            yield
    except (SecaggError, MemoryError):
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:120] or type(error).__name__
        raise UsageError(
            f"{source} seems to be {kind.value}, but cannot be read ({cause}); {SAVE_AS_CSV}"
        ) from error


def require_readers(source: str, kind: FileFormat, **packages: str) -> None:
    """`packages` gives the name on PyPI of each module that is needed."""
    missing = [package for module, package in packages.items() if find_spec(module) is None]
    if missing:
        raise MissingExtraError(
            f"{source} is {kind.value}; to read it, run pip install {' '.join(missing)}, "
            "or save the table as CSV"
        )
