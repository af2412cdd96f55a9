"""Byte mutations seldom give valid JSON of another shape, so try each field with each type."""

import json
from itertools import islice

import pytest
from fuzz import targets

ODD_VALUES = [None, True, -1, 2**70, 0.5, "\ud800", [], [[]], {}]


def variants(value):
    yield from ODD_VALUES
    if isinstance(value, dict):
        for key, child in value.items():
            yield {name: each for name, each in value.items() if name != key}
            yield from (value | {key: other} for other in variants(child))
    if isinstance(value, list) and value:
        yield from ([*value[:-1], other] for other in variants(value[-1]))


def with_other_fields(seed, start, length_bytes):
    """The JSON at `start` has its length before it."""
    end = start + int.from_bytes(seed[start - length_bytes : start], "little")
    for fields in variants(json.loads(seed[start:end])):
        encoded = json.dumps(fields).encode()
        length = len(encoded).to_bytes(length_bytes, "little")
        yield seed[: start - length_bytes] + length + encoded + seed[end:]


@pytest.mark.parametrize("stride", [4, pytest.param(1, marks=pytest.mark.long)])
@pytest.mark.parametrize("index", range(5))
def test_training_messages_and_files(index, stride, tmp_path):
    door = targets.training(tmp_path)[index]
    for data in islice(with_other_fields(door.seed, 17, 8), 0, None, stride):
        door.enter(data)


def test_a_collectors_template(tmp_path):
    door = next(door for door in targets.files(tmp_path) if b'{"values"' in door.seed)
    for data in with_other_fields(door.seed, door.seed.index(b'{"values"'), 4):
        door.enter(data)
