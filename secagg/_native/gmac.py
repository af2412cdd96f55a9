"""Tags over long messages."""

from typing import Any

from .base import Buffer, check, lib, options, pointer


def tags_size(message_size: int) -> int:
    return int(lib.secagg_tags_size(message_size))


def authenticate(tags: memoryview, message: Buffer, key: bytes, nonce: bytes) -> None:
    check(lib.secagg_authenticate(*_arguments(tags, message, key, nonce)))


def is_authentic(tags: Buffer, message: Buffer, key: bytes, nonce: bytes) -> bool:
    status = lib.secagg_verify(*_arguments(tags, message, key, nonce))
    if status == lib.SECAGG_NOT_AUTHENTIC:
        return False
    check(status)
    return True


def _arguments(tags: Buffer, message: Buffer, key: bytes, nonce: bytes) -> tuple[Any, ...]:
    size = len(message)
    return (
        *(options(), pointer(tags, tags_size(size)), pointer(message, size), size),
        *(pointer(key, lib.SECAGG_KEY_BYTES), pointer(nonce, lib.SECAGG_NONCE_BYTES)),
    )
