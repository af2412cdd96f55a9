"""Terms, their fingerprint, and the cohorts that they allow."""

import copy
import itertools
import pickle

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from rules.federation import KEYS, Federation, session_of

from secagg import PeerError, PublicIdentity, Session, SparseGraph, Terms, UsageError
from secagg._codec import wire
from secagg._protocol.graph import Graph, whole_groups

NAMES = "abcdef"
OPTIONS = [
    {},
    {"min_nodes": 4},
    {"scheme": "jl"},
    {"scheme": "lattice"},
    {"threshold": 2 / 3},
    {"threshold": 0.7},
    {"sparse": SparseGraph(corrupt=0.34, dropping=0.1)},
    {"sparse": SparseGraph(corrupt=0.05, dropping=0.1)},
    {"colluders": 1},
    {"groups": [["a", "b", "c"], ["d", "e", "f"]]},
    {"groups": [["a", "b", "d"], ["c", "e", "f"]]},
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_terms_hold_across_runs_orders_and_files(options, tmp_path):
    session = session_of(NAMES, **options)
    assert Session.from_bytes(session.to_bytes()) == session
    session.terms.save(tmp_path / "terms")
    terms = Terms.load(tmp_path / "terms")
    groups = [group[::-1] for group in options.get("groups", [])[::-1]]
    others = [terms.new_session(), session_of(NAMES[::-1], **options | {"groups": groups})]
    assert len({each.fingerprint for each in (session, terms.new_session(), *others)}) == 4
    assert {each.terms_fingerprint for each in (session, *others)} == {terms.fingerprint}


def test_every_option_and_every_key_changes_the_fingerprint():
    sessions = [session_of(NAMES, **options) for options in OPTIONS]
    sessions += [session_of("abcdeg"), Session(sessions[0].nodes, KEYS["j"].public)]
    assert len({each.terms_fingerprint for each in sessions}) == len(sessions)


def test_a_session_takes_the_oldest_format_that_holds_it():
    versions = [session_of(NAMES, **options).to_bytes()[6] for options in OPTIONS]
    assert versions == [1, 1, 1, 2, 1, 1, 1, 2, 2, 2, 2]


def test_the_bytes_are_those_of_the_specification():
    def party(name):
        return KEYS[name].public.to_bytes()[8:-32]

    def fields(names):
        options = b"\0" + bytes(4) + wire.uint(3, 4) + bytes([2, 0, 0, 0, 3, 0, 0, 0]) + bytes(16)
        roster = party("hub") + wire.uint(6, 4) + b"".join(map(party, names))
        numbers = b"".join(wire.uint(name in "bdf", 4) for name in names)
        return options + roster + wire.uint(1, 4) + wire.uint(2, 4) + numbers

    groups = [list("fdb"), list("ace")]
    session = session_of("fedcba", threshold=2 / 3, colluders=1, groups=groups)
    stored = session.to_bytes()
    assert (stored[:8], stored[24:-32]) == (b"SECAGG\2\3", fields("fedcba"))
    assert session.terms.to_bytes()[:-32] == b"SECAGG\2\x0f" + fields("fedcba")
    assert session.terms_fingerprint == wire.sha256(b"secagg terms\2", fields(NAMES)).hex()


def test_terms_are_no_session():
    with pytest.raises(PeerError, match="marked as: terms"):
        Session.from_bytes(session_of(NAMES).terms.to_bytes())


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"colluders": -1}, "colluders must be"),
        ({"colluders": 5}, "needs 7 nodes"),
        ({"colluders": 2, "threshold": 0.5}, "Raise the threshold"),
        ({"groups": 2}, "groups must be"),
        ({"groups": ["abc", "def"]}, "list of names"),
        ({"groups": [list("abc"), list("de")]}, "leave out 'f'"),
        ({"groups": [list("abc"), list("cdef")]}, "twice"),
        ({"groups": [list("abc"), list("defg")]}, "'g', which the roster lacks"),
        ({"groups": [list("abcde"), ["f"]]}, "too small"),
        ({"groups": [list("abcdef"), []]}, "too small"),
        ({"groups": [list("abcd"), list("ef")], "colluders": 1}, "each needs 3"),
    ],
)
def test_terms_that_cannot_hold_are_refused(options, reason):
    with pytest.raises(UsageError, match=reason):
        session_of(NAMES, **options)


@pytest.mark.parametrize("colluders", [0, 1])
@pytest.mark.parametrize("threshold", [None, 0.5, 0.7])
def test_the_honest_nodes_are_those_of_the_smallest_sum_allowed(threshold, colluders):
    groups = [list("abc"), list("def"), list("ghij")]
    session = session_of("abcdefghij", threshold=threshold, colluders=colluders, groups=groups)
    graph, sizes = Graph(session, range(10)), []
    for size in range(11):
        for nodes in itertools.combinations(range(10), size):
            try:
                graph.check_counted(nodes)
            except PeerError:
                continue
            sizes.append(size)
    assert sizes == {None: [10], 0.5: [6, 7, 7, 10], 0.7: [10]}[threshold]
    assert graph.honest_nodes == min(sizes) - colluders
    assert whole_groups(session, "jabcde") == list("abc")


P = 2**255 - 19
ORDER_8 = int.from_bytes(
    bytes.fromhex("26e8958fc2b227b045c3f489f2ef98f0d5dfac05d3c63339b13802886d53fc05"), "little"
)


@pytest.mark.parametrize("y", [0, 1, P - 1, P, P + 1, ORDER_8, P - ORDER_8, 2**255 + ORDER_8])
def test_a_signing_key_of_small_order_is_refused_in_new_sessions(y):
    key = y.to_bytes(32, "little")

    def signs_without_a_secret(message):
        try:
            Ed25519PublicKey.from_public_bytes(key).verify(b"\1" + bytes(63), message)
        except Exception:
            return False
        return True

    assert any(signs_without_a_secret(bytes([byte])) for byte in range(256))
    weak = PublicIdentity("c", key, bytes(range(32)))
    with pytest.raises(UsageError, match="'c' has small order"):
        Session([KEYS["a"].public, KEYS["b"].public, weak], KEYS["hub"].public)

    def with_weak_key(stored):
        body = stored.to_bytes()[:-32].replace(KEYS["c"].public.to_bytes()[-96:-64], key)
        return wire.with_checksum(body)

    assert Session.from_bytes(with_weak_key(session_of("abc"))).nodes[2] != KEYS["c"].public
    for new in (session_of("abc", colluders=1), session_of("abc").terms):
        with pytest.raises(PeerError, match="small order"):
            type(new).from_bytes(with_weak_key(new))


def test_a_party_is_never_pickled(tmp_path):
    node = Federation(tmp_path)["a"]
    for party, way_out in ((node, "Node.open"), (KEYS["a"], "Identity.load")):
        with pytest.raises(UsageError, match=way_out):
            pickle.dumps(party)
        assert copy.copy(party).name == copy.deepcopy(party).name == "a"
