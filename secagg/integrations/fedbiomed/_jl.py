"""Fed-BioMed's Joye-Libert: unsigned slots in 1,024 bits, one key, and a 256-bit hash."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from ..._base.errors import PeerError
from ..._base.openssl import new_sha256
from ..._native.base import secret_buffer
from ..._native.jl import Group, Keys
from ..._native.vectors import Run
from ..._schemes.jl.modulus import MAX_BITS
from ..._schemes.scheme import no_progress
from ._guards import CrypterPeerError, CrypterUsageError, check_vectors, checked, note_masks, warn
from ._levels import WEIGHT_BITS, Levels, checked_weight

# The format packs this many bits whatever the modulus.
_PLAINTEXT_BITS = 1024


class SecaggCrypter:
    """Stands in for `fedbiomed.common.secagg.SecaggCrypter`."""

    def encrypt(
        self,
        num_nodes: int,
        current_round: int,
        params: list[float],
        key: int,
        biprime: int,
        clipping_range: int | None = None,
        weight: int | None = None,
        target_range: int | None = None,
    ) -> list[int]:
        """Quantize, weight, pack and encrypt `params`."""
        current_round, weight = checked(current_round, "current_round", 0), checked_weight(weight)
        group, levels = _group(biprime, key), Levels(clipping_range, target_range)
        shifts = _slot_shifts(levels, checked(num_nodes, "num_nodes", 1))
        values = levels.quantize(params, current_round).tolist()
        plaintexts = [
            weight * sum(map(int.__lshift__, values[start : start + len(shifts)], shifts))
            for start in range(0, len(values), len(shifts))
        ]
        note_masks([b"%x:%x" % (biprime, key)], current_round)
        with _pads(group, biprime, key, current_round, len(plaintexts)) as pads:
            group.encrypt(pads, _joined(plaintexts, group.plaintext_bytes))
            return _numbers(pads, group.ciphertext_bytes)

    def aggregate(
        self,
        current_round: int,
        num_nodes: int,
        params: list[list[int]],
        key: int,
        biprime: int,
        total_sample_size: int,
        clipping_range: int | None = None,
        num_expected_params: int = 1,
        target_range: int | None = None,
    ) -> list[float]:
        """Return the first `num_expected_params` values of the nodes' weighted mean."""
        check_vectors(params)
        if len(params) != num_nodes:
            raise CrypterUsageError(f"{len(params)} of {num_nodes} nodes replied; all are needed")
        current_round = checked(current_round, "current_round", 0)
        total_weight = checked(total_sample_size, "total_sample_size", 1)
        group, levels = _group(biprime, key), Levels(clipping_range, target_range)
        shifts = _slot_shifts(levels, len(params))
        capacity = len(params[0]) * len(shifts)
        wanted = checked(num_expected_params, "num_expected_params", 0, capacity)
        if wanted >= len(shifts):
            _warn_of_overflow(total_weight * levels.count << shifts[-1], biprime, current_round)
        try:
            product = _product(group, params)
            plaintexts = memoryview(bytearray(len(product) // 2))
            with _pads(group, biprime, key, current_round, len(params[0])) as pads:
                group.decrypt(plaintexts, pads, product)
        except PeerError as error:
            raise CrypterPeerError(str(error)) from None
        packed, slot = _numbers(plaintexts, group.plaintext_bytes), 2**shifts.step - 1
        sums = [plaintext >> shift & slot for plaintext in packed for shift in shifts]
        return levels.mean(np.array(sums[:wanted], object), total_weight, len(params))


def _group(biprime: int, key: int) -> Group:
    if not isinstance(key, int):
        raise CrypterUsageError(f"the key must be an int, not {type(key).__name__}")
    least = _PLAINTEXT_BITS - 1  # two primes of 512 bits may make no more
    if not (isinstance(biprime, int) and biprime % 2 and 2 ** (least - 1) < biprime < 2**MAX_BITS):
        raise CrypterUsageError(f"biprime must be an odd int of {least:,} to {MAX_BITS:,} bits")
    return Group(biprime)


def _slot_shifts(levels: Levels, nodes: int) -> range:
    slot_bits = math.ceil(math.log2(levels.count) + WEIGHT_BITS) + nodes.bit_length()
    return range(0, _PLAINTEXT_BITS - slot_bits + 1, slot_bits)


def _warn_of_overflow(largest_sum: int, biprime: int, current_round: int) -> None:
    if largest_sum > biprime:
        warn(
            f"the total weight of round {current_round} can overflow the modulus, which gives "
            "wrong values without an error; use LOM"
        )


def _base(biprime: int, current_round: int, index: int) -> int:
    period = (index << 512 | current_round).to_bytes(1024, "big")
    digests = b""
    for counter in range(1, 8):  # more than one only if the first shares a factor with N
        digests += new_sha256(period + bytes([counter])).digest()
        if math.gcd(base := int.from_bytes(digests, "big"), biprime) == 1:
            return base
    raise CrypterUsageError("biprime has small factors; it must be a product of two large primes")


@contextmanager
def _pads(
    group: Group, biprime: int, key: int, current_round: int, count: int
) -> Iterator[memoryview]:
    bases = _joined(
        (_base(biprime, current_round, i) for i in range(count)), group.ciphertext_bytes
    )
    # Timing shows only the sign, which tells a researcher from a node, and the count of limbs.
    run = Run(8 * (key.bit_length() // 64 + 1), 1)
    keys = Keys(_joined([abs(key)], run.size), run, 8 * run.size, negate=key < 0)
    with secret_buffer(len(bases)) as pads:
        group.make_pads(pads, bases, keys, no_progress)
        yield pads


def _product(group: Group, params: list[list[int]]) -> memoryview:
    product = memoryview(bytearray(len(params[0]) * group.ciphertext_bytes))
    group.start_product(product)
    for position, vector in enumerate(params):
        try:
            group.multiply(product, _joined(vector, group.ciphertext_bytes))
        except (TypeError, OverflowError, PeerError):
            raise PeerError(f"params[{position}] holds something outside the group") from None
    return product


def _joined(numbers: Iterable[int], size: int) -> bytes:
    return b"".join(int.to_bytes(number, size, "little") for number in numbers)


def _numbers(data: memoryview, size: int) -> list[int]:
    return [int.from_bytes(data[at : at + size], "little") for at in range(0, len(data), size)]
