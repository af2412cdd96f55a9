"""Identities, sessions, requests and headers, from docs/reference/format.md and format-sites.md.

It shares no code with secagg, and checks nothing, so it can also write what a node must refuse.
A model, such as a base, is a dict of NumPy arrays by name.
"""

import hashlib
import math
import struct
from dataclasses import dataclass
from fractions import Fraction
from itertools import count
from typing import NamedTuple

from blake3 import blake3
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

AGGREGATOR = 2**32 - 1
CHUNK_BYTES = 262_144
SCHEMES = ["lom", "jl", "lattice"]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
DTYPES = [*FLOATS, "bool", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64))]
ABSENT = (0, 0)  # as a fraction


def sha256(data):
    return hashlib.sha256(data).digest()


def u32(number):
    return struct.pack("<I", number)


def u64(number):
    return struct.pack("<Q", number)


def blob(data):
    return u32(len(data)) + data


def text(string):
    return blob(string.encode())


def bitmap(positions):
    bits = sum(1 << position for position in positions)
    return bits.to_bytes((bits.bit_length() + 7) // 8, "little")


def prefix(kind, version):
    return b"SECAGG" + bytes([version, kind])


def with_checksum(body):
    return body + sha256(body)


def pieces(data, size):
    return [data[at : at + size] for at in range(0, len(data), size)]


class Party(NamedTuple):
    name: str
    signing_seed: bytes
    exchange_key: bytes

    @property
    def public_keys(self):
        signing = Ed25519PrivateKey.from_private_bytes(self.signing_seed)
        exchange = X25519PrivateKey.from_private_bytes(self.exchange_key)
        return [key.public_key().public_bytes_raw() for key in (signing, exchange)]

    @property
    def field(self):
        return text(self.name) + b"".join(self.public_keys)

    @property
    def identity(self):
        return with_checksum(prefix(1, 1) + text(self.name) + self.signing_seed + self.exchange_key)

    @property
    def public_identity(self):
        return with_checksum(prefix(2, 1) + self.field)

    def sign(self, body):
        return Ed25519PrivateKey.from_private_bytes(self.signing_seed).sign(body)

    def signed(self, body):
        return body + self.sign(body)

    def static_secret(self, peer):
        own, other = (X25519PrivateKey.from_private_bytes(p.exchange_key) for p in (self, peer))
        return own.exchange(other.public_key())


@dataclass(frozen=True)
class Session:
    version: int
    id: bytes
    aggregator: Party
    nodes: tuple[Party, ...]
    scheme: str = "lom"
    modulus: int = 0
    min_nodes: int = 3
    threshold: tuple[int, int] = ABSENT
    corrupt: tuple[int, int] = ABSENT
    dropping: tuple[int, int] = ABSENT
    colluders: int = 0
    groups: tuple[int, ...] = ()  # each node's

    @property
    def has_sum_tags(self):
        return self.version == 3 and self.scheme != "lattice"

    def party(self, position):
        return self.aggregator if position == AGGREGATOR else self.nodes[position]

    def agreement(self, version, order):
        modulus = self.modulus.to_bytes((self.modulus.bit_length() + 7) // 8, "little")
        fields = bytes([SCHEMES.index(self.scheme)]) + blob(modulus) + u32(self.min_nodes)
        fields += struct.pack("<6I", *self.threshold, *self.corrupt, *self.dropping)
        fields += self.aggregator.field + u32(len(order))
        fields += b"".join(self.nodes[position].field for position in order)
        if version >= 2:
            fields += u32(self.colluders) + u32(len(set(self.groups)))
            if self.groups:
                fields += b"".join(u32(self.groups[position]) for position in order)
        if version >= 3:
            fields += b"\1"
        return fields

    @property
    def message(self):
        agreement = self.agreement(self.version, range(len(self.nodes)))
        return with_checksum(prefix(3, self.version) + self.id + agreement)

    @property
    def digest(self):
        return self.message[-32:]

    @property
    def terms(self):
        version = max(self.version, 2)
        return with_checksum(prefix(15, version) + self.agreement(version, range(len(self.nodes))))

    @property
    def terms_fingerprint(self):
        agreement = self.agreement(self.version, self._sorted_positions())
        return sha256(b"secagg terms" + bytes([self.version]) + agreement)

    @property
    def roster_fingerprint(self):
        nodes = b"".join(self.nodes[position].field for position in self._sorted_positions())
        return sha256(b"secagg roster" + self.aggregator.field + nodes)

    def _sorted_positions(self):
        return sorted(range(len(self.nodes)), key=lambda position: self.nodes[position].field)


class Graph(NamedTuple):
    """As one node sees it."""

    neighbours: list[int]
    holders: list[int]
    t: int


def graph_of(session, cohort, node):
    others = [other for other in cohort if other != node]
    if session.corrupt != ABSENT:
        return _sparse_graph(session, cohort, node)
    if session.threshold == ABSENT:
        return Graph(others, [], 0)
    return Graph(others, list(cohort), math.floor(Fraction(*session.threshold) * len(cohort)) + 1)


def _sparse_graph(session, cohort, node):
    """Only for a session without a threshold or colluders, and a cohort that needs a ring."""
    n = len(cohort)
    corrupt, dropping = (int(Fraction(*it) * n) for it in (session.corrupt, session.dropping))

    def tail(k, marked, least):
        drawn = range(least, k + 1)
        ways = sum(math.comb(marked, i) * math.comb(n - 1 - marked, k - i) for i in drawn)
        return Fraction(ways, math.comb(n - 1, k))

    for k in range(2, n - 1, 2):
        split = Fraction(n * (n - k - 1) * math.comb(corrupt + dropping, k), 2 * math.comb(n, k))
        t = next(t for t in count(min(session.version, 2)) if n * tail(k, corrupt, t) < 2**-41)
        if split < 2**-41 and t <= k and n * tail(k, dropping, k - t + 1) < 2**-20:
            ranks = hashlib.shake_256(b"secagg graph" + session.id + bitmap(cohort)).digest(8 * n)
            ranked = sorted(zip(struct.unpack(f"<{n}Q", ranks), cohort, strict=True))
            ring = [member for _, member in ranked]
            steps = [step for step in range(-k // 2, k // 2 + 1) if step]
            neighbours = sorted(ring[(ring.index(node) + step) % n] for step in steps)
            return Graph(neighbours, neighbours, t)
    raise AssertionError("this cohort needs no ring")


def _entries(model, stand_in):
    return b"".join(
        text(name)
        + text(array.dtype.name)
        + blob(b"".join(map(u64, array.shape)))
        + stand_in(array.tobytes())
        for name, array in sorted(model.items())
    )


def model_digest(model):
    return sha256(b"secagg model" + _entries(model, lambda values: values))


def base_digest(base, version):
    def of_chunks(values):
        return sha256(b"".join(map(sha256, pieces(values, CHUNK_BYTES))))

    if version == 2:
        return sha256(b"secagg base" + _entries(base, of_chunks))
    return blake3(b"secagg base" + _entries(base, lambda values: blake3(values).digest())).digest()


class Tensor(NamedTuple):
    """What a request says of a tensor."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    weighted: bool = True
    clip: float = 0.0
    range: float = 0.0
    tie: int = 0
    exact: bool = False

    @property
    def size(self):
        return math.prod(self.shape)

    @property
    def shape_field(self):
        dimensions = b"".join(map(u64, self.shape))
        return text(self.name) + bytes([DTYPES.index(self.dtype), len(self.shape)]) + dimensions


class Noise(NamedTuple):
    honest: int = 0
    multiplier: float = 0.0
    clip_norm: float = 0.0
    max_rows: int = 0


@dataclass(frozen=True)
class Request:
    session: Session
    version: int
    round: int
    salt: bytes
    cohort: tuple[int, ...]
    tensors: tuple[Tensor, ...]
    tag: str = ""
    transcript: bytes = b""
    model_digest: bytes = b""
    base_digest: bytes = b""
    max_weight: int = 0
    bits: int = 0
    slack: int = 0
    noise: Noise | None = None

    @property
    def is_fixed(self):
        return not self.bits and not self.noise

    def fixed_encoding(self, tensor):
        """The encoding rule: the bits of a word, and its fraction bits."""
        n, is_wide = len(self.cohort), tensor.size <= 4096 or tensor.dtype.endswith("64")
        if tensor.dtype not in FLOATS:
            return (128 if is_wide else 64), 0
        if is_wide:
            return 128, 64
        if not tensor.clip:
            return 64, 33 - math.ceil(math.log2(n))
        # This holds for a clip that the tensor's dtype does not round up.
        most = Fraction(tensor.clip) * (self.max_weight if tensor.weighted else 1)
        return 32, max(f for f in range(150) if round(most * 2**f) <= (2**31 - 1) // n)

    @property
    def aspects(self):
        session, digests = self.session.digest, blob(self.model_digest)
        if self.version >= 2:
            digests += blob(self.base_digest)
        if self.version >= 3:
            session += blob(self.transcript)
        shapes = u32(len(self.tensors)) + b"".join(each.shape_field for each in self.tensors)
        return [session, text(self.tag), blob(bitmap(self.cohort)), digests, shapes, self._words()]

    def _words(self):
        fields = u64(self.max_weight)
        if self.version >= 3:
            fields += bytes([not self.is_fixed])
        if self.is_fixed:
            for each in self.tensors:
                fields += struct.pack("<BBBd", each.weighted, *self.fixed_encoding(each), each.clip)
            return fields
        fields += struct.pack("<BIIddQ", self.bits, self.slack, *(self.noise or Noise()))
        for each in self.tensors:
            fields += struct.pack("<BId", each.weighted, each.tie, each.range)
        if self.version >= 3:
            fields += blob(bitmap(i for i, each in enumerate(self.tensors) if each.exact))
        return fields

    @property
    def body(self):
        session, *others = self.aspects
        return prefix(5, self.version) + session + u64(self.round) + self.salt + b"".join(others)

    @property
    def message(self):
        return self.session.aggregator.signed(self.body)

    @property
    def digest(self):
        return sha256(self.body)

    def header(self, start, node, nonce):
        """`start` is the message's prefix."""
        name = self.session.nodes[node].name.encode().ljust(128, b"\0")
        marks = b"".join(sha256(aspect)[:8] for aspect in self.aspects)
        return start + self.digest + name + u64(self.round) + marks + nonce + bytes(4)
