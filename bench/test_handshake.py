"""What a handshake costs a node, and what sum tags add to a round of ResNet-18, on one core."""

import math
import os
import time

import pytest
from rounds import NARROW, WEIGHT, Parties, moved

from secagg import Identity, Node, Session, apply_patch
from secagg._codec.kinds import Kind
from secagg._protocol import handshake, hybrid
from secagg._protocol.handshake import SECRET_BYTES, HandshakeMessage, Secrets
from secagg._protocol.roster import AGGREGATOR
from secagg._values.patch import Patch

TURNS = 25


@pytest.fixture(autouse=True)
def one_core(threads):
    threads(1)


def without_and_with_tags(folder, nodes):
    return Parties(folder, nodes), Parties(folder, nodes, handshake=True).shake_hands()


def later_round(parties, trained, base):
    """The options of a round at 16 bits whose scales are known, so that it has one sum."""
    first = parties.whole_round(trained, base=base, bits=16)
    return {"bits": 16, "base": base, "scales": first.scales}


def joining_and_protecting(parties, values, **options):
    """As `Parties.protecting`, with `join` in the timed call."""
    node, base = parties.node(parties.names[0]), options.get("base")
    return (
        lambda: parties.open_round(values, **options).request,
        lambda request: node.join(request, base=base).protect(values, weight=WEIGHT),
    )


@pytest.mark.parametrize("nodes", [3, 10])
def test_protect_at_16_bits(race, report, tmp_path, resnet, nodes):
    (plain, tagged), trained = without_and_with_tags(tmp_path, nodes), moved(resnet)
    options = later_round(plain, trained, resnet)
    best = race(
        rounds=TURNS,
        clock=time.process_time,
        plain=plain.protecting(trained, **options),
        tagged=tagged.protecting(trained, **options),
        plain_with_join=joining_and_protecting(plain, trained, **options),
        tagged_with_join=joining_and_protecting(tagged, trained, **options),
    )
    label, count = f"ResNet-18, bits=16, {nodes} nodes", sum(it.size for it in resnet.values())
    report(f"{label}: protect without tags", best["plain"] / count * 1e9, "CPU ns")
    report(f"{label}: protect with tags", best["tagged"] / count * 1e9, "CPU ns")
    report(f"{label}: protect, with tags / without", best["tagged"] / best["plain"], at_most=1.15)
    with_join = best["tagged_with_join"] / best["plain_with_join"]
    report(f"{label}: join and protect, with tags / without", with_join)


@pytest.mark.parametrize(("bits", "options"), [(32, NARROW), (64, {})])
def test_protect_in_fixed_words(race, report, tmp_path, resnet, bits, options):
    plain, tagged = without_and_with_tags(tmp_path, 10)
    values = {name: it.clip(-NARROW["clip"], NARROW["clip"]) for name, it in resnet.items()}
    best = race(
        rounds=TURNS,
        clock=time.process_time,
        plain=plain.protecting(values, **options),
        tagged=tagged.protecting(values, **options),
    )
    label = f"ResNet-18, {bits}-bit words, 10 nodes: protect, with tags / without"
    report(label, best["tagged"] / best["plain"])


def test_verify_and_the_bytes(race, report, tmp_path, resnet):
    """Both calls get the same patch and the same base, and return the same model."""
    (plain, tagged), trained = without_and_with_tags(tmp_path, 10), moved(resnet)
    options = later_round(plain, trained, resnet)
    collector = tagged.open_round(trained, **options)
    sent = tagged.complete(collector, trained, resnet).upload_bytes
    patch, node = collector.patch(), tagged.node(tagged.names[0])
    checked, applied = node.verify(patch, base=resnet).mean, apply_patch(patch, base=resnet)
    assert all(checked[name].tobytes() == applied[name].tobytes() for name in resnet)

    best = race(
        rounds=TURNS,
        clock=time.process_time,
        apply=lambda: apply_patch(patch, base=resnet),
        verify=lambda: node.verify(patch, base=resnet),
    )
    label = "ResNet-18, bits=16"
    report(f"{label}: apply_patch", best["apply"] * 1e3, "CPU ms")
    report(f"{label}: verify", best["verify"] * 1e3, "CPU ms")
    report(f"{label}: verify / apply_patch", best["verify"] / best["apply"], at_most=1.5)
    tags = sent - plain.whole_round(trained, **options).upload_bytes
    report(f"{label}: the tags", tags, "B")
    report(f"{label}: the tags' share of the upload", 100 * tags / sent, "%", at_most=0.1)
    report(f"{label}: the patch's proof", len(Patch(patch).proof()), "B")


class OtherParties:
    """The aggregator and the other members, as far as the node at position 0 hears of them.

    Their offers and sealed secrets are real. They only skip what they would seal for each other,
    which takes time in proportion to the square of their number.
    """

    def __init__(self, nodes):
        self.hub, self.id = Identity.generate("hub"), os.urandom(handshake.ID_BYTES)
        self.members = [Identity.generate(f"n{position}") for position in range(nodes)]
        roster = [member.public for member in self.members]
        self.session = Session(roster, self.hub.public, handshake=True)
        self.others = range(1, nodes)
        self.offers = b"".join(map(self._offer, self.others))

    def ask(self, kind, content=b""):
        ask = HandshakeMessage(kind, self.id, AGGREGATOR, content)
        return ask.signed_by(self.hub, self.session)

    def sealed_for(self, offer):
        transcript, sealed = handshake.transcript_of(offer + self.offers), []
        public = HandshakeMessage.parse(offer, self.session, Kind.OFFER).content
        for sender in self.others:
            secrets = Secrets(os.urandom(SECRET_BYTES), os.urandom(SECRET_BYTES))
            route = (sender, 0)
            sealed.append(handshake.seal(self.members[sender], transcript, route, public, secrets))
        return b"".join(sealed)

    def _offer(self, position):
        public = hybrid.public_half(hybrid.new_private())
        offer = HandshakeMessage(Kind.OFFER, self.id, position, public)
        return offer.signed_by(self.members[position], self.session)


def whole_handshake(node, others):
    """Return the node's CPU time, the bytes that it gets, and those that it sends."""
    times, asks, replies = [], [], []

    def answer(ask):
        start = time.process_time()
        replies.append(node.answer(ask))
        times.append(time.process_time() - start)
        asks.append(ask)
        return replies[-1]

    offer = answer(others.ask(Kind.OFFER_ASK))
    answer(others.ask(Kind.SEAL_ASK, offer + others.offers))
    answer(others.ask(Kind.OPEN_ASK, others.sealed_for(offer)))
    return sum(times), sum(map(len, asks)), sum(map(len, replies))


@pytest.mark.parametrize(("nodes", "turns", "target"), [(10, TURNS, 20), (1000, 5, 2000)])
def test_a_nodes_handshake(report, tmp_path, nodes, turns, target):
    others, best = OtherParties(nodes), math.inf
    for turn in range(turns):
        path = tmp_path / f"{turn}.db"
        Node.create(path, others.session, others.members[0])
        # A node that is opened afresh has no static secret at hand from an earlier turn.
        seconds, received, sent = whole_handshake(Node.open(path), others)
        best = min(best, seconds)
    label = f"Handshake, {nodes:,} nodes"
    report(f"{label}: a node's time", best * 1e3, "CPU ms", at_most=target)
    report(f"{label}: a node receives", received / 1e3, "kB")
    report(f"{label}: a node sends", sent / 1e3, "kB")
