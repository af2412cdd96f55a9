"""Sessions, requests, uploads and the node's file, without dropouts."""

import hashlib
import stat
import subprocess
import sys
import threading

import numpy as np
import pytest
import reference
import torch
from parties import Parties

from secagg import (
    Aggregator,
    Collector,
    DropoutError,
    Identity,
    Node,
    PeerError,
    PublicIdentity,
    RangeError,
    Session,
    SparseGraph,
    StorageError,
    UsageError,
)
from secagg._native.vectors import Mask
from secagg._protocol.header import HEADER_BYTES
from secagg._protocol.identity import pair_secret, sign

ONES = np.ones(5)


@pytest.fixture
def parties(tmp_path):
    return Parties(tmp_path)


@pytest.mark.parametrize("precompute", [False, True])
def test_an_upload_holds_the_models_bytes(parties, precompute):
    rng = np.random.default_rng(0)
    values = {
        "narrow": rng.uniform(-1, 1, 4099).astype("f4"),
        "default": rng.normal(size=4097).astype("f4"),
        "small": np.array([3, -4]),
    }
    collector = parties.hub.open_round(1, like=values, clip={"narrow": 1}, max_weight=10)
    joined = parties.node("b").join(collector.request)
    if precompute:
        joined.precompute()
    upload = joined.protect(values, weight=7)

    words = [(16, 0), (16, 0), (16, 7)]
    for name, width, fraction_bits in (("small", 16, 0), ("default", 8, 31), ("narrow", 4, 26)):
        assert joined.encoding[name].fraction_bits == fraction_bits
        words += [(width, word) for word in reference.quantize(values[name], 7, fraction_bits)]
    digest = hashlib.sha256(collector.request[:-64]).digest()
    with_a, with_c = (pair_secret(parties.identities[n], parties.session.nodes[1]) for n in "ac")
    masks = [
        (reference.pair_seed(with_a, digest, 0, 1), True),
        (reference.pair_seed(with_c, digest, 1, 2), False),
    ]
    assert type(upload) is bytes
    assert upload[HEADER_BYTES:-16] == reference.masked(words, masks)


def test_a_round_shows_its_terms_before_protect(tmp_path):
    parties = Parties(tmp_path, "abcd")
    collector = parties.hub.open_round(4, like={"w": ONES}, tag="x", cohort=["d", "a", "b"])
    joined = parties.node("a").join(collector.request)
    assert (joined.round, joined.tag, joined.cohort) == (4, "x", ("a", "b", "d"))
    assert (joined.encoding["w"].word_bits, joined.encoding["w"].shape) == (128, (5,))
    assert joined.upload_size == collector.upload_size == len(joined.protect({"w": ONES}))
    with pytest.raises(PeerError, match="not in the cohort"):
        parties.node("c").join(collector.request)


def test_a_node_sees_the_clip_as_it_was_declared(parties):
    collector = parties.hub.open_round(1, like=np.zeros(5000, "f4"), clip=0.1, max_weight=9)
    joined = parties.node("a").join(collector.request)
    assert (joined.encoding["values"].clip, joined.max_weight) == (0.1, 9)


def test_no_mask_recurs_between_values_aux_vars_tags_and_rounds(parties):
    blocks = []
    for number, tag in ((1, ""), (1, "x"), (2, "")):
        collector = parties.hub.open_round(number, like=ONES, aux_like=ONES, tag=tag)
        payload = parties.upload("a", collector, ONES, aux=ONES)[HEADER_BYTES:]
        blocks += [payload[at : at + 16] for at in range(0, len(payload), 16)]
    assert len(set(blocks)) == len(blocks)


def test_a_node_protects_once_also_after_a_restart(tmp_path, scheme):
    parties = Parties(tmp_path, scheme=scheme)
    collector = parties.hub.open_round(1, like=ONES)
    joined = parties.node("a").join(collector.request)
    assert not joined.spent
    joined.protect(ONES)
    reopened = parties.node("a").join(parties.hub.open_round(1, like=ONES).request)
    for again in (joined, reopened):
        assert again.spent
        with pytest.raises(UsageError, match="already protected"):
            again.protect(ONES)


@pytest.mark.parametrize("threshold", [None, 0.5])
def test_a_failed_protect_spends_nothing(tmp_path, scheme, threshold):
    parties = Parties(tmp_path, scheme=scheme, threshold=threshold)
    collector = parties.hub.open_round(1, like=ONES)
    for name in "abc":
        joined = parties.node(name).join(collector.request)
        joined.precompute()
        with pytest.raises(RangeError):
            joined.protect(ONES * np.nan)
        with pytest.raises(ZeroDivisionError):
            joined.protect(ONES, progress=lambda done, total: 1 / 0)
        background = threading.Thread(target=joined.precompute)
        background.start()
        background.join()
        collector.add(joined.protect(ONES))
    assert np.array_equal(parties.finish(collector).mean, ONES)


def test_joye_libert_keeps_its_precomputation_when_a_value_is_out_of_range(tmp_path):
    parties = Parties(tmp_path, scheme="jl")
    collector, steps = parties.hub.open_round(1, like=ONES), []
    for name in "abc":
        joined = parties.node(name).join(collector.request)
        joined.precompute()
        with pytest.raises(RangeError):
            joined.protect(ONES * np.inf)
        collector.add(joined.protect(ONES, progress=lambda *step: steps.append(step)))
    assert steps == [(1, 1)] * 3
    assert np.array_equal(collector.finish().mean, ONES)


@pytest.mark.parametrize(
    ("change", "what"),
    [
        ({"round": 2}, r"round \(2, not 1\)"),
        ({"tag": "x"}, "tag"),
        ({"like": {"values": ONES, "more": ONES}}, "layout"),
        ({"max_weight": 5}, "range"),
        ({"cohort": ["a", "b", "c"]}, "cohort"),
        ({}, "nonce"),
    ],
)
def test_a_stale_upload_is_refused_with_what_differs(tmp_path, change, what):
    parties = Parties(tmp_path, "abcd")
    collector = parties.hub.open_round(1, like=ONES)
    terms = {"round": 1, "like": ONES} | change
    upload = parties.upload("b", parties.hub.open_round(**terms), terms["like"])
    with pytest.raises(PeerError, match=f"'b'.*differs in its {what}"):
        collector.add(upload)
    assert collector.pending == tuple("abcd")


def test_another_session_is_refused_on_both_sides(tmp_path, parties):
    others = Parties(tmp_path)
    ours, theirs = (each.hub.open_round(1, like=ONES) for each in (parties, others))
    with pytest.raises(PeerError, match=r"'a'.*differs in its session"):
        ours.add(others.upload("a", theirs, ONES))
    with pytest.raises(PeerError, match="another session"):
        parties.node("a").join(theirs.request)


def test_only_the_aggregator_can_sign_a_request(parties):
    body = parties.hub.open_round(1, like=ONES).request[:-64]
    with pytest.raises(PeerError, match="did not sign"):
        parties.node("a").join(body + sign(parties.identities["b"], body))


def test_a_request_binds_the_model(parties):
    model = {"w": torch.ones(2, 3).T, "plan": b"source"}
    request = parties.hub.open_round(1, like=ONES, model=model).request
    node = parties.node("a")
    assert node.join(request, model={"plan": b"source", "w": np.ones((3, 2), "f4")}).round == 1
    for other in (torch.ones(2, 3), torch.ones(3, 2) * 2, torch.ones(3, 2).double()):
        with pytest.raises(PeerError, match="not the one"):
            node.join(request, model=model | {"w": other})
    with pytest.raises(UsageError, match="model="):
        node.join(request)
    with pytest.raises(PeerError, match="bound to no model"):
        node.join(parties.hub.open_round(1, like=ONES).request, model=model)


def test_a_missing_node_is_named_and_can_still_come(tmp_path, scheme):
    parties = Parties(tmp_path, "abcd", scheme=scheme)
    collector = parties.hub.open_round(1, like=ONES)
    for name in "abd":
        assert collector.add(parties.upload(name, collector, ONES)) == name
    assert collector.follow_ups() == {}
    with pytest.raises(DropoutError, match="waits for 'c'") as caught:
        collector.finish()
    assert caught.value.pending == collector.pending == ("c",)
    collector.add(parties.upload("c", collector, 5 * ONES))
    assert np.array_equal(collector.finish().mean, 2 * ONES)


def test_uploads_travel_in_parts_and_duplicates_are_ignored(parties):
    collector = parties.hub.open_round(1, like=ONES)
    for name, wrap in zip("abc", (bytearray, memoryview, bytes), strict=True):
        upload = parties.upload(name, collector, ONES)
        parts = [wrap(upload[at : at + 100]) for at in range(0, len(upload), 100)]
        with pytest.raises(PeerError, match="all its parts"):
            collector.add(parts[:-1])
        collector.add(parts)
        collector.add(wrap(upload))
    result = collector.finish()
    collector.add(upload)
    assert (result.total_weight, result.nodes) == (3, ("a", "b", "c"))


def test_check_words_catch_a_wrong_mask(tmp_path, scheme):
    parties = Parties(tmp_path, scheme=scheme)
    collector = parties.hub.open_round(1, like=ONES)
    faulty = parties.node("a").join(collector.request)
    faulty._keys.mask = lambda peer: Mask(bytes(32), False)
    collector.add(faulty.protect(ONES))
    for name in "bc":
        collector.add(parties.upload(name, collector, ONES))
    with pytest.raises(PeerError, match="do not cancel"):
        collector.finish()


def test_files_are_private_whole_and_never_overwritten_unasked(tmp_path, parties):
    identity = parties.identities["a"]
    session = Session(
        parties.session.nodes,
        parties.session.aggregator,
        scheme="jl",
        threshold=2 / 3,
        sparse=SparseGraph(corrupt=0, dropping=1 / 3),
    )
    for item in (identity, identity.public, session):
        path = tmp_path / type(item).__name__
        item.save(path)
        assert type(item).load(path).to_bytes() == item.to_bytes()
        with pytest.raises(StorageError, match="exists already"):
            item.save(path)
        item.save(path, overwrite=True)
    loaded = Session.load(tmp_path / "Session")
    assert (loaded, loaded.threshold, loaded.sparse) == (session, 2 / 3, session.sparse)
    for private in (tmp_path / "Identity", parties.paths["a"]):
        assert stat.S_IMODE(private.stat().st_mode) == 0o600
    with pytest.raises(StorageError, match="marked as: identity"):
        PublicIdentity.load(tmp_path / "Identity")
    assert not list(tmp_path.glob(".*"))


def test_a_collector_replaces_only_its_own_save(tmp_path, parties):
    first, second = (parties.hub.open_round(number, like=[torch.ones(1)]) for number in (1, 2))
    path = tmp_path / "round"
    for name in "abc":
        first.add(parties.upload(name, first, [torch.ones(1)]))
        first.save(path)
        first = Collector.load(path, parties.hub)
    with pytest.raises(StorageError, match="exists already"):
        second.save(path)
    assert first.finish().mean == [torch.ones(1)]
    with pytest.raises(StorageError, match="another session"):
        Collector.load(path, Parties(tmp_path).hub)


def test_node_files(tmp_path, parties):
    identity, path = parties.identities["a"], tmp_path / "odd ?#%41 name.db"
    with pytest.raises(StorageError, match="no node file"):
        Node.open(path)
    node = Node.create(path, parties.session, identity)
    assert (Node.open(path).name, Node.open(path).session) == ("a", parties.session)
    with pytest.raises(StorageError, match="exists already"):
        Node.create(path, parties.session, identity)
    parties.paths["b"].replace(path)
    with pytest.raises(StorageError, match="another node"):
        node.join(parties.hub.open_round(1, like=ONES).request).protect(ONES)
    with pytest.raises(UsageError, match="not a node of the session"):
        Node.create(tmp_path / "x.db", parties.session, Identity.generate("a"))
    with pytest.raises(UsageError, match="not the session's aggregator"):
        Aggregator(parties.session, identity)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threshold": 0.4}, "under 1/2"),
        ({"threshold": 3}, "fraction under 1"),
        ({"min_nodes": 1}, "from 2"),
        ({"min_nodes": 4}, "roster has 3 nodes"),
        ({"scheme": "LOM"}, "'lom', 'jl'"),
        ({"modulus": 2**2048 + 1}, "only scheme='jl'"),
        ({"scheme": "jl", "modulus": 2**1024 + 1}, "bits"),
    ],
)
def test_bad_sessions(parties, options, message):
    with pytest.raises(UsageError, match=message):
        Session(parties.session.nodes, parties.session.aggregator, **options)


def test_rosters(parties):
    nodes, hub = parties.session.nodes, parties.session.aggregator
    with pytest.raises(UsageError, match="share a name or a key"):
        Session([*nodes, Identity.generate("a").public], hub)
    with pytest.raises(UsageError, match=r"\.public"):
        Session(list(parties.identities.values()), hub)
    again = Session(nodes[::-1], hub)
    assert again.roster_fingerprint == parties.session.roster_fingerprint
    assert Session(nodes, hub).fingerprint != parties.session.fingerprint
    assert (
        Session(nodes, Identity.generate("hub").public).roster_fingerprint
        != again.roster_fingerprint
    )


def test_reprs_hold_no_secret(parties):
    collector = parties.hub.open_round(1, like=ONES)
    node = parties.node("a")
    shown = [parties.identities["a"], node, node.join(collector.request), parties.hub, collector]
    assert list(map(repr, shown)) == [
        "Identity(name='a')",
        "Node(name='a')",
        "SecaggRound(round=1, tag='', nodes=3)",
        "Aggregator(name='hub')",
        "Collector(round=1, tag='', nodes=3)",
    ]


def test_importing_secagg_loads_nothing_heavy():
    code = "import secagg, sys; print(*{'torch', 'flwr', 'nvflare', 'pandas'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-I", "-c", code], text=True).strip() == ""
