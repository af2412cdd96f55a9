"""Decoders under one rule: bad bytes raise our own error, and nothing else.

A target is a list of doors, and an input's first byte picks one. Most doors repair the checksum,
signature or tag, as a peer with the right keys could, so that the bytes reach what lies behind.
A door returns whether its input was accepted, and must accept its own seed.
"""

import io
import json
import math
import shutil
from contextlib import suppress
from functools import partial

import numpy as np
from blake3 import blake3
from fuzz.doors import CHECKSUM_BYTES, SIGNATURE_BYTES, Door, checksummed, succeeds
from fuzz.handshake_targets import handshakes, proofs
from own_loop import Federation
from stored_rounds import BY_NAME, MODEL, ROUND, ROUNDS, V1, WHOLE_ROUNDS, identity

from secagg import (
    Collector,
    Identity,
    Node,
    Noise,
    PeerError,
    PublicIdentity,
    SecaggError,
    Session,
    StorageError,
    Terms,
    UsageError,
    _inspect,
    apply_patch,
    jl,
    make_patch,
)
from secagg._codec.kinds import Kind
from secagg._native import gmac
from secagg._native.vectors import STORAGE
from secagg._node.site_config import SiteConfig
from secagg._node.site_folder import SiteFolder
from secagg._parties import envelope
from secagg._parties.coordinator import member_from
from secagg._parties.held_model import HeldModel
from secagg._parties.model_feed import ModelFeed
from secagg._parties.site_steps import Arrival, reply_to
from secagg._parties.steps import NoReply, Shown, bound_model
from secagg._protocol.header import HEADER_BYTES, Header
from secagg._protocol.identity import sign
from secagg._protocol.keys import RoundKeys
from secagg._protocol.roster import AGGREGATOR
from secagg._protocol.session import roster_of
from secagg._tables import read_table
from secagg._values import tensors as _tensors


def files(scratch):
    """Identities, sessions, Joye-Libert keys, collector files, node files, and their inspection."""

    def parse(kind, error, data):
        with suppress(PeerError):
            _inspect.describe_bytes(data)
        with suppress(error):
            assert kind.from_bytes(data).to_bytes() == data
            return True
        return False

    def resume(stored, phase, data):
        with suppress(PeerError):
            _inspect.describe_bytes(data)
        (scratch / "collector").write_bytes(data)
        try:
            collector = Collector.load(scratch / "collector", stored.hub)
        except StorageError:
            return False
        with suppress(SecaggError):
            collector.pending_asks()
            _ = stored.finish(collector, phase).sum
            return True
        return False

    def open_node(stored, data):
        (scratch / "node").write_bytes(data)
        with suppress(SecaggError):
            _inspect.describe(scratch / "node")
            node = Node.open(scratch / "node")
            _ = node.join(stored.read("request"), model=MODEL).spent
            node.answer(stored.read("a.signature-ask"))
            return bool(node.answer(stored.read("a.shares-ask")))
        return False

    doors = [
        checksummed(partial(parse, kind, error), (V1 / name).read_bytes())
        for kind, error, name in (
            (Identity, PeerError, "identities/a.identity"),
            (PublicIdentity, PeerError, "identities/a.public"),
            (jl.Key, UsageError, "jl-keys/1.key"),
        )
    ]
    for stored in WHOLE_ROUNDS:
        doors.append(checksummed(partial(parse, Session, PeerError), stored.read("session")))
        for phase, _, _ in stored.phases:
            saved = stored.read(f"{phase}.collector")
            doors.append(checksummed(partial(resume, stored, phase), saved))
        if stored.name == "lom-threshold":
            doors.append(Door(partial(open_node, stored), stored.read("signed.node")))
    return doors


def requests(scratch):
    """Requests that the aggregator has signed. One that is accepted must be fit to protect."""
    hub = identity("hub")

    def join(node, path, unused, body):
        request = body + sign(hub, body)
        with suppress(PeerError):
            _inspect.describe_bytes(request)
        try:
            joined = node.join(request, model=MODEL)
        except PeerError:
            return False
        if joined.upload_size < 2**20 and node.session.scheme == "lom":
            zeros = {
                name: _tensors.restore(np.zeros(it.shape, STORAGE[it.dtype]), it.dtype, "numpy")
                for name, it in joined.encoding.items()
            }
            assert len(joined.protect(zeros)) == joined.upload_size
            path.write_bytes(unused)
        return True

    doors = []
    for stored in ROUNDS:
        path = scratch / stored.name
        node = Node.create(path, stored.session, identity("a"))
        body = stored.read("request")[:-SIGNATURE_BYTES]
        doors.append(Door(partial(join, node, path, path.read_bytes()), body))
    return doors


def messages(scratch):
    """Uploads, asks and replies: as they come, and with contents of the sender's choice."""

    def add(stored, phase, message):
        with suppress(PeerError):
            _inspect.describe_bytes(message)
        collector = stored.collector(phase)
        before = b"".join(collector._state.file_parts())
        try:
            collector.add(message)
        except PeerError:
            assert b"".join(collector._state.file_parts()) == before
            return False
        return succeeds(SecaggError, lambda: stored.finish(collector, phase).sum)

    def answer(stored, stage, ask):
        return succeeds(PeerError, stored.node_a(stage, scratch / "node").answer, ask)

    def keys_of(stored, name, header):
        position = AGGREGATOR if name == "hub" else roster_of(stored.session).positions[name]
        return RoundKeys(stored.session, identity(name), position, header.digest)

    def authentic(stored, enter, valid, sender, recipient):
        header = Header.parse(memoryview(valid))
        keys, other = (keys_of(stored, name, header) for name in (sender, recipient))
        if header.kind.label != "upload":
            content = header.unseal(other, keys.position, memoryview(valid))
            return Door(lambda data: enter(header.seal(keys, other.position, data)), content)
        key = keys.message_key(header.kind, keys.position, other.position)

        def upload(data):
            body = valid[:HEADER_BYTES] + data
            tags = bytearray(gmac.tags_size(len(body)))
            gmac.authenticate(memoryview(tags), body, key, header.nonce)
            return enter(body + tags)

        return Door(upload, valid[HEADER_BYTES : -gmac.tags_size(len(valid))])

    doors = []
    for stored in WHOLE_ROUNDS:
        stages = (None, "uploaded", "signed")
        for (phase, ask, reply), stage in zip(stored.phases, stages, strict=False):
            routes = [(partial(add, stored, phase), stored.read(f"b.{reply}"), "b", "hub")]
            if ask:
                routes.append((partial(answer, stored, stage), stored.read(f"a.{ask}"), "hub", "a"))
            for enter, valid, *ends in routes:
                doors.append(authentic(stored, enter, valid, *ends))
                if stored.name == "lom-threshold":
                    doors.append(Door(enter, valid))
    return doors


def sized(scratch):
    """Requests of formats 2 and 3, terms, second sums and their collector, and streams."""
    stored, hub, values = BY_NAME["lom"], identity("hub"), np.ones(257, np.float32)
    like = {"w": values, "tied": values, "steps": np.array(3)}
    nodes = [stored.new_node(name, scratch) for name in stored.survivors]
    path, saved = scratch / "a.node", scratch / "saved"
    fresh = path.read_bytes()
    collector = stored.hub.open_round(1, like=like, bits=8)
    for node in nodes:
        collector.add(node.join(collector.request).protect(like))
    uploaded, asks = path.read_bytes(), collector.follow_ups()
    replies = [node.answer(asks[node.name], values=like) for node in nodes]
    for reply in replies[1:]:
        collector.add(reply)
    collector.save(saved)
    header = Header.parse(memoryview(asks["a"]))
    keys = RoundKeys(stored.session, hub, AGGREGATOR, header.digest)
    ask = header.unseal(nodes[0]._keys(header.digest), AGGREGATOR, memoryview(asks["a"]))

    def protect(body):
        path.write_bytes(fresh)
        try:
            joined = nodes[0].join(body + sign(hub, body))
        except (PeerError, UsageError):  # the second if it now names a base or a model
            return False
        if sum(math.prod(it.shape) for it in joined.encoding.values()) < 2**16:
            ones = {
                name: _tensors.restore(np.ones(it.shape, STORAGE[it.dtype]), it.dtype, "numpy")
                for name, it in joined.encoding.items()
            }
            assert len(joined.protect(ones)) == joined.upload_size
        return True

    def answer(content):
        path.write_bytes(uploaded)
        return succeeds(
            PeerError, lambda: nodes[0].answer(header.seal(keys, 0, content), values=like)
        )

    def finish(file, reply):
        (scratch / "other").write_bytes(file)
        with suppress(SecaggError):
            resumed = Collector.load(scratch / "other", stored.hub)
            resumed.add(io.BytesIO(reply))
            return bool(resumed.finish().sum)
        return False

    def parse_terms(data):
        return succeeds(PeerError, Terms.from_bytes, data)

    requests = (
        stored.hub.open_round(2, like=like, bits=16, scales={"w": 3.0}).request,
        stored.hub.open_round(
            2, like={"var": values}, bits=16, scales={"var": 3.0}, format_version=3
        ).request,
        stored.hub.open_round(2, like=values, noise=Noise(1.0, 2.0, 9)).request,
    )
    roster = [identity(name).public for name in "abcdef"]
    terms = Terms(roster, hub.public, colluders=1, groups=[list("abc"), list("def")])
    return [
        *(Door(protect, request[:-SIGNATURE_BYTES]) for request in requests),
        Door(answer, ask),
        Door(partial(finish, saved.read_bytes()), replies[0]),
        checksummed(lambda file: finish(file, replies[0]), saved.read_bytes()),
        checksummed(parse_terms, terms.to_bytes()),
    ]


def patches(scratch):
    """Patches in every form, as a user applies them and as a site does."""
    values = np.arange(257, dtype=np.float32)
    base = {"w": values, "tied": values, "b": np.ones(2), "steps": np.array(3)}
    moved = base | {"w": values / 2, "tied": values / 2, "b": np.zeros(2), "steps": np.array(4)}
    stored, held, feed = BY_NAME["lom"], HeldModel(scratch, "0" * 32), ModelFeed(None)
    held.keep(feed.publish(base))
    collector = stored.hub.open_round(1, like=base, base=base, bits=8, scales={"w": 1e3})
    for name in stored.survivors:
        collector.add(
            stored.new_node(name, scratch).join(collector.request, base=base).protect(moved)
        )

    def apply(body):
        patch = body + blake3(body).digest()
        with suppress(PeerError):
            _inspect.describe_bytes(patch)
        succeeds(PeerError, held.receive, bytes(32), patch)
        return succeeds(PeerError, partial(apply_patch, patch, base=base))

    valid = collector.patch(), make_patch(moved, base=base), feed.whole()
    return [Door(apply, patch[:-CHECKSUM_BYTES]) for patch in valid]


def tables(scratch):
    def read(data, **options):
        (scratch / "table.csv").write_bytes(data)
        with suppress(SecaggError):
            table = read_table(scratch / "table.csv", **options)
            for name in table.names:
                assert len(table.texts(name)) == len(table)
                if table.is_numeric(name):
                    assert len(table.numbers(name)) == len(table)
            return True
        return False

    commas = 'id,age,note\n1,63.5,"a, ""b""\nc"\n2,NA,\n3,"1,200.5",x\n'
    semicolons = "Visites 2020\r\n\r\nid;âge;taux\r\n1;63,5;1.200,5\r\n2;?;12,5\r\nTotal;;3\r\n"
    return [
        Door(read, commas.encode()),
        Door(read, ("sep=;\n" + commas.replace(",", ";")).encode("utf-8-sig")),
        Door(partial(read, expect=["id"]), semicolons.encode("cp1252")),
        Door(partial(read, expect=["id"], decimal=","), semicolons.encode("utf-16")),
        Door(partial(read, header=False), b"63.0\t1e3\t?\n-9\t.5\t1\n"),
    ]


def training(scratch):
    """The training layer's messages and files."""
    import stored_training as stored  # the other targets do without torch

    from secagg.training import TrainingCollector, TrainingReply

    node = stored.node_a(scratch)
    assert node.require_approval  # so that no source from the fuzzer ever runs
    shutil.copytree(stored.FOLDER / "run", scratch / "run")
    state = min((stored.FOLDER / "states").iterdir())

    def check(request):
        return TrainingReply.from_bytes(node.check(request).to_bytes()).ok

    def collect(reply):
        collector = TrainingCollector(stored.request(1), None, cohort=["a"])
        with suppress(SecaggError):
            collector.add(reply)
            return bool(collector.finish())
        return False

    def load_state(data):
        (scratch / "states" / state.name).write_bytes(data)
        return succeeds(SecaggError, node._states.load, state.stem, "Tiny")

    def resume(data):
        (scratch / "run" / "checkpoint.bin").write_bytes(data)
        experiment = stored.experiment(scratch / "run")
        return succeeds(SecaggError, lambda: experiment.run(0, resume=True, progress=False))

    return [
        Door(check, stored.read("secure.request")),
        Door(check, stored.read("plain.request")),
        Door(collect, stored.read("plain.reply")),
        checksummed(load_state, state.read_bytes()),
        checksummed(resume, stored.read("run/checkpoint.bin")),
    ]


def studies(scratch):
    """The messages that a study's sites get: training requests of version 2, and later sums."""
    from training.test_messages import NEW_REQUEST, SUM

    def parse(kind, data):
        return succeeds(PeerError, kind.from_bytes, data)

    return [Door(partial(parse, type(valid)), valid.to_bytes()) for valid in (NEW_REQUEST, SUM)]


def parcels(scratch):
    """The fields of the runtime adapters' messages, and the messages of `secagg.jl`."""
    stored, config = BY_NAME["lom-threshold"], scratch / "site.json"
    settings = {"identity": str(V1 / "identities/a.identity"), "state": ".", "threshold": "2/3"}
    config.write_text(json.dumps(settings | {"roster": stored.session.roster_fingerprint}))
    site = SiteFolder.load(config)
    hello = reply_to(site, {"step": b"hello"})
    sent = {
        "version": b"1",
        "session": stored.read("session"),
        "tickets": json.dumps({"a": hello["ticket"].decode()}).encode(),
        "metrics": b'["loss"]',
        "step": b"answer",
        "ask": stored.read("a.signature-ask"),
    }
    shown = Shown(in_order={}, unordered={})
    bound = bound_model(sent, shown, b"")
    sent["request"] = stored.hub.open_round(1, like=1.0, model=bound).request

    def join(received):
        Arrival(site, received).join(shown, {})

    join(sent)
    hub_key = jl.Key.load(V1 / "jl-keys/0.key")
    first, second = ((V1 / f"jl-keys/{index}.message").read_bytes() for index in (1, 2))

    def receive(name, data):
        succeeds(PeerError, reply_to, site, sent | {name: data})
        return succeeds(PeerError, join, sent | {name: data})

    def greet(data):
        return not isinstance(member_from(hello | {"ticket": data}), NoReply)

    def configure(data):
        (scratch / "other.json").write_bytes(data)
        return succeeds(UsageError, SiteConfig.load, scratch / "other.json")

    def aggregate(message):
        return succeeds(PeerError, jl.aggregate, hub_key, ROUND, [first, message])

    more = {"sparse": {"corrupt": 0.1, "dropping": 0.2}, "clip": 8.0, "max_weight": 9}
    more |= {"identity": "~/key", "allow_plain": ["query"]}
    return [
        *(Door(partial(receive, name), sent[name]) for name in ("tickets", "metrics", "step")),
        Door(greet, hello["ticket"]),
        Door(configure, json.dumps(settings | more).encode()),
        Door(aggregate, second),
    ]


def sites(scratch):
    """What a `Server` sends a `Site`, and the reply."""
    federation, model = Federation(scratch), {"w": np.zeros(3), "parts": [(1.0, None)]}
    federation.server().round(model)
    hello, request = (federation.sent[index][1] for index in (0, len(federation.names)))
    site = federation.site("a")

    def handle(message):
        reply = site.handle(message, lambda model, config: (model, 1))
        return not isinstance(envelope.from_bytes(Kind.SITE_REPLY, reply), NoReply)

    def read(reply):
        return succeeds(PeerError, envelope.from_bytes, Kind.SITE_REPLY, reply)

    return [Door(handle, hello), Door(handle, request), Door(read, site.handle(hello, print))]


TARGETS = {
    each.__name__: each
    for each in (
        files,
        requests,
        messages,
        sized,
        patches,
        handshakes,
        proofs,
        tables,
        training,
        studies,
        parcels,
        sites,
    )
}
