"""The public agreement that rounds run under: roster, scheme and policy."""

import os
from collections import Counter
from collections.abc import Iterable
from fractions import Fraction
from functools import cached_property

from .._base.checks import fraction, instance, quoted, whole
from .._base.errors import UsageError
from .._base.limits import MAX_NODES
from .._codec import wire
from .._codec.kinds import Kind
from .._codec.stored import Stored
from .._schemes.jl.modulus import RSA_2048, check_modulus
from .._schemes.registry import SCHEMES
from .identity import PublicIdentity
from .roster import Roster
from .sparse import SparseGraph

ID_BYTES = 16


class Session(Stored):
    """One party makes the session and sends it to the others, who compare its `fingerprint`.

    Args:
        nodes: the public identities of all nodes that may take part.
        aggregator: the public identity of the aggregator.
        scheme: "lom", or "jl" for Joye-Libert.
        threshold: a fraction from 1/2 up. A round then finishes while more than this share of its
            cohort keeps answering. Without it, every node of the cohort must upload.
        min_nodes: no sum covers fewer nodes.
        sparse: the graph for large cohorts. It survives dropouts without a threshold too.
        modulus: for Joye-Libert, a number whose factors nobody knows; RSA-2048 by default.
    """

    _kind = Kind.SESSION

    def __init__(
        self,
        nodes: Iterable[PublicIdentity],
        aggregator: PublicIdentity,
        *,
        scheme: str = "lom",
        threshold: float | Fraction | None = None,
        min_nodes: int = 3,
        sparse: SparseGraph | None = None,
        modulus: int | None = None,
    ) -> None:
        instance("nodes", nodes, Iterable)
        self._id = os.urandom(ID_BYTES)
        self._nodes, self._aggregator = tuple(nodes), aggregator
        _check_roster((*self._nodes, aggregator))
        self._roster = Roster(self._nodes, aggregator)

        self._min_nodes = whole("min_nodes", min_nodes, 2, MAX_NODES)
        if len(self._nodes) < self._min_nodes:
            raise UsageError(
                f"the roster has {len(self._nodes)} nodes and min_nodes is {min_nodes}; add nodes "
                "or lower min_nodes (with 2, each node can work out the other's update)"
            )
        if scheme not in SCHEMES:
            raise UsageError(f"scheme must be one of {quoted(SCHEMES)}, not {scheme!r}")
        if modulus is not None and scheme != "jl":
            raise UsageError("only scheme='jl' takes a modulus")
        self._scheme = scheme
        self._modulus = RSA_2048 if scheme == "jl" else None
        if modulus is not None:
            self._modulus = check_modulus(modulus)
        self._threshold = None if threshold is None else fraction("threshold", threshold)
        if self._threshold is not None and self._threshold < Fraction(1, 2):
            raise UsageError("a threshold under 1/2 lets two groups unmask one node; use 2/3")
        if sparse is not None:
            instance("sparse", sparse, SparseGraph)
        self._sparse = sparse

    @property
    def nodes(self) -> tuple[PublicIdentity, ...]:
        return self._nodes

    @property
    def aggregator(self) -> PublicIdentity:
        return self._aggregator

    @property
    def scheme(self) -> str:
        return self._scheme

    @property
    def threshold(self) -> float | None:
        return None if self._threshold is None else float(self._threshold)

    @property
    def min_nodes(self) -> int:
        return self._min_nodes

    @property
    def sparse(self) -> SparseGraph | None:
        return self._sparse

    @property
    def modulus(self) -> int | None:
        return self._modulus

    @property
    def fingerprint(self) -> str:
        """Covers everything: the random id, the roster, the scheme and the policy."""
        return self._digest.hex()

    @property
    def roster_fingerprint(self) -> str:
        """Covers the aggregator and the nodes, in any order, so it holds across sessions."""
        members = sorted(node._fields() for node in self._nodes)
        return wire.sha256(b"secagg roster", self._aggregator._fields(), *members).hex()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Session) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        return (
            f"Session(nodes={len(self._nodes)}, scheme={self._scheme!r}, "
            f"fingerprint={self.fingerprint!r})"
        )

    @cached_property
    def _digest(self) -> bytes:
        return self.to_bytes()[-wire.DIGEST_BYTES :]

    def _fields(self) -> bytes:
        modulus = self._modulus or 0
        fractions = (self._threshold, *(self._sparse._fractions if self._sparse else (None, None)))
        return b"".join(
            (
                self._id,
                wire.uint(SCHEMES.index(self._scheme), 1),
                wire.blob(wire.uint(modulus, (modulus.bit_length() + 7) // 8)),
                wire.uint(self._min_nodes, 4),
                *map(_fraction_field, fractions),
                self._aggregator._fields(),
                wire.uint(len(self._nodes), 4),
                *(node._fields() for node in self._nodes),
            )
        )

    @classmethod
    def _read(cls, reader: wire.Reader) -> "Session":
        session_id = reader.raw(ID_BYTES)
        scheme = SCHEMES[reader.uint(1, len(SCHEMES) - 1, "the scheme's code")]
        modulus = int.from_bytes(reader.blob(), "little") or None
        min_nodes = reader.uint(4)
        threshold, corrupt, dropping = (_read_fraction(reader) for _ in range(3))
        sparse = None
        if corrupt is not None and dropping is not None:
            sparse = SparseGraph(corrupt=corrupt, dropping=dropping)
        aggregator = PublicIdentity._read(reader)
        count = reader.uint(4, MAX_NODES, "the number of nodes")
        session = cls(
            [PublicIdentity._read(reader) for _ in range(count)],
            aggregator,
            scheme=scheme,
            threshold=threshold,
            min_nodes=min_nodes,
            sparse=sparse,
            modulus=modulus,
        )
        session._id = session_id
        return session


def roster_of(session: Session) -> Roster:
    return session._roster


def digest_of(session: Session) -> bytes:
    return session._digest


def _check_roster(parties: tuple[PublicIdentity, ...]) -> None:
    if len(parties) - 1 > MAX_NODES:
        raise UsageError(f"a roster holds at most {MAX_NODES:,} nodes")
    if not all(isinstance(party, PublicIdentity) for party in parties):
        raise UsageError("a session is made of public identities: pass each identity's .public")
    for part in ("name", "_signing_key", "_exchange_key"):
        uses = Counter(getattr(party, part) for party in parties)
        if len(uses) < len(parties):
            twins = [party.name for party in parties if uses[getattr(party, part)] > 1]
            raise UsageError(
                f"{quoted(twins)} share a name or a key; every node, and the aggregator, needs an "
                "identity of its own"
            )


def _fraction_field(value: Fraction | None) -> bytes:
    if value is None:
        return bytes(8)
    return wire.uint(value.numerator, 4) + wire.uint(value.denominator, 4)


def _read_fraction(reader: wire.Reader) -> float | None:
    numerator, denominator = reader.uint(4), reader.uint(4)
    return numerator / denominator if denominator else None
