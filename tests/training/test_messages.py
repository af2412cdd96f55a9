import json
import math
import random
import struct
from dataclasses import replace

import pytest
import stored_training
import torch
from digits_plan import same

from secagg import PeerError
from secagg._codec.container import pack, unpack
from secagg._codec.kinds import Kind
from secagg.training import (
    DifferentialPrivacy,
    TrainingArgs,
    TrainingCollector,
    TrainingReply,
    TrainingRequest,
)
from secagg.training._wire.messages import SumRequest, Upload
from secagg.training._wire.packing import Packing

TENSORS = {
    "half": torch.ones(2, 3, dtype=torch.bfloat16).T,
    "count": torch.tensor(3),
    "empty": torch.ones(0, 3),
}
PRIVACY = DifferentialPrivacy(noise_multiplier=1, max_grad_norm=1)
REQUEST = TrainingRequest(
    round=3,
    plan="P",
    source="é",
    parameters=TENSORS,
    aux={"x": torch.ones(1)},
    model_args={"sizes": (1, 2)},
    args=TrainingArgs(epochs=2, privacy=PRIVACY),
    state_id="s",
    secagg=b"abc",
)
REPLY = TrainingReply(node="a", round=3, state_id="s", wall_seconds=1.5, upload=b"abc")
NEW_REQUEST = replace(
    REQUEST, report=True, states={"a": "s"}, packing=Packing(mode="sized", bundled=("half",))
)
NEW_REPLY = replace(REPLY, epsilon=math.inf, rows=7)
SUM = SumRequest(
    round=3,
    after="0" * 64,
    function="f",
    tag="t",
    weighted=True,
    like={"x": ("float32", (2,))},
    packing=Packing(),
    send=TENSORS,
)
MESSAGES = {
    "request": (TrainingRequest, REQUEST.to_bytes(), Kind.TRAINING_REQUEST),
    "new request": (TrainingRequest, NEW_REQUEST.to_bytes(), Kind.TRAINING_REQUEST),
    "reply": (TrainingReply, REPLY.to_bytes(), Kind.TRAINING_REPLY),
    "new reply": (TrainingReply, NEW_REPLY.to_bytes(), Kind.TRAINING_REPLY),
    "upload": (Upload, Upload(TENSORS, 2).to_bytes(), Kind.TRAINING_UPLOAD),
    "sum": (SumRequest, SUM.to_bytes(), Kind.SUM_REQUEST),
}
each_message = pytest.mark.parametrize(("kind", "message", "mark"), MESSAGES.values(), ids=MESSAGES)


def test_messages_come_back_as_they_went():
    request = TrainingRequest.from_bytes(memoryview(REQUEST.to_bytes()))
    assert request.to_bytes() == REQUEST.to_bytes()
    assert same(request.parameters, TENSORS)
    assert (request.args, request.secagg) == (REQUEST.args, b"abc")
    assert TrainingReply.from_bytes(REPLY.to_bytes()) == REPLY
    assert TrainingReply.from_bytes(NEW_REPLY.to_bytes()) == NEW_REPLY
    assert TrainingRequest.from_bytes(NEW_REQUEST.to_bytes()).packing == NEW_REQUEST.packing


def test_only_what_is_new_needs_a_new_version(sites):
    versions = {name: message[8] for name, (_, message, _) in MESSAGES.items()}
    assert versions == {
        "request": 1,
        "new request": 2,
        "reply": 1,
        "new reply": 2,
        "upload": 1,
        "sum": 2,
    }
    collector = TrainingCollector(stored_training.request(1), None, cohort=["a"])
    assert collector.pending_messages()["a"] == stored_training.read("plain.request")
    federation = sites()
    ids = federation.round(federation.request()).state_ids
    request = federation.open(federation.request(2), state_ids=ids).pending_messages()["a"]
    assert request[8] == federation.a.handle(request)[8] == 1


@each_message
def test_cut_padded_and_newer_messages_are_refused(kind, message, mark):
    for bad in [message + b"\0", *(message[:size] for size in range(len(message))), None, "text"]:
        with pytest.raises(PeerError):
            kind.from_bytes(bad)
    with pytest.raises(PeerError, match=r"release 0\.4"):
        kind.from_bytes(message[:8] + b"\4" + message[9:])


@each_message
def test_damage_raises_only_the_peers_error(kind, message, mark):
    rng, candidates = random.Random(0), []
    for _ in range(500):
        damaged = bytearray(message)
        damaged[rng.randrange(len(message))] = rng.randrange(256)
        candidates.append(damaged)
    fields, parts = unpack(mark, message)
    for key in fields:
        for value in (None, -1, 10**400, "\ud800", [], {}, {"privacy": 1}, True):
            candidates.append(pack(mark, {**fields, key: value}, *parts))
    refused = 0
    for candidate in candidates:
        try:
            kind.from_bytes(candidate)
        except PeerError:
            refused += 1
    assert refused > len(candidates) / 2


def test_claimed_sizes_and_depths_are_refused():
    message = REQUEST.to_bytes()
    fields, (parameters, aux, secagg) = unpack(Kind.TRAINING_REQUEST, message)
    header = json.dumps({"x": {"dtype": "F32", "shape": [2**40], "data_offsets": [0, 2**42]}})
    giant = struct.pack("<Q", len(header)) + header.encode()
    deep = {"x": json.loads("[" * 100 + "]" * 100)}
    for bad in (
        message[:9] + struct.pack("<Q", 2**63) + message[17:],
        message[:9] + struct.pack("<Q", 10**6) + b"[" * 10**6 + bytes(24),
        pack(Kind.TRAINING_REQUEST, fields, giant, aux, secagg),
        pack(Kind.TRAINING_REQUEST, {**fields, "model_args": deep}, parameters, aux, secagg),
    ):
        with pytest.raises(PeerError):
            TrainingRequest.from_bytes(bad)


def test_a_node_answers_bad_bytes_with_a_failure_reply(sites):
    reply = sites().a.run(b"junk")
    assert (reply.outcome, reply.step) == ("failed", "read_request")
