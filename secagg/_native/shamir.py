"""Shamir sharing. Share i, counted from 0, is taken at the point i + 1."""

from collections.abc import Mapping

from .base import Buffer, check, lib, options, pointer, wipe

MAX_HOLDERS: int = lib.SECAGG_MAX_HOLDERS


def split(secrets: Buffer, holders: int, threshold: int) -> bytearray:
    """Return the shares, end to end. The caller wipes them."""
    size = len(secrets)
    shares = bytearray(holders * size)
    output = pointer(shares, holders * size)
    check(
        lib.secagg_shamir_split(options(), output, holders, pointer(secrets, size), size, threshold)
    )
    return shares


def combine(shares: Mapping[int, Buffer], size: int) -> bytes:
    secrets, joined = bytearray(size), bytearray().join(shares.values())
    points = bytes(index + 1 for index in shares)
    try:
        output, source = pointer(secrets, size), pointer(joined, size * len(points))
        check(lib.secagg_shamir_combine(options(), output, size, source, points, len(points)))
        return bytes(secrets)
    finally:
        wipe(secrets)
        wipe(joined)
