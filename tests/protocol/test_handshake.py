"""The handshake gives fresh keys, refuses a server that lies in it, and leaves no key behind."""

import sqlite3
import time
from dataclasses import replace

import cryptography
import numpy as np
import pytest
from parties import Parties

import secagg
from secagg import (
    Aggregator,
    DropoutError,
    Handshake,
    Node,
    PeerError,
    Rules,
    Session,
    StorageError,
    Terms,
    UsageError,
    drive,
)
from secagg._aggregator import asks as ask_makers
from secagg._codec import wire
from secagg._codec.kinds import Kind
from secagg._native import vectors
from secagg._node.node import answer_via_draft
from secagg._node.run_keys import group_key_for
from secagg._protocol import handshake as protocol
from secagg._protocol import hybrid, shares
from secagg._protocol.graph import Graph
from secagg._protocol.handshake import OFFER_BYTES, SEALED_BYTES, HandshakeMessage, Secrets
from secagg._protocol.header import HEADER_BYTES
from secagg._protocol.identity import pair_secret
from secagg._protocol.keys import NONCE_BYTES, RoundKeys
from secagg._protocol.request import Request
from secagg._protocol.roster import AGGREGATOR

UPDATES = {name: np.array([1.0, -2.0]) * 3**index for index, name in enumerate("abcdef")}


def updates(names):
    return {name: UPDATES[name] for name in names}


def mean(names):
    return np.mean([UPDATES[name] for name in names], axis=0).tolist()


def stored(parties, name):
    return parties.node(name)._file.handshakes()


class Liar:
    """A server that writes its own asks, under one handshake id."""

    def __init__(self, parties, handshake_id=bytes(32)):
        self.parties, self.id = parties, handshake_id

    def ask(self, name, kind, content=b""):
        message = HandshakeMessage(kind, self.id, AGGREGATOR, content)
        signed = message.signed_by(self.parties.identities["hub"], self.parties.session)
        return self.parties.node(name).answer(signed)

    def offers(self, names):
        return {name: self.ask(name, Kind.OFFER_ASK) for name in names}

    def seal(self, name, *offers):
        """What the node seals for each other member, in order."""
        content = HandshakeMessage.parse(
            self.ask(name, Kind.SEAL_ASK, b"".join(offers)), self.parties.session
        ).content
        return [content[at : at + SEALED_BYTES] for at in range(0, len(content), SEALED_BYTES)]

    def open(self, name, *sealed):
        return self.ask(name, Kind.OPEN_ASK, b"".join(sealed))


@pytest.fixture
def three(tmp_path):
    return Parties(tmp_path, handshake=True)


@pytest.fixture
def four(tmp_path):
    return Parties(tmp_path, "abcd", handshake=True)


@pytest.mark.parametrize("scheme", ["lom", "jl", "lattice"])
def test_rounds_with_dropouts_run_under_a_handshake(tmp_path, scheme):
    parties = Parties(tmp_path, "abcd", handshake=True, threshold=0.5, scheme=scheme)
    assert drive(parties.hub.handshake(), parties.answers) == tuple("abcd")
    assert len(parties.messages) == 3 * 2 * 4
    assert parties.run(1, updates("abd")).mean.tolist() == pytest.approx(mean("abd"), abs=1e-12)


def test_simulate_runs_the_handshake():
    result = secagg.simulate(updates("abcd"), handshake=True, threshold=0.5, drop=["c"])
    assert result.mean.tolist() == pytest.approx(mean("abd"), abs=1e-12)


def test_it_is_one_of_the_terms_and_only_it_needs_format_3(three):
    session = three.session
    without = Terms(session.nodes, session.aggregator)
    assert not without.handshake
    assert without.to_bytes().startswith(Kind.TERMS.prefix(2))
    terms = Terms.from_bytes(session.terms.to_bytes())
    assert terms.handshake
    assert terms.fingerprint == session.terms_fingerprint != without.fingerprint
    assert Session.from_bytes(terms.new_session().to_bytes()).handshake
    path, rules = three.paths["a"].with_name("x.db"), Rules(terms=terms.fingerprint)
    with pytest.raises(PeerError, match="terms"):
        Node.create(path, without.new_session(), three.identities["a"], rules=rules)


def test_each_side_says_when_a_handshake_is_missing_or_out_of_place(tmp_path, three):
    with pytest.raises(UsageError, match=r"first run drive\(aggregator.handshake"):
        three.hub.open_round(1, like=UPDATES["a"])
    with pytest.raises(UsageError, match="not over"):
        three.hub.handshake().finish()
    static = Parties(tmp_path)
    with pytest.raises(UsageError, match="handshake=True"):
        static.hub.handshake()
    with pytest.raises(PeerError, match="terms have none"):
        Liar(static).offers("a")


def test_an_old_cryptography_is_named(three, monkeypatch):
    monkeypatch.setattr(cryptography, "__version__", "47.0.1")
    with pytest.raises(UsageError, match=r"is 47\.0\.1; run pip install \"cryptography>=48\""):
        three.shake_hands()


# ---- What a theft gives ----


def thief_reads(parties, name, digest, upload):
    """A node's weight, as someone makes it out who has every party's identity."""
    static = Session(parties.session.nodes, parties.session.aggregator)
    position = list(parties.paths).index(name)
    keys = RoundKeys(static, parties.identities[name], position, digest)
    masks = [keys.mask(other) for other in range(len(parties.paths)) if other != position]
    head = memoryview(bytearray(upload[HEADER_BYTES : HEADER_BYTES + 48]))
    undo = [mask._replace(subtract=not mask.subtract) for mask in masks]
    vectors.apply_masks(head, head, [vectors.Run(16, 3)], undo)
    return int.from_bytes(head[32:], "little")


@pytest.mark.parametrize("handshake", [False, True])
def test_stolen_identities_open_an_upload_only_without_a_handshake(tmp_path, handshake):
    parties = Parties(tmp_path, handshake=handshake)
    if handshake:
        parties.shake_hands()
    collector = parties.hub.open_round(1, like=UPDATES["a"])
    upload = parties.upload("a", collector, UPDATES["a"], weight=1234)
    assert (thief_reads(parties, "a", collector.digest, upload) == 1234) is not handshake


def until_second_sum(parties, values):
    collector = parties.hub.open_round(1, like=values, bits=16)
    for name in "abc":
        collector.add(parties.upload(name, collector, values, weight=1234))
    return collector, collector.follow_ups()


@pytest.mark.parametrize("handshake", [False, True])
def test_stolen_identities_open_a_second_sum_only_without_a_handshake(tmp_path, handshake):
    parties, values = Parties(tmp_path, handshake=handshake), np.ones(300)
    if handshake:
        parties.shake_hands()
    collector, asks = until_second_sum(parties, values)
    reply = parties.node("a").answer(asks["a"], values=values)
    digest = collector._tally.second_sum.format.digest
    assert (thief_reads(parties, "a", digest, reply) == 1234) is not handshake


@pytest.mark.parametrize("handshake", [False, True])
def test_stolen_identities_open_no_share_not_even_a_nodes_own(tmp_path, handshake):
    parties = Parties(tmp_path, handshake=handshake, threshold=0.5)
    if handshake:
        parties.shake_hands()
    collector = parties.hub.open_round(1, like=UPDATES["a"])
    sealed = parties.upload("a", collector, UPDATES["a"])[collector._format.shares]
    size = shares.sealed_size(Graph(parties.session, (0, 1, 2)))
    static = Session(parties.session.nodes, parties.session.aggregator)
    for holder, name in enumerate("abc"):
        keys = RoundKeys(static, parties.identities[name], holder, collector.digest)
        box = sealed[holder * size : (holder + 1) * size]
        opened = keys.decrypt(Kind.SEALED_SHARES, 0, box[:NONCE_BYTES], box[NONCE_BYTES:])
        assert (opened is None) is handshake


def test_a_pair_secret_needs_both_fresh_secrets_and_the_static_one():
    def secret(one=b"1" * 32, other=b"2" * 32, static=b"s" * 32, transcript=b"t" * 32):
        return protocol.fresh_pair_secret(transcript, (0, one), (1, other), static)

    changed = [secret(**{name: bytes(32)}) for name in ("one", "other", "static", "transcript")]
    assert len({secret(), *changed}) == 5


def test_both_halves_of_each_offer_are_new(three):
    offers = [Liar(three, bytes([number]) * 32).offers("a")["a"] for number in range(2)]
    one, other = (HandshakeMessage.parse(offer, None).content for offer in offers)
    assert one[:-32] != other[:-32]  # ML-KEM
    assert one[-32:] != other[-32:]  # X25519


def test_nodes_derive_their_keys_from_what_each_has_drawn(three):
    handshake = three.hub.handshake()
    for _ in range(2):
        for _, reply in three.answers(handshake.pending_messages()):
            handshake.add(reply)
        handshake.follow_ups()
    drawn = [stored(three, name)[0].drawn for name in "abc"]
    drive(handshake, three.answers)
    (a,), (b,), (c,) = (stored(three, name) for name in "abc")
    static = pair_secret(three.identities["a"], three.identities["b"].public)
    expected = protocol.fresh_pair_secret(
        a.transcript, (0, drawn[0][64:96]), (1, drawn[1][32:64]), static
    )
    assert a.by_member(a.pair_secrets)[1] == b.by_member(b.pair_secrets)[0] == expected
    contributions = {position: each[:32] for position, each in enumerate(drawn)}
    assert a.group_key == c.group_key == protocol.group_key_of(a.transcript, contributions)
    assert len({each[at : at + 32] for each in drawn for at in range(0, 128, 32)}) == 12


@pytest.fixture
def careless_sqlite(monkeypatch):
    """As in the builds of SQLite that leave deleted rows in the file."""
    connect = sqlite3.connect

    def careless(*arguments, **options):
        database = connect(*arguments, **options)
        database.execute("PRAGMA secure_delete = OFF")
        return database

    monkeypatch.setattr(sqlite3, "connect", careless)


class Watched:
    """Notes every secret that the nodes' files ever hold, in pieces of 16 bytes."""

    FIELDS = ("private", "drawn", "pair_secrets", "group_key")

    def __init__(self, parties):
        self.parties, self.seen = parties, {field: set() for field in self.FIELDS}

    def exchange(self, asks):
        for name, reply in self.parties.answers(asks):
            for keys in stored(self.parties, name):
                for field, pieces in self.seen.items():
                    secret = getattr(keys, field)
                    pieces.update(secret[at : at + 16] for at in range(0, len(secret), 16))
            yield name, reply

    def left(self, *more):
        """The fields of which some piece is in a message, or in any file beside the nodes'."""
        folder = self.parties.paths["a"].parent
        files = [path.read_bytes() for path in folder.iterdir()]
        everything = b"".join((*files, *self.parties.messages, *more))
        assert all(self.seen.values())
        return {name for name, seen in self.seen.items() if any(p in everything for p in seen)}


@pytest.mark.parametrize("is_wal", [False, True])
def test_messages_and_files_after_a_run_hold_no_secret(tmp_path, careless_sqlite, is_wal):
    parties = Parties(tmp_path, "abcdef", handshake=True, threshold=0.5)
    for path in parties.paths.values() if is_wal else ():
        database = sqlite3.connect(path)
        database.execute("PRAGMA journal_mode = WAL")
        database.close()
    watched = Watched(parties)
    list(watched.exchange(parties.hub.handshake().pending_messages()))  # abandoned offers
    drive(parties.hub.handshake(), watched.exchange)
    assert watched.left() == {"pair_secrets", "group_key"}
    older = set(watched.seen["pair_secrets"])

    drive(parties.hub.handshake(), watched.exchange)
    files = b"".join(path.read_bytes() for path in parties.paths.values())
    assert not any(piece in files for piece in older)
    assert parties.run(1, updates("abcdef")).nodes == tuple("abcdef")
    for name in parties.paths:
        parties.node(name).erase_keys()
    assert watched.left(*(each.to_bytes() for each in parties.identities.values())) == set()
    database = sqlite3.connect(parties.paths["a"])
    assert database.execute("PRAGMA journal_mode").fetchone() == ("delete",)
    database.close()


@pytest.mark.parametrize(("rules", "days"), [(None, 7), (Rules(max_key_days=0.5), 0.5)])
def test_keys_and_offers_are_erased_when_they_are_old(
    three, careless_sqlite, monkeypatch, rules, days
):
    for name in three.paths:
        three.node(name)._file.replace_rules(rules)
    watched = Watched(three)
    drive(three.hub.handshake(), watched.exchange)
    collector = three.hub.open_round(1, like=UPDATES["a"])
    list(watched.exchange(three.hub.handshake().pending_messages()))
    now, node = time.time(), three.node("a")

    monkeypatch.setattr(time, "time", lambda: now + days * 86400 * 0.99)
    node.join(collector.request)
    monkeypatch.setattr(time, "time", lambda: now + days * 86400 * 1.01)
    with pytest.raises(PeerError, match="has erased them; run a new handshake"):
        node.join(collector.request)
    assert watched.left() == {"private", "pair_secrets", "group_key"}
    three.node("b"), three.node("c")  # Opening the file is enough.
    assert watched.left() == set()


def test_keys_from_the_future_are_erased_too(three, monkeypatch):
    """The clock was wrong when they were made, and has been put right since."""
    now = time.time()
    three.shake_hands()
    monkeypatch.setattr(time, "time", lambda: now - 8 * 86400)
    assert stored(three, "a") == []


def test_damaged_keys_are_never_used(three):
    collector = three.shake_hands().hub.open_round(1, like=UPDATES["a"])
    database = sqlite3.connect(three.paths["a"], isolation_level=None)
    database.execute("UPDATE handshakes SET pair_secrets = substr(pair_secrets, 1, 32)")
    database.close()
    with pytest.raises(StorageError, match="damaged"):
        three.upload("a", collector, UPDATES["a"])


# ---- Rounds need the current handshake ----


def test_a_node_never_falls_back_to_static_keys(three):
    three.shake_hands()
    request = Request.parse(three.hub.open_round(1, like=UPDATES["a"]).request, three.session)
    without = replace(request, transcript=b"").signed_by(three.identities["hub"])
    with pytest.raises(PeerError, match="whether there is a handshake"):
        three.node("a").join(without)
    unknown = replace(request, transcript=bytes(32)).signed_by(three.identities["hub"])
    with pytest.raises(PeerError, match="lacks the keys"):
        three.node("a").join(unknown)
    with pytest.raises(PeerError, match="no longer has that round's key with 'b'"):
        RoundKeys(three.session, three.identities["a"], 0, request.digest).mask(1)


def test_a_request_cannot_name_a_handshake_that_is_not_over(three):
    collector = three.shake_hands().hub.open_round(1, like=UPDATES["a"])
    drive(collector, three.exchange(collector, updates("abc")))
    liar = Liar(three)
    offers = liar.offers("abc").values()
    liar.seal("a", *offers)
    transcript = protocol.transcript_of(b"".join(offers))
    request = replace(Request.parse(collector.request, three.session), transcript=transcript)
    # Such a handshake's group key is still empty, so the server could make any tag under it.
    with pytest.raises(PeerError, match="lacks the keys"):
        group_key_for(three.node("a")._file, request)


def test_a_cohort_must_lie_within_the_handshake(four):
    four.shake_hands(cohort=list("abc"))
    with pytest.raises(UsageError, match="'d' took no part"):
        four.hub.open_round(1, like=UPDATES["a"], cohort=list("abd"))
    collector = four.hub.open_round(1, like=UPDATES["a"])
    assert collector.cohort == tuple("abc")
    forged = replace(Request.parse(collector.request, four.session), cohort=(0, 1, 3))
    with pytest.raises(PeerError, match="took no part in its handshake"):
        four.node("a").join(forged.signed_by(four.identities["hub"]))
    assert four.shake_hands().run(1, updates("abcd")).mean.tolist() == mean("abcd")


@pytest.mark.parametrize("event", ["handshake", "erasure"])
def test_the_commit_that_spends_a_round_checks_that_its_keys_are_current(three, event):
    collector = three.shake_hands().hub.open_round(1, like=UPDATES["a"])
    joined = three.node("a").join(collector.request)
    if event == "handshake":
        three.shake_hands()
    else:
        three.node("a").erase_keys()
    with pytest.raises(PeerError, match="lacks the keys"):
        joined.protect(UPDATES["a"])
    assert not joined.spent
    with pytest.raises(PeerError, match="lacks the keys"):
        three.node("a").join(collector.request)


def test_the_commit_of_a_second_sum_checks_that_its_keys_are_current(three):
    values = np.ones(300)
    _, asks = until_second_sum(three.shake_hands(), values)
    node = three.node("a")
    with pytest.raises(PeerError, match="lacks the keys"):
        answer_via_draft(node, asks["a"], values, None, None, None, lambda _: node.erase_keys())


def test_follow_ups_end_with_their_handshake(tmp_path):
    parties = Parties(tmp_path, handshake=True, threshold=0.5).shake_hands()
    values = np.ones(300)
    collector = parties.hub.open_round(1, like=values, bits=16)
    for name in "abc":
        collector.add(parties.upload(name, collector, values))
    parties.answer(collector, collector.follow_ups())
    parties.answer(collector, shares_asks := collector.follow_ups())
    second_asks = collector.follow_ups()
    parties.shake_hands()
    with pytest.raises(PeerError, match="from another round"):
        parties.node("a").answer(shares_asks["a"])
    with pytest.raises(PeerError, match="lacks the keys"):
        parties.node("a").answer(second_asks["a"], values=values)


def test_spent_rounds_stay_spent(three):
    three.shake_hands().run(1, updates("abc"))
    three.node("a").erase_keys()
    three.hub = Aggregator(three.session, three.identities["hub"])  # The server restarts.
    collector = three.shake_hands().hub.open_round(1, like=UPDATES["a"])
    with pytest.raises(UsageError, match="already protected"):
        three.upload("a", collector, UPDATES["a"])


# ---- A server that lies ----


def test_only_the_aggregator_can_ask(three):
    for sender, signer in ((AGGREGATOR, "b"), (1, "b")):
        ask = HandshakeMessage(Kind.OFFER_ASK, bytes(32), sender)
        with pytest.raises(PeerError, match=r"did not sign it|no party that sends"):
            three.node("a").answer(ask.signed_by(three.identities[signer], three.session))
    assert stored(three, "a") == []


def test_the_server_cannot_make_an_offer_in_its_own_name(three):
    liar = Liar(three)
    offers = liar.offers("abc")
    for sender in (AGGREGATOR, 3):
        own = HandshakeMessage(Kind.OFFER, liar.id, sender, bytes(hybrid.PUBLIC_BYTES))
        with pytest.raises(PeerError, match="no party that sends"):
            liar.seal("a", *offers.values(), own.signed_by(three.identities["hub"], three.session))


def test_a_first_ask_holds_nothing(three):
    with pytest.raises(PeerError, match="bytes left over"):
        Liar(three).ask("a", Kind.OFFER_ASK, b"x")


def test_the_server_cannot_put_in_a_key_of_its_own(three):
    liar = Liar(three)
    offers = liar.offers("abc")
    own = HandshakeMessage(Kind.OFFER, liar.id, 1, hybrid.public_half(hybrid.new_private()))
    forged = own.signed_by(three.identities["hub"], three.session)
    with pytest.raises(PeerError, match="'b' did not sign it"):
        liar.seal("a", offers["a"], forged, offers["c"])


def test_offers_from_another_handshake_or_session_are_refused(three):
    old, liar = Liar(three, b"1" * 32).offers("abc"), Liar(three)
    offers = liar.offers("abc")
    with pytest.raises(PeerError, match="offer of 'b' is from another handshake"):
        liar.seal("a", offers["a"], old["b"], offers["c"])
    other = three.session.terms.new_session()
    moved = HandshakeMessage.parse(offers["b"], None).signed_by(three.identities["b"], other)
    with pytest.raises(PeerError, match="another session"):
        liar.seal("a", offers["a"], moved, offers["c"])


def test_a_recorded_handshake_cannot_be_played_again(three):
    liar = Liar(three)
    recorded = liar.offers("abc")
    three.node("a").erase_keys()
    assert liar.offers("a")["a"] != recorded["a"]
    with pytest.raises(PeerError, match="lack the one that this node has just made"):
        liar.seal("a", *recorded.values())


def test_the_members_must_be_a_cohort_that_the_terms_allow(tmp_path):
    parties = Parties(tmp_path, "abcdef", handshake=True, groups=[list("abc"), list("def")])
    liar = Liar(parties)
    offers = liar.offers("abcdef")
    for names, reason in (
        ("ab", "under the session's min_nodes"),
        ("abcd", "only a part of the group"),
        ("def", "lack the one that this node"),
        ("aabc", "one offer of each member"),
        ("bac", "in roster order"),
    ):
        with pytest.raises(PeerError, match=reason):
            liar.seal("a", *(offers[name] for name in names))
    assert len(liar.seal("a", *(offers[name] for name in "abc"))) == 2


def test_a_node_seals_once_for_each_offer(four):
    liar = Liar(four)
    offers = liar.offers("abcd")
    assert liar.seal("a", *offers.values()) == liar.seal("a", *offers.values())
    with pytest.raises(PeerError, match="sealed once already"):
        liar.seal("a", offers["a"], offers["b"], offers["c"])


def test_nodes_that_saw_different_offers_cannot_finish(four):
    liar = Liar(four)
    a, b, c, d = liar.offers("abcd").values()
    liar.seal("a", a, b, c)
    from_b, from_c = liar.seal("b", a, b, c)[0], liar.seal("c", a, b, c, d)[0]
    with pytest.raises(PeerError, match="'c' did not seal these secrets for this node, or saw"):
        liar.open("a", from_b, from_c)


def test_a_node_opens_only_what_every_other_member_sealed_for_it(three):
    liar = Liar(three)
    offers = list(liar.offers("abc").values())
    with pytest.raises(PeerError, match="has sealed nothing"):
        liar.open("a")
    _, (b_to_a, b_to_c), (c_to_a, _) = (liar.seal(name, *offers) for name in "abc")
    public = HandshakeMessage.parse(offers[0], None).content
    transcript, known = protocol.transcript_of(b"".join(offers)), Secrets(bytes(32), bytes(32))
    by_server = protocol.seal(three.identities["hub"], transcript, (1, 0), public, known)
    for sealed, reason in (
        ([b_to_a], "lacks one sealed message"),
        ([c_to_a, b_to_a], "'b' did not seal"),
        ([b_to_c, c_to_a], "'b' did not seal"),
        ([by_server, c_to_a], "'b' did not seal"),
    ):
        with pytest.raises(PeerError, match=reason):
            liar.open("a", *sealed)
    assert liar.open("a", b_to_a, c_to_a) == liar.open("a", b_to_a, c_to_a)


def test_a_member_cannot_pass_off_anothers_ciphertext_as_its_own(three):
    liar = Liar(three)
    offers = list(liar.offers("abc").values())
    _, (b_to_a, _), _ = (liar.seal(name, *offers) for name in "abc")
    ciphertext, transcript = b_to_a[:-64], protocol.transcript_of(b"".join(offers))
    signed = Kind.SEALED_SECRETS.prefix() + transcript + wire.uint(2, 4) + wire.uint(0, 4)
    copied = ciphertext + three.identities["c"]._signer.sign(signed + ciphertext)
    with pytest.raises(PeerError, match="secrets that 'c' sealed are damaged"):
        liar.open("a", b_to_a, copied)


def test_an_offer_without_a_valid_key_is_named(three):
    liar = Liar(three)
    offers = liar.offers("abc")
    bad = HandshakeMessage(Kind.OFFER, liar.id, 1, b"\xff" * hybrid.PUBLIC_BYTES)
    offers["b"] = bad.signed_by(three.identities["b"], three.session)
    assert len(offers["b"]) == OFFER_BYTES
    with pytest.raises(PeerError, match="offer of 'b' holds no valid key"):
        liar.seal("a", *offers.values())


def test_a_member_that_splits_the_group_key_is_noticed(three, monkeypatch):
    seal = protocol.seal

    def two_faced(identity, transcript, route, public, secrets):
        if route == (2, 0):
            secrets = secrets._replace(contribution=bytes(32))
        return seal(identity, transcript, route, public, secrets)

    monkeypatch.setattr(protocol, "seal", two_faced)
    with pytest.raises(PeerError, match="different group keys"):
        three.shake_hands()


def test_a_node_keeps_only_its_newest_offers_and_its_keys(three):
    three.shake_hands()
    for number in range(10):
        Liar(three, bytes([number]) * 32).offers("a")
    assert [keys.id[0] for keys in stored(three, "a")[1:]] == list(range(2, 10))
    assert three.run(1, updates("abc")).mean.tolist() == mean("abc")


def test_an_older_handshake_cannot_be_brought_back(three):
    three.shake_hands()
    first = list(three.messages)
    three.shake_hands()
    for ask in (first[6], first[12]):  # the seal ask and the open ask for node a
        with pytest.raises(PeerError, match="no offer that is still open"):
            three.node("a").answer(ask)
    assert three.run(1, updates("abc")).mean.tolist() == mean("abc")


# ---- Dropouts, repeats and restarts ----


@pytest.mark.parametrize("step", range(3))
def test_it_goes_on_without_a_node_that_drops_out_and_without_its_group(tmp_path, step, caplog):
    groups = [list("ab"), list("cd"), list("ef")]
    parties, exchanges = Parties(tmp_path, "abcdef", handshake=True, groups=groups), []

    def exchange(asks):
        exchanges.append(asks)
        return parties.answers(asks, silent="d" if len(exchanges) > step else "")

    assert drive(parties.hub.handshake(), exchange) == tuple("abef")
    assert len(exchanges) == (3, 5, 6)[step]
    assert "goes on without 'c', 'd'" in caplog.text
    assert parties.run(1, updates("abef")).mean.tolist() == mean("abef")


def test_it_waits_for_a_node_that_it_cannot_do_without(three):
    handshake = three.hub.handshake()
    with pytest.raises(DropoutError, match="waits for 'c'") as raised:
        drive(handshake, lambda asks: three.answers(asks, silent="c"))
    assert raised.value.pending == handshake.pending == ("c",)
    assert drive(handshake, three.answers) == tuple("abc")


def test_both_sides_can_restart_at_any_message_and_repeat_it(three, tmp_path):
    path, steps = tmp_path / "handshake", 0

    def reloaded(handshake):
        handshake.save(path)
        three.hub = Aggregator(three.session, three.identities["hub"])
        return Handshake.load(path, three.hub)

    handshake = three.hub.handshake()
    while asks := reloaded(handshake).pending_messages():
        for name, ask in asks.items():
            reply = three.node(name).answer(ask)
            assert three.node(name).answer(ask) == reply
            handshake = reloaded(handshake)
            assert handshake.add(reply) == handshake.add(reply) == name
        handshake.follow_ups()
        steps += 1
    assert (steps, reloaded(handshake).finish()) == (3, tuple("abc"))
    assert three.run(1, updates("abc")).mean.tolist() == mean("abc")
    with pytest.raises(StorageError, match="another session"):
        Handshake.load(path, Aggregator(three.session.terms.new_session(), three.identities["hub"]))
    with pytest.raises(StorageError, match="exists"):
        handshake.save(three.paths["a"])


def test_the_aggregator_refuses_replies_that_it_did_not_ask_for(four):
    stale = four.node("a").answer(four.hub.handshake().pending_messages()["a"])
    handshake = four.hub.handshake(cohort=list("abc"))
    ask = handshake.pending_messages()["a"]
    offer = four.node("a").answer(ask)
    short = replace(HandshakeMessage.parse(offer, None), content=b"")
    for reply, reason in (
        (stale, "another handshake"),
        (four.node("d").answer(ask), "not awaited"),
        (offer[:-1] + bytes([offer[-1] ^ 1]), "did not sign it"),
        (short.signed_by(four.identities["a"], four.session), "does not hold what was asked"),
    ):
        with pytest.raises(PeerError, match=reason):
            handshake.add(reply)
    assert handshake.pending == tuple("abc")


def test_the_aggregator_refuses_a_reply_that_is_early_or_holds_something_else(three):
    handshake = three.hub.handshake()
    for next_kind in (Kind.SEAL_REPLY, Kind.OPEN_REPLY, None):
        replies = dict(three.answers(handshake.pending_messages()))
        honest = HandshakeMessage.parse(replies["a"], None)
        wrong = [(replace(honest, content=b"x" + honest.content), "does not hold what was asked")]
        if next_kind:
            wrong.append((replace(honest, kind=next_kind), "not awaited"))
        for reply, reason in wrong:
            with pytest.raises(PeerError, match=reason):
                handshake.add(reply.signed_by(three.identities["a"], three.session))
        for reply in replies.values():
            handshake.add(reply)
        handshake.follow_ups()
    assert handshake.finish() == tuple("abc")


def test_no_round_opens_while_a_new_handshake_is_under_way(three):
    with pytest.raises(UsageError, match="min_nodes"):
        three.shake_hands().hub.handshake(cohort=["a"])
    three.hub.open_round(1, like=UPDATES["a"])
    three.hub.handshake()
    with pytest.raises(UsageError, match="needs a handshake"):
        three.hub.open_round(2, like=UPDATES["a"])


def test_large_asks_are_not_made_once_the_handshake_has_moved_on(three, monkeypatch):
    monkeypatch.setattr(ask_makers, "_HELD_BYTES", 0)
    handshake, sent = three.hub.handshake(), []

    def exchange(asks):
        sent.append(asks)
        return three.answers(asks)

    drive(handshake, exchange)
    with pytest.raises(UsageError, match="has moved on"):
        sent[-1]["a"]


def test_a_saved_handshake_cannot_have_passed_over_a_member(four, tmp_path):
    handshake = four.hub.handshake()
    for silent in ("", "d"):
        for _, reply in four.answers(handshake.pending_messages(), silent):
            handshake.add(reply)
        handshake._advance((0, 1, 2, 3))
    handshake.save(tmp_path / "handshake")
    with pytest.raises(StorageError, match="do not belong together"):
        Handshake.load(tmp_path / "handshake", four.hub)
