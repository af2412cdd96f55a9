"""A quick, repeatable pass over the fuzz targets. tests/fuzz/run does the long, guided one."""

import random

import pytest
from fuzz import targets

EDGES = [0, 1, 2, 0x20, 0x22, 0x7F, 0x80, 0xFF]


def mutate(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at, other = (rng.randrange(len(data) + 1) for _ in range(2))
        size = rng.choice([1, 1, 1, 2, 4, 8, 32])
        patch = rng.choice(
            [
                bytes([rng.choice(EDGES)]) * size,
                rng.randbytes(size),
                data[other : other + size],
                bytes(byte ^ 1 << rng.randrange(8) for byte in data[at : at + 1]),
            ]
        )
        replaced = rng.choices([len(patch), 0, 2 * len(patch), len(data)], [12, 1, 1, 1])[0]
        data[at : at + replaced] = patch
    return bytes(data)


@pytest.mark.parametrize("mutants", [150, pytest.param(1500, marks=pytest.mark.long)])
@pytest.mark.parametrize("name", targets.TARGETS)
def test_bad_bytes_raise_only_our_errors(name, mutants, tmp_path):
    doors, rng = targets.TARGETS[name](tmp_path), random.Random(name)
    for door in doors:
        assert door.enter(door.seed), f"door {doors.index(door)} refuses its valid seed"
        for _ in range(mutants // len(doors)):
            door.enter(mutate(door.seed, rng))


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("tables", b"@,"),
        ("tables", b","),
        ("tables", b'"1"1\n2\n'),
        ("parcels", b'{"identity": "~no such user/key", "state": "."}'),
        ("parcels", b"[" * 100_000),
    ],
    ids=lambda value: repr(value[:12]),
)
def test_inputs_that_once_raised_other_errors(name, data, tmp_path):
    for door in targets.TARGETS[name](tmp_path):
        door.enter(data)
