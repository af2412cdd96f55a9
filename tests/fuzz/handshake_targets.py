"""Fuzz targets for the handshake and for checked sums. They start from the stored run."""

import json
import sqlite3
import warnings
from contextlib import closing, suppress
from functools import partial

import numpy as np
import stored_run
from blake3 import blake3
from fuzz.doors import CHECKSUM_BYTES, SIGNATURE_BYTES, Door, checksummed, succeeds
from stored_rounds import V1, identity
from stored_run import FOLDER, MEMBERS, STEPS, ask_for, node_file, read

from secagg import (
    Aggregator,
    Collector,
    Handshake,
    Node,
    Noise,
    PeerError,
    SecaggError,
    Session,
    StorageError,
    Terms,
    UsageError,
    _inspect,
    apply_patch,
    drive,
)
from secagg._aggregator.collector import patch_without_aux
from secagg._codec import wire
from secagg._node.site_folder import SiteFolder
from secagg._parties.coordinator import member_from
from secagg._parties.site_steps import reply_to
from secagg._parties.steps import NoReply
from secagg._protocol.handshake import OFFER_BYTES, SEALED_BYTES, transcript_of
from secagg._protocol.header import Header
from secagg._protocol.identity import sign
from secagg._protocol.keys import RoundKeys
from secagg._protocol.roster import AGGREGATOR
from secagg._values.patch import Patch

CONTENT = slice(76, -SIGNATURE_BYTES)  # of a handshake's message


def signed_by(name, body):
    return body + sign(identity(name), body)


def signed(name, enter, valid):
    return Door(lambda body: enter(signed_by(name, body)), valid[:-SIGNATURE_BYTES])


def inspect(data):
    with suppress(PeerError):
        _inspect.describe_bytes(data)


def stored_hub():
    return Aggregator(Session.load(FOLDER / "session"), identity("hub"))


def handshake_after(steps, hub):
    handshake = Handshake.load(FOLDER / "started.handshake", hub)
    for _, kind in STEPS[:steps]:
        for name in MEMBERS:
            handshake.add(read(f"{name}.{kind}"))
        handshake.follow_ups()
    return handshake


def handshakes(scratch):
    """A handshake's messages and files, and the parcels that carry it."""
    return [
        *ask_doors(scratch),
        *reply_doors(scratch),
        *node_file_doors(scratch),
        *agreement_doors(),
        *parcel_doors(scratch),
    ]


def ask_doors(scratch):
    """What the aggregator signs, and what another member signs inside that."""

    def answer(stage, ask):
        inspect(ask)
        path = node_file("a", stage, scratch)
        before = path.read_bytes()
        if succeeds(PeerError, Node.open(path).answer, ask):
            return True
        assert path.read_bytes() == before
        return False

    def with_last(stage, valid, size, last):
        return answer(stage, signed_by("hub", valid[: -SIGNATURE_BYTES - size] + last))

    def with_ciphertext_of_e(ciphertext):
        route = wire.uint(4, 4) + wire.uint(0, 4)
        info = b"SECAGG\3\27" + transcript_of(read("seal-ask")[CONTENT]) + route
        sealed = signed_by("e", info + ciphertext).removeprefix(info)
        return with_last("sealed", read("a.open-ask"), SEALED_BYTES, sealed)

    with_offer_of_e = partial(with_last, "offered", read("seal-ask"), OFFER_BYTES)
    return [
        signed("hub", partial(answer, "offered"), read("offer-ask")),
        signed("hub", partial(answer, "offered"), read("seal-ask")),
        signed("hub", partial(answer, "sealed"), read("a.open-ask")),
        signed("e", with_offer_of_e, read("e.offer")),
        Door(with_ciphertext_of_e, read("a.open-ask")[CONTENT][-SEALED_BYTES:-SIGNATURE_BYTES]),
    ]


def reply_doors(scratch):
    """What a node signs, and the aggregator's file."""
    hub, path = stored_hub(), scratch / "handshake"

    def go_on(handshake, first_step):
        for _, kind in STEPS[first_step:]:
            for name in handshake.pending_messages():
                if name in MEMBERS:
                    handshake.add(read(f"{name}.{kind}"))
            handshake.follow_ups()
        handshake.finish()

    def add(step, reply):
        inspect(reply)
        handshake = handshake_after(step, hub)
        if not succeeds(PeerError, handshake.add, reply):
            assert handshake.pending == tuple(MEMBERS)
            return False
        return succeeds(SecaggError, go_on, handshake, step)

    def resume(step, data):
        inspect(data)
        path.write_bytes(data)
        try:
            handshake = Handshake.load(path, hub)
        except StorageError:
            return False
        return succeeds(SecaggError, go_on, handshake, step)

    return [
        *(signed("c", partial(add, i), read(f"c.{kind}")) for i, (_, kind) in enumerate(STEPS)),
        checksummed(partial(resume, 0), read("started.handshake")),
        checksummed(partial(resume, 1), read("sealing.handshake")),
    ]


def node_file_doors(scratch):
    """The file as a whole, and each field of its keys, which a change to the file seldom hits."""
    base = stored_run.base()

    def use(path):
        with suppress(SecaggError):
            _inspect.describe(path)
            node = Node.open(path)
            for kind, _ in STEPS:
                with suppress(PeerError):  # A node that has opened refuses the seal ask.
                    node.answer(ask_for("a", kind))
            node.join(read("fixed.request")).protect(np.zeros(2))
            return bool(node.verify(read("patch"), base=base))
        return False

    def with_file(data):
        (scratch / "whole").write_bytes(data)
        return use(scratch / "whole")

    def run_on(stage, statement, *values):
        path = node_file("a", stage, scratch)
        with closing(sqlite3.connect(path, isolation_level=None)) as database:
            return path, database.execute(statement, values).fetchone()

    def with_field(stage, column, value):
        path, _ = run_on(stage, f"UPDATE handshakes SET {column} = ?", value)
        is_accepted = use(path)
        return is_accepted or stage == "offered"  # It seals anew, so the stored run cannot go on.

    doors = [Door(with_file, node_file("a", "sealed", scratch).read_bytes())]
    for stage, columns in (
        ("offered", ["private"]),
        ("sealed", ["private", "transcript", "members", "drawn"]),
        ("signed", ["members", "pair_secrets", "group_key"]),
    ):
        for column in columns:
            _, (value,) = run_on(stage, f"SELECT {column} FROM handshakes")
            doors.append(Door(partial(with_field, stage, column), value))
    return doors


def agreement_doors():
    def parse(kind, data):
        inspect(data)
        with suppress(PeerError):
            assert kind.from_bytes(data).to_bytes() == data
            return True
        return False

    return [
        checksummed(partial(parse, Session), read("session")),
        checksummed(partial(parse, Terms), read("terms")),
    ]


def parcel_doors(scratch):
    settings = {"version": 2, "identity": str(V1 / "identities/a.identity"), "state": "site"}
    (scratch / "site.json").write_text(json.dumps(settings))
    site = SiteFolder.load(scratch / "site.json")
    site.accept(Terms.load(FOLDER / "terms"))
    site = SiteFolder.load(scratch / "site.json")
    hello = reply_to(site, {"step": b"hello"})
    tickets = json.dumps({"a": hello["ticket"].decode()}).encode()
    sent = {"version": b"3", "tickets": tickets, "session": read("session")}
    sent["ask"] = read("offer-ask")

    def receive(step, name, data):
        return succeeds(PeerError, reply_to, site, sent | {"step": step, name: data})

    def greet(days):
        return not isinstance(member_from(hello | {"max_key_days": days}), NoReply)

    return [
        Door(partial(receive, b"handshake", "tickets"), tickets),
        checksummed(partial(receive, b"handshake", "session"), sent["session"]),
        signed("hub", partial(receive, b"handshake", "ask"), sent["ask"]),
        Door(partial(receive, b"end", "tickets"), tickets),
        Door(greet, hello["max_key_days"]),
    ]


def proofs(scratch):
    """Patches for `Node.verify`, of which no changed one may pass, and what leads up to them."""
    hub, base, nodes = stored_hub(), stored_run.base(), {}
    for name in MEMBERS:
        nodes[name] = Node.open(node_file(name, "sealed", scratch))
        nodes[name].answer(read(f"{name}.open-ask"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # advice on the rounds' made-up values
        stored = Collector.load(FOLDER / "second-sum.collector", hub, base=base)
        stored.finish(partial=True)
        # An aggregator may withhold the second sum or the aux vars, and the result then says so.
        honest = {stored.patch(), patch_without_aux(stored)}
        for name in stored.pending:
            stored.add(read(f"{name}.second-reply"))
        stored.finish()
        honest.add(patch_without_aux(stored))
        small = {"small": base["small"]}
        valid = [
            (read("patch"), base),
            *((each, small) for each in more_patches(hub, nodes, small)),
        ]
    honest.update(patch for patch, _ in valid)

    def verify(base, body):
        patch = body + blake3(body).digest()
        inspect(patch)
        succeeds(PeerError, partial(apply_patch, patch, base=base))
        is_accepted = succeeds(PeerError, partial(nodes["c"].verify, patch, base=base))
        assert patch in honest or not is_accepted
        return is_accepted

    def verify_with_proof(patch, base, proof):
        """The list gets the proof's new size."""
        start = patch[: -CHECKSUM_BYTES - len(Patch(patch).proof())]
        list_end = 12 + int.from_bytes(start[8:12], "little")
        size = wire.uint(len(proof), 8)
        return verify(base, start[: list_end - 8] + size + start[list_end:] + proof)

    def verify_with_request(request):
        rest = bytes(Patch(read("patch")).proof()).removeprefix(wire.blob(read("request")))
        return verify_with_proof(read("patch"), base, wire.blob(request) + rest)

    doors = [signed("hub", verify_with_request, read("request"))]
    for patch, start in valid:
        doors.append(Door(partial(verify, start), patch[:-CHECKSUM_BYTES]))
        doors.append(Door(partial(verify_with_proof, patch, start), bytes(Patch(patch).proof())))
    return doors + round_doors(scratch, hub)


def more_patches(hub, nodes, model):
    """Of a round in fixed words and of a noisy one. Neither has aux vars."""
    handshake_after(len(STEPS), hub).finish()
    for number, options in enumerate([{}, {"noise": Noise(1.0, 1.0), "base": model}], start=3):
        collector = hub.open_round(number, like=model, **options)
        for node in nodes.values():
            collector.add(node.join(collector.request, base=options.get("base")).protect(model))
        drive(collector, lambda asks: ((name, nodes[name].answer(asks[name])) for name in asks))
        yield collector.patch()


def round_doors(scratch, hub):
    """Requests of format 3, and the second sum's ask with the first sum's head."""
    base, ask = stored_run.base(), memoryview(read("a.second-ask"))
    header = Header.parse(ask)
    hub_keys = RoundKeys(hub.session, identity("hub"), AGGREGATOR, header.digest)
    own_keys = RoundKeys(hub.session, identity("a"), 0, header.digest)
    valid = header.unseal(own_keys, AGGREGATOR, ask)

    def join(start, request):
        inspect(request)
        node = Node.open(node_file("a", "signed", scratch))
        # The second error is for a request that now names a model, or a base where it had none.
        return succeeds((PeerError, UsageError), partial(node.join, request, base=start))

    def answer(content):
        node = Node.open(node_file("a", "signed", scratch))
        own = {"values": stored_run.update("a"), "aux": stored_run.aux("a"), "base": base}
        try:
            reply = node.answer(header.seal(hub_keys, 0, content), **own)
        except PeerError:
            return False
        # Its keys derive from the nodes, tensors and ranges, so it counts only if those are true.
        return bool(Collector.load(FOLDER / "second-sum.collector", hub, base=base).add(reply))

    return [
        signed("hub", partial(join, base), read("request")),
        signed("hub", partial(join, None), read("fixed.request")),
        Door(answer, valid),
    ]
