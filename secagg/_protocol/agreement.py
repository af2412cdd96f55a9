"""What a session and its terms have in common: the roster and every option.

Both sides check the options here, when they are made and again when they are read. So a node never
runs under options that break the protocol's own bounds, whoever wrote them.
"""

from collections.abc import Iterable
from fractions import Fraction
from functools import cached_property
from math import floor
from typing import Any, TypeVar

from .._base.checks import fraction, instance, name_list, quoted, whole
from .._base.errors import UsageError
from .._base.limits import MAX_NODES
from .._codec import wire
from .._schemes.jl.modulus import check_modulus
from .._schemes.registry import SCHEMES
from .identity import PublicIdentity, check_distinct, check_signing_keys, party_field, read_party
from .pinned_study import MAX_STUDY_BYTES, Pinnable, PinnedStudy, pinned
from .roster import Roster
from .sparse import SparseGraph, fractions_of

A = TypeVar("A", bound="Agreement")

OPTIONS = (
    *("scheme", "threshold", "min_nodes", "sparse", "modulus"),
    *("colluders", "groups", "handshake"),
)
MIN_NODES = 3  # by default
_WITH_A_STUDY = 2  # in place of the handshake's flag, as a study implies one


class Agreement:
    def __init__(
        self,
        nodes: Iterable[PublicIdentity],
        aggregator: PublicIdentity,
        *,
        scheme: str = "lom",
        threshold: float | Fraction | None = None,
        min_nodes: int | None = None,
        sparse: SparseGraph | None = None,
        modulus: int | None = None,
        colluders: int = 0,
        groups: Iterable[Iterable[str]] | None = None,
        handshake: bool = False,
        study: Pinnable | None = None,
    ) -> None:
        self._set_roster(nodes, aggregator)
        self._study = None if study is None else pinned(study)
        if isinstance(groups, Iterable):
            groups = list(groups)  # An empty one means no groups.
        if min_nodes is None:
            # A retry without one site would give that site's part away.
            needs_all = study is not None and threshold is None and sparse is None and not groups
            min_nodes = max(len(self._nodes), MIN_NODES) if needs_all else MIN_NODES
        self._set_options(
            scheme, threshold, min_nodes, sparse, modulus, colluders, groups, handshake
        )
        check_signing_keys((*self._nodes, aggregator))
        self._start()

    @property
    def nodes(self) -> tuple[PublicIdentity, ...]:
        """The public identities of all nodes that may take part."""
        return self._nodes

    @property
    def aggregator(self) -> PublicIdentity:
        """The public identity of the aggregator."""
        return self._aggregator

    @property
    def scheme(self) -> str:
        """The name of the scheme that protects uploads."""
        return self._scheme

    @property
    def threshold(self) -> float | None:
        """A round finishes while more than this share of its cohort answers. None means all."""
        return None if self._threshold is None else float(self._threshold)

    @property
    def min_nodes(self) -> int:
        """No sum covers fewer nodes."""
        return self._min_nodes

    @property
    def sparse(self) -> SparseGraph | None:
        """The graph for large cohorts, if there is one."""
        return self._sparse

    @property
    def modulus(self) -> int | None:
        """Joye-Libert's modulus, or None under another scheme."""
        return self._modulus

    @property
    def colluders(self) -> int:
        """How many nodes may be on the aggregator's side."""
        return self._colluders

    @property
    def groups(self) -> tuple[tuple[str, ...], ...]:
        """The names of the nodes that only ever count together, sorted. Empty without groups."""
        return self._groups

    @property
    def handshake(self) -> bool:
        """Whether each run starts with a handshake, for fresh keys and checked sums."""
        return self._handshake

    @property
    def roster_fingerprint(self) -> str:
        """Covers the aggregator and the nodes, in any order, but none of the options."""
        members = sorted(map(party_field, self._nodes))
        return wire.sha256(b"secagg roster", party_field(self._aggregator), *members).hex()

    def _start(self) -> None:
        """What a subclass adds to a new object, as against one that is read."""

    def _set_roster(self, nodes: Iterable[PublicIdentity], aggregator: PublicIdentity) -> None:
        instance("nodes", nodes, Iterable)
        self._nodes, self._aggregator = tuple(nodes), aggregator
        if len(self._nodes) > MAX_NODES:
            raise UsageError(f"a roster holds at most {MAX_NODES:,} nodes")
        if not all(isinstance(party, PublicIdentity) for party in (*self._nodes, aggregator)):
            raise UsageError("a session is made of public identities: pass each identity's .public")
        check_distinct((*self._nodes, aggregator))
        self._roster = Roster(self._nodes, aggregator)

    def _set_options(
        self,
        scheme: str,
        threshold: float | Fraction | None,
        min_nodes: int,
        sparse: SparseGraph | None,
        modulus: int | None,
        colluders: int,
        groups: Iterable[Iterable[str]] | None,
        handshake: bool,
    ) -> None:
        instance("handshake", handshake, bool)
        self._handshake = handshake or self._study is not None
        self._min_nodes = whole("min_nodes", min_nodes, 2, MAX_NODES)
        if len(self._nodes) < self._min_nodes:
            raise UsageError(
                f"the roster has {len(self._nodes)} nodes and min_nodes is {min_nodes}; add nodes "
                "or lower min_nodes (with 2, each node can work out the other's update)"
            )
        if not isinstance(scheme, str) or scheme not in SCHEMES:
            raise UsageError(f"scheme must be one of {quoted(SCHEMES)}, not {scheme!r}")
        if modulus is not None and SCHEMES[scheme].default_modulus is None:
            raise UsageError("only scheme='jl' takes a modulus")
        self._scheme = scheme
        self._modulus = SCHEMES[scheme].default_modulus
        if modulus is not None:
            self._modulus = check_modulus(modulus)
        self._threshold = None if threshold is None else fraction("threshold", threshold)
        if self._threshold is not None and self._threshold < Fraction(1, 2):
            raise UsageError("a threshold under 1/2 lets two groups unmask one node; use 2/3")
        if sparse is not None:
            instance("sparse", sparse, SparseGraph)
        self._sparse = sparse
        self._colluders = whole("colluders", colluders, 0, MAX_NODES)
        self._groups = () if groups is None else self._checked_groups(groups)
        self._check_some_cohort_fits()
        self._format = self._oldest_format()

    def _checked_groups(self, groups: Iterable[Iterable[str]]) -> tuple[tuple[str, ...], ...]:
        instance("groups", groups, Iterable)
        listed = sorted(tuple(sorted(name_list("each group", group))) for group in groups)
        members = [name for group in listed for name in group]
        if unknown := [name for name in members if name not in self._roster.positions]:
            raise UsageError(f"the groups name {quoted(unknown)}, which the roster lacks")
        if len(set(members)) < len(members):
            raise UsageError("the groups name a node twice; each node belongs to exactly one")
        if listed and (missing := sorted(self._roster.positions.keys() - set(members))):
            raise UsageError(f"the groups leave out {quoted(missing)}; each node needs one")
        for group in listed:
            if len(group) < self._colluders + 2:
                raise UsageError(
                    f"the group [{quoted(group)}] is too small: with colluders={self._colluders} "
                    f"each needs {self._colluders + 2} nodes, so that two honest ones remain"
                )
        return tuple(listed)

    def _check_some_cohort_fits(self) -> None:
        size, colluders = len(self._nodes), self._colluders
        if size < colluders + 2:
            raise UsageError(
                f"with colluders={colluders} a roster needs {colluders + 2} nodes, so that two "
                f"honest ones remain, and this has {size}"
            )
        if self._threshold is None or self._sparse:
            return
        cohorts = range(size, self._min_nodes - 1, -1)
        if not any(colluders < 2 * (floor(self._threshold * n) + 1) - n for n in cohorts):
            raise UsageError(
                f"at threshold {self._threshold}, no cohort of {self._min_nodes} to {size} nodes "
                f"withstands colluders={colluders}: it needs colluders < 2t - n, where t is "
                "floor(threshold * n) + 1. Raise the threshold, or lower colluders"
            )

    def _oldest_format(self) -> int:
        if self._handshake:
            return 3
        # Format 1's sparse graph ignores the threshold, and takes t = 1 if no node is corrupt.
        needs_stronger_graph = self._sparse is not None and (
            self._threshold is not None or fractions_of(self._sparse)[0] * self._min_nodes < 1
        )
        least = 2 if self._colluders or self._groups or needs_stronger_graph else 1
        return max(least, SCHEMES[self._scheme].version)

    @cached_property
    def _terms_fingerprint(self) -> str:
        fields = self._agreed_fields(self._format, sorted(self._nodes, key=party_field))
        return wire.sha256(b"secagg terms", wire.uint(self._format, 1), fields).hex()

    def _agreed_fields(self, version: int, nodes: Iterable[PublicIdentity]) -> bytes:
        modulus = self._modulus or 0
        sparse = fractions_of(self._sparse) if self._sparse else (None, None)
        listed = list(nodes)
        parts = [
            wire.uint(list(SCHEMES).index(self._scheme), 1),
            wire.blob(wire.uint(modulus, (modulus.bit_length() + 7) // 8)),
            wire.uint(self._min_nodes, 4),
            *map(_fraction_field, (self._threshold, *sparse)),
            party_field(self._aggregator),
            wire.uint(len(listed), 4),
            *map(party_field, listed),
        ]
        if version > 1:
            numbers = {name: index for index, group in enumerate(self._groups) for name in group}
            parts += [wire.uint(self._colluders, 4), wire.uint(len(self._groups), 4)]
            if self._groups:
                parts += [wire.uint(numbers[node.name], 4) for node in listed]
        if self._study is not None:
            parts += [wire.uint(_WITH_A_STUDY, 1), wire.text(self._study.text)]
        elif version > 2:
            parts.append(wire.uint(self._handshake, 1))
        return b"".join(parts)

    @classmethod
    def _read_agreed(cls: type[A], reader: wire.Reader) -> A:
        scheme = list(SCHEMES)[reader.uint(1, len(SCHEMES) - 1, "the scheme's code")]
        modulus = int.from_bytes(reader.blob(), "little") or None
        min_nodes = reader.uint(4)
        threshold, corrupt, dropping = (_read_fraction(reader) for _ in range(3))
        sparse = None
        if corrupt is not None and dropping is not None:
            sparse = SparseGraph(corrupt=corrupt, dropping=dropping)
        aggregator = read_party(reader)
        count = reader.uint(4, MAX_NODES, "the number of nodes")
        nodes = [read_party(reader) for _ in range(count)]
        colluders, groups = 0, []
        if reader.version > 1:
            colluders, groups = reader.uint(4), _read_groups(reader, nodes)
        flag = reader.uint(1) if reader.version > 2 else 0

        agreement = cls.__new__(cls)
        agreement._set_roster(nodes, aggregator)
        agreement._study = None
        if flag == _WITH_A_STUDY:
            agreement._study = PinnedStudy(reader.text(MAX_STUDY_BYTES))
        agreement._set_options(
            scheme, threshold, min_nodes, sparse, modulus, colluders, groups, bool(flag)
        )
        if reader.version > 1:
            check_signing_keys((*nodes, aggregator))
        elif SCHEMES[scheme].version == 1:
            agreement._format = 1  # what was stored keeps its graph
        return agreement


def roster_of(agreement: Agreement) -> Roster:
    return agreement._roster


def format_of(agreement: Agreement) -> int:
    return agreement._format


def exact_threshold(agreement: Agreement) -> Fraction | None:
    return agreement._threshold


def study_of(agreement: Agreement) -> PinnedStudy | None:
    return agreement._study


def options_of(agreement: Agreement) -> dict[str, Any]:
    """The keyword arguments of `Terms` that give these options."""
    return {name: getattr(agreement, name) for name in OPTIONS} | {"study": study_of(agreement)}


def options_in_words(agreement: Agreement) -> str:
    options = (f"{name}={_option_in_words(agreement, name)}" for name in OPTIONS)
    return f"{len(agreement.nodes)} sites, {', '.join(options)}"


def differences(offered: Agreement, accepted: Agreement) -> list[str]:
    """Each way in which some offered terms differ from the accepted ones, in words."""
    found = [
        f"{name} is {_option_in_words(offered, name)}, and not {_option_in_words(accepted, name)}"
        for name in OPTIONS
        if getattr(offered, name) != getattr(accepted, name)
    ]
    if study_of(offered) != study_of(accepted):
        found.append("the study is another" if study_of(offered) else "the study is left out")
    offered_keys = {node.name: node for node in offered.nodes}
    accepted_keys = {node.name: node for node in accepted.nodes}
    if added := sorted(offered_keys.keys() - accepted_keys.keys()):
        found.append(f"the roster adds {quoted(added)}")
    if lacking := sorted(accepted_keys.keys() - offered_keys.keys()):
        found.append(f"the roster lacks {quoted(lacking)}")
    rekeyed = [name for name, key in offered_keys.items() if accepted_keys.get(name, key) != key]
    if rekeyed:
        found.append(f"the roster has another key for {quoted(sorted(rekeyed))}")
    if offered.aggregator != accepted.aggregator:
        found.append("the aggregator has another name or key")
    return found


def _option_in_words(agreement: Agreement, name: str) -> str:
    value = getattr(agreement, name)
    if name == "threshold":
        return str(exact_threshold(agreement))
    if name == "modulus" and value is not None:
        return f"a number that ends in {value % 10**8:08}"
    return repr(value or None) if name == "groups" else repr(value)


def group_of(agreement: Agreement, name: str) -> tuple[str, ...]:
    """The nodes that every sum with this one must cover, itself included."""
    if agreement.min_nodes == len(agreement.nodes):
        return tuple(node.name for node in agreement.nodes)
    return next((group for group in agreement.groups if name in group), (name,))


def _read_groups(reader: wire.Reader, nodes: list[PublicIdentity]) -> list[list[str]]:
    count = reader.uint(4, len(nodes), "the number of groups")
    groups: list[list[str]] = [[] for _ in range(count)]
    if groups:
        for node in nodes:
            groups[reader.uint(4, count - 1, "a group's number")].append(node.name)
    return groups


def _fraction_field(value: Fraction | None) -> bytes:
    if value is None:
        return bytes(8)
    return wire.uint(value.numerator, 4) + wire.uint(value.denominator, 4)


def _read_fraction(reader: wire.Reader) -> float | None:
    numerator, denominator = reader.uint(4), reader.uint(4)
    return numerator / denominator if denominator else None
