"""Whatever the network does to a message, it is refused, and the round can still finish."""

import numpy as np
import pytest
from stored_rounds import BY_NAME, MODEL, ROUND, TAG, WHOLE_ROUNDS, identity

from secagg import PeerError, UsageError
from secagg._native.base import lib

each_round = pytest.mark.parametrize("stored", WHOLE_ROUNDS, ids=lambda stored: stored.name)


def flipped(message, bit):
    damaged = bytearray(message)
    damaged[bit // 8] ^= 1 << bit % 8
    return damaged


@pytest.fixture(params=[7, pytest.param(1, marks=pytest.mark.long)], ids=["some", "all"])
def damaged_forms(request):
    """Flipped bits, cuts and added bytes. A stride of 7 bits still flips one in every byte."""
    stride = request.param

    def forms(message):
        for bit in range(0, 8 * len(message), stride):
            yield flipped(message, bit)
        for at in range(0, len(message), stride):
            yield message[:at]
            yield message[:at] + b"\0" + message[at:]
        yield message + b"\0"
        yield message * 2

    return forms


def refuses(receive, messages):
    message = None
    for message in messages:
        with pytest.raises(PeerError):
            receive(message)
    assert message is not None


@pytest.mark.parametrize(
    "stored", [BY_NAME["lom-threshold"], BY_NAME["jl"]], ids=lambda stored: stored.name
)
def test_damaged_uploads_and_replies(stored, damaged_forms):
    for phase, _, reply in stored.phases:
        collector = stored.collector(phase)
        refuses(collector.add, damaged_forms(stored.read(f"b.{reply}")))
        assert "b" in collector.pending
        stored.check(stored.finish(collector, phase))


def test_damaged_requests_and_asks(tmp_path, damaged_forms):
    stored = BY_NAME["lom-threshold"]
    node = stored.node_a("uploaded", tmp_path / "a")
    refuses(lambda request: node.join(request, model=MODEL), damaged_forms(stored.read("request")))
    collector = stored.collector("uploads")
    for _, ask, reply in stored.phases:
        if ask:
            refuses(node.answer, damaged_forms(stored.read(f"a.{ask}")))
            collector.add(node.answer(stored.read(f"a.{ask}")))
        for name in stored.survivors[1:]:
            collector.add(stored.read(f"{name}.{reply}"))
        collector.follow_ups()
    stored.check(collector.finish())


def test_damaged_identities_and_sessions(damaged_forms):
    for original in (identity("a"), identity("a").public, BY_NAME["lom"].session):
        refuses(original.from_bytes, damaged_forms(original.to_bytes()))


def test_chunks_of_a_long_upload_cannot_trade_places(tmp_path):
    stored, size = BY_NAME["lom"], lib.SECAGG_CHUNK_BYTES
    values = np.ones(3 * size // 8, np.float32)
    collector = stored.hub.open_round(1, like=values)
    nodes = [stored.new_node(name, tmp_path) for name in "abc"]
    uploads = [node.join(collector.request).protect(values) for node in nodes]
    body, tags = uploads[0][:-64], uploads[0][-64:]

    def swapped(data, unit):
        return data[:unit] + data[2 * unit : 3 * unit] + data[unit : 2 * unit] + data[3 * unit :]

    forms = [swapped(body, size) + swapped(tags, 16), body[: 3 * size] + tags[:48]]
    forms += [flipped(uploads[0], 8 * size * chunk + 2000) for chunk in range(4)]
    refuses(collector.add, forms)
    for upload in uploads:
        collector.add(upload)
    assert (collector.finish().mean == 1).all()


def all_messages(stored):
    names = [path.name for path in stored.folder.iterdir()]
    return {name: stored.read(name) for name in names if not name.endswith(".node")}


@each_round
def test_a_collector_takes_only_what_it_waits_for(stored):
    """Replays from other sessions, messages of the wrong kind, and replies ahead of their ask."""
    foreign = [all_messages(other) for other in WHOLE_ROUNDS if other is not stored]
    for index, (phase, _, _) in enumerate(stored.phases):
        collector = stored.collector(phase)
        due = tuple(reply for _, _, reply in stored.phases[: index + 1])
        own = all_messages(stored)
        refuses(collector.add, (own[name] for name in own if not name.endswith(due)))
        refuses(collector.add, (message for other in foreign for message in other.values()))
        for reply in due:
            assert collector.add(own[f"a.{reply}"]) == "a"  # a duplicate, which counts once
        stored.check(stored.finish(collector, phase))


@each_round
def test_two_nodes_messages_cannot_be_spliced(stored):
    for phase, _, reply in stored.phases:
        collector = stored.collector(phase)
        one, two = (stored.read(f"{name}.{reply}") for name in "bc")
        splices = {one[:cut] + two[cut:] for cut in range(len(one))}
        refuses(collector.add, splices - {one, two})
        stored.check(stored.finish(collector, phase))


@each_round
def test_a_replay_from_an_earlier_opening_is_refused(stored):
    for number in (ROUND, ROUND + 1):
        collector = stored.hub.open_round(
            number, tag=TAG, like=stored.update(0), aux_like={"loss": 0.0}, model=MODEL
        )
        refuses(collector.add, (stored.read(f"a.{reply}") for _, _, reply in stored.phases))


@each_round
def test_a_node_takes_only_what_is_due_to_it(stored, tmp_path):
    node = stored.node_a("uploaded", tmp_path / "a")
    for other in WHOLE_ROUNDS:
        messages = all_messages(other)
        if other is stored:
            messages.pop("a.signature-ask", None)
        refuses(node.answer, messages.values())
    with pytest.raises(UsageError, match="already protected"):
        stored.protect(node, stored.read("request"))
