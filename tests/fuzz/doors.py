"""A door is one way into the library for bytes. targets.py says what every door must do."""

import hashlib
from collections.abc import Callable
from typing import NamedTuple

CHECKSUM_BYTES, SIGNATURE_BYTES = 32, 64


class Door(NamedTuple):
    enter: Callable[[bytes], object]
    seed: bytes  # a valid input


def run(doors, data):
    if data:
        doors[data[0] % len(doors)].enter(data[1:])


def succeeds(error, call, *arguments):
    try:
        call(*arguments)
    except error:
        return False
    return True


def seeds(doors):
    for index, door in enumerate(doors):
        assert door.enter(door.seed), f"door {index} refuses its valid seed"
    return [bytes([index]) + door.seed for index, door in enumerate(doors)]


def checksummed(enter, valid):
    return Door(lambda body: enter(body + hashlib.sha256(body).digest()), valid[:-CHECKSUM_BYTES])
