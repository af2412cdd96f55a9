"""A file's bytes as text."""

import codecs
import re
from collections.abc import Iterator

from .._base.errors import UsageError

# UTF-32 comes first: its little-endian mark begins with that of UTF-16.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_NOT_TEXT = {
    b"\xd0\xcf\x11\xe0": "an old .xls workbook, or one with a password",
    b"\x1f\x8b": "compressed with gzip",
    b"PAR1": "a Parquet file",
    b"%PDF": "a PDF",
}
# What spreadsheets write around the world. Among all that exist, short texts are guessed badly.
_LEGACY = (
    *("cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874"),
    *("cp932", "gb18030", "cp949", "cp950", "euc_jp", "koi8_r", "mac_roman", "cp850"),
)
_SAMPLE_CELLS = 5000
_WESTERN_SIGNS = re.compile(r"[\xa0°µ²€®“”\u2013\u2019]|£(?= ?\d)")
_NOT_WESTERN = re.compile(r"[^\0-\x7f]{3}|^[^\0-\x7f]+$|[a-z][À-ÞŒŠŽŸ]")


def readings(data: bytes, source: str, encoding: str | None) -> Iterator[tuple[str, str | None]]:
    """Yield the text, likeliest first, each with its encoding if that is only a guess."""
    for magic, kind in _NOT_TEXT.items():
        if data.startswith(magic):
            raise UsageError(f"{source} is {kind}; save the table as CSV or .xlsx")
    if known := _marked(data) or encoding:
        yield _decode(data, source, known), None
        return
    try:
        text = data.decode()
    except UnicodeDecodeError:
        pass
    else:
        yield text, None
        return
    decoded = False
    for guess in _guesses(data):
        try:
            text = data.decode(guess)
        except UnicodeDecodeError:
            continue
        decoded = True
        yield text, guess
    if not decoded:
        raise UsageError(f"cannot tell the encoding of {source}; name it, or save it as UTF-8")


def _marked(data: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    # In UTF-16 without a mark, every digit and separator has a zero byte on the same side.
    even, odd = data[0:4096:2], data[1:4096:2]
    if odd.count(0) > len(odd) / 2 > even.count(0):
        return "utf-16-le"
    if even.count(0) > len(even) / 2 > odd.count(0):
        return "utf-16-be"
    return None


def _decode(data: bytes, source: str, encoding: str) -> str:
    try:
        return data.decode(encoding)
    except LookupError:
        raise UsageError(f"{encoding!r} is not a text encoding; try utf-8 or cp1252") from None
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise UsageError(f"{source}, line {line}: not valid {encoding}; save it as UTF-8") from None


def _guesses(data: bytes) -> Iterator[str]:
    # Digits and separators say nothing about the encoding, and would drown what does.
    cells = dict.fromkeys(cell for cell in re.split(rb"[\r\n\t,;]+", data) if not cell.isascii())
    sample = b" ".join(list(cells)[:_SAMPLE_CELLS])
    if _reads_as_western(sample):
        yield "cp1252"
    try:
        from charset_normalizer import from_bytes
    except ImportError:
        raise UsageError(
            'guessing an encoding needs charset-normalizer: pip install ".[federation]"'
        ) from None
    for match in from_bytes(sample, cp_isolation=list(_LEGACY)):
        yield match.encoding
    yield from _LEGACY


def _reads_as_western(sample: bytes) -> bool:
    """Tell whether Windows-1252 gives words: accents among plain letters, in a normal case."""
    text = _WESTERN_SIGNS.sub(" ", sample.decode("cp1252", "replace"))
    words = [word for word in re.findall(r"[A-Za-z\x80-\uffff]{2,}", text) if not word.isascii()]
    return "\ufffd" not in text and all(
        word.isalpha() and not _NOT_WESTERN.search(word) for word in words
    )
