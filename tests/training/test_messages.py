import json
import random
import struct

import pytest
import torch
from digits_plan import same

from secagg import PeerError
from secagg.training import DifferentialPrivacy, TrainingArgs, TrainingReply, TrainingRequest
from secagg.training._container import pack, unpack
from secagg.training._messages import Upload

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
MESSAGES = [
    (TrainingRequest, REQUEST.to_bytes(), 3),
    (TrainingReply, REPLY.to_bytes(), 1),
    (Upload, Upload(TENSORS, 2).sealed(None), 2),
]
each_message = pytest.mark.parametrize(
    ("kind", "message", "blobs"), MESSAGES, ids=["request", "reply", "upload"]
)


def test_messages_come_back_as_they_went():
    request = TrainingRequest.from_bytes(memoryview(REQUEST.to_bytes()))
    assert request.to_bytes() == REQUEST.to_bytes()
    assert same(request.parameters, TENSORS)
    assert (request.args, request.secagg) == (REQUEST.args, b"abc")
    assert TrainingReply.from_bytes(REPLY.to_bytes()) == REPLY


@each_message
def test_cut_padded_and_newer_messages_are_refused(kind, message, blobs):
    for bad in [message + b"\0", *(message[:size] for size in range(len(message))), None, "text"]:
        with pytest.raises(PeerError):
            kind.from_bytes(bad)
    with pytest.raises(PeerError, match="version is 2"):
        kind.from_bytes(message[:8] + b"\2" + message[9:])


@each_message
def test_damage_raises_only_the_peers_error(kind, message, blobs):
    rng, candidates = random.Random(0), []
    for _ in range(1500):
        damaged = bytearray(message)
        damaged[rng.randrange(len(message))] = rng.randrange(256)
        candidates.append(damaged)
    fields, parts = unpack(message[:8], message, blobs)
    for key in fields:
        for value in (None, -1, 10**400, "\ud800", [], {}, {"privacy": 1}, True):
            candidates.append(pack(message[:8], {**fields, key: value}, *parts))
    refused = 0
    for candidate in candidates:
        try:
            kind.from_bytes(candidate)
        except PeerError:
            refused += 1
    assert refused > len(candidates) / 2


def test_claimed_sizes_and_depths_are_refused():
    message = REQUEST.to_bytes()
    fields, (parameters, aux, secagg) = unpack(message[:8], message, 3)
    header = json.dumps({"x": {"dtype": "F32", "shape": [2**40], "data_offsets": [0, 2**42]}})
    giant = struct.pack("<Q", len(header)) + header.encode()
    deep = {"x": json.loads("[" * 100 + "]" * 100)}
    for bad in (
        message[:9] + struct.pack("<Q", 2**63) + message[17:],
        message[:9] + struct.pack("<Q", 10**6) + b"[" * 10**6 + bytes(24),
        pack(message[:8], fields, giant, aux, secagg),
        pack(message[:8], {**fields, "model_args": deep}, parameters, aux, secagg),
    ):
        with pytest.raises(PeerError):
            TrainingRequest.from_bytes(bad)


def test_a_node_answers_bad_bytes_with_a_failure_reply(sites):
    reply = sites().a.run(b"junk")
    assert (reply.outcome, reply.step) == ("failed", "read_request")
