"""The envelope of every message and file of the training layer: JSON fields, then blobs.

    8 bytes  kind
    1 byte   format version
    then sections, each a little-endian 64-bit length and that many bytes; the first is JSON
    in a file, then the SHA-256 of all that

No length is trusted beyond the bytes at hand, so decoding takes memory in step with the input.
"""

import json
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from .._base.errors import SecaggError, UsageError
from .._codec.wire import DIGEST_BYTES, sha256
from ._tensors import detached as detached
from ._tensors import pack_tensors as pack_tensors
from ._tensors import unpack_tensors as unpack_tensors

VERSION = 1
MAX_FIELDS_BYTES = 16 << 20
_LENGTH = struct.Struct("<Q")


def pack(kind: bytes, fields: Mapping[str, Any], *blobs: bytes) -> bytes:
    encoded = json.dumps(fields, sort_keys=True, allow_nan=False).encode()
    if len(encoded) > MAX_FIELDS_BYTES:
        raise UsageError(f"the settings and source exceed {MAX_FIELDS_BYTES} bytes")
    parts = [kind, bytes([VERSION])]
    for section in (encoded, *blobs):
        parts += [_LENGTH.pack(len(section)), section]
    return b"".join(parts)


def unpack(kind: bytes, message: bytes, blob_count: int) -> tuple[dict[str, Any], list[bytes]]:
    """Call inside `decoding`, which turns whatever goes wrong into one error."""
    view = memoryview(message).cast("B")
    if view[: len(kind)] != kind:
        raise UsageError("it starts as something else")
    if (version := view[len(kind)]) != VERSION:
        raise UsageError(f"its format version is {version}, and this release reads {VERSION}")
    view = view[len(kind) + 1 :]
    sections = []
    for _ in range(blob_count + 1):
        end = _LENGTH.size + _LENGTH.unpack_from(view)[0]
        if end > len(view):
            raise UsageError("it is cut short")
        sections.append(view[_LENGTH.size : end])
        view = view[end:]
    if view:
        raise UsageError("bytes follow its end")
    if len(sections[0]) > MAX_FIELDS_BYTES:
        raise UsageError(f"its fields exceed {MAX_FIELDS_BYTES} bytes")
    return json.loads(bytes(sections[0])), [bytes(section) for section in sections[1:]]


def pack_file(kind: bytes, fields: Mapping[str, Any], *blobs: bytes) -> tuple[bytes, bytes]:
    """The parts of a file. Safetensors alone would not notice a flipped bit."""
    content = pack(kind, fields, *blobs)
    return content, sha256(content)


def unpack_file(kind: bytes, file: bytes, blob_count: int) -> tuple[dict[str, Any], list[bytes]]:
    content = file[:-DIGEST_BYTES]
    if sha256(content) != file[-DIGEST_BYTES:]:
        raise UsageError("it is damaged or cut short")
    return unpack(kind, content, blob_count)


@contextmanager
def decoding(what: str, error_type: type[SecaggError]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # The JSON and safetensors readers raise many types, and may quote their input.
        cause = str(error) if isinstance(error, SecaggError) else "it is damaged"
        raise error_type(f"cannot read {what}: {cause}") from error
