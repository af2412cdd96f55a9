"""JSON fields, then blobs: the form of the training layer's and the studies' messages and files.

After the kind's prefix come sections, each a 64-bit length and that many bytes. The first is JSON.
A file ends with the SHA-256 of all that. Decoding takes memory in step with the input.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from .._base.errors import SecaggError, UsageError
from .._native.base import Buffer
from . import wire
from .kinds import Kind

MAX_FIELDS_BYTES = 16 << 20
_MAX_BLOBS = 64


def pack(
    kind: Kind, fields: Mapping[str, Any], *blobs: Buffer, version: int | None = None
) -> bytes:
    encoded = json.dumps(fields, sort_keys=True, allow_nan=False).encode()
    if len(encoded) > MAX_FIELDS_BYTES:
        raise UsageError(f"the settings and source exceed {MAX_FIELDS_BYTES} bytes")
    parts: list[Buffer] = [kind.prefix(version)]
    for section in (encoded, *blobs):
        parts += [wire.uint(len(section), 8), section]
    return wire.joined(parts, sum(map(len, parts)))


def pack_file(
    kind: Kind, fields: Mapping[str, Any], *blobs: bytes, version: int | None = None
) -> tuple[bytes, bytes]:
    """The parts of a file. Safetensors alone would not notice a flipped bit."""
    content = pack(kind, fields, *blobs, version=version)
    return content, wire.sha256(content)


def unpack(kind: Kind, message: Buffer) -> tuple[dict[str, Any], list[bytes]]:
    """Return the fields and all blobs. Call inside `decoding`."""
    fields, blobs = unpack_views(kind, message)
    return fields, list(map(_copied, blobs))


def unpack_views(kind: Kind, message: Buffer) -> tuple[dict[str, Any], list[memoryview]]:
    """As `unpack`, but the blobs are views of the message."""
    return _sections(wire.open_message(message, kind))


def unpack_file(kind: Kind, file: Buffer) -> tuple[dict[str, Any], list[bytes]]:
    fields, blobs = _sections(wire.open_checksummed(file, kind))
    return fields, list(map(_copied, blobs))


def _copied(blob: memoryview) -> bytes:
    return wire.joined([blob], len(blob))


def _sections(reader: wire.Reader) -> tuple[dict[str, Any], list[memoryview]]:
    fields = reader.raw(reader.uint(8, MAX_FIELDS_BYTES, "the size of the fields"))
    blobs: list[memoryview] = []
    while reader.remaining:
        if len(blobs) == _MAX_BLOBS:
            raise reader.damaged("it has bytes left over")
        blobs.append(reader.take(reader.uint(8)))
    return json.loads(fields), blobs


@contextmanager
def decoding(what: str, error_type: type[SecaggError]) -> Iterator[None]:
    """Turn whatever goes wrong while reading `what` into one error."""
    try:
        yield
    except Exception as error:
        # The JSON and safetensors readers raise many types, and may quote their input.
        cause = str(error) if isinstance(error, SecaggError) else "it is damaged"
        raise error_type(f"cannot read {what}: {cause}") from error
