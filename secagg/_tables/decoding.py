"""A file's bytes as text. charset-normalizer says which encodings fit."""

import codecs
import math
import re
import unicodedata
from collections.abc import Iterator
from typing import TYPE_CHECKING

from .._base.errors import UsageError
from .._base.extras import require
from .formats import SAVE_AS_CSV

if TYPE_CHECKING:
    from charset_normalizer import CharsetMatch

# What spreadsheets write around the world. Among all that exist, short texts are guessed badly.
_ENCODINGS = [
    *("utf_8", "utf_16_le", "utf_16_be"),
    *("cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874"),
    *("cp932", "gb18030", "cp949", "cp950", "euc_jp", "koi8_r", "mac_roman", "cp850"),
]
_READABLE = 0.1  # a text with less "chaos", by charset-normalizer's measure, reads as words


def readings(data: bytes, source: str, encoding: str | None) -> Iterator[tuple[str, str | None]]:
    """Yield the text, likeliest first, each with its encoding if that is only a guess.

    A byte-order mark settles the encoding, and failing that `encoding` does.
    Raises UsageError if the bytes are no text, or are not valid in that encoding.
    """
    require("stats", "charset_normalizer")
    from charset_normalizer import from_bytes
    from charset_normalizer.utils import identify_sig_or_bom

    if stated := identify_sig_or_bom(data)[0] or encoding:
        yield _decode(data, source, stated), None
        return
    # No threshold, since a table is not prose and may look like noise in its right encoding.
    # Nor is the text searched for a word such as "charset=", which any cell could hold.
    matches = from_bytes(
        _sample(data), cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    if not matches:
        raise UsageError(f"{source} is no text in a usual encoding; name it, or {SAVE_AS_CSV}")
    for match in sorted(matches, key=_preference):
        name = _name(match)
        yield _decode(data, source, name), None if name == "utf_8" else name


def check_is_text(text: str, source: str) -> None:
    """Some encoding fits almost any bytes, but gives characters that nobody types."""
    start = text[:4096]
    untyped = [
        each
        for each in start
        if unicodedata.category(each) in ("Cc", "Cn", "Co") and each not in "\t\n\r\f\x1a\x1b"
    ]
    if len(untyped) > max(3, len(start) / 50):
        raise UsageError(f"{source} is no text, nor in another format that is read; {SAVE_AS_CSV}")


def _sample(data: bytes) -> bytes:
    """The first line, and each cell that is not plain ASCII. The rest would only drown them."""
    if b"\0" in data:  # UTF-16 cannot be split before it is decoded.
        return data
    first_line = re.split(rb"[\r\n]", data.lstrip(), maxsplit=1)[0]
    if data.isascii():
        return first_line
    cells = dict.fromkeys(re.split(rb"[\r\n\t,;]", data))
    return b" ".join([first_line, *(cell for cell in cells if not cell.isascii())])


def _name(match: "CharsetMatch") -> str:
    """The most usual of the encodings that give this same text."""
    return min(match.could_be_from_charset, key=_ENCODINGS.index)


def _preference(match: "CharsetMatch") -> int:
    """The usual encodings come first: a table has too few words to rank them by language."""
    name, is_readable = _name(match), match.chaos < _READABLE
    # UTF-16 can pass for UTF-8, but then gives a text that is full of zeros.
    if name == "utf_8" and (is_readable or "\0" not in str(match)):
        return 0
    if name == "cp1252" and is_readable:
        return 1
    return 2


def _decode(data: bytes, source: str, encoding: str) -> str:
    try:
        return data.decode(encoding)
    except LookupError:
        raise UsageError(f"{encoding!r} is not a text encoding; try utf-8 or cp1252") from None
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        name = codecs.lookup(encoding).name
        raise UsageError(f"{source}, line {line}: not valid {name}; save it as UTF-8") from None
