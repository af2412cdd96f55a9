"""Past a stated limit a request is refused at once, before memory is allocated."""

import resource
import struct
from pathlib import Path

import numpy as np
import pytest
from hard.children import succeeds
from stored_rounds import BY_NAME, identity

from secagg import PeerError, SecaggError, Session, UsageError
from secagg._base import limits as _limits
from secagg._codec.kinds import Kind
from secagg._codec.wire import blob, text, uint, with_checksum
from secagg._protocol.identity import sign

pytestmark = pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="needs Linux")

HEADROOM = 128 << 20
STORED = BY_NAME["lom"]


def under_a_memory_cap(function):
    def capped():
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + HEADROOM, used + HEADROOM))
        with pytest.raises(MemoryError):
            bytes(1 << 30)
        function()

    assert succeeds(capped)


def request(*shapes, name="w", tag="", cohort=b"\7", count=None):
    """A signed request for large float32 tensors, built field by field."""
    body = Kind.REQUEST.prefix() + bytes.fromhex(STORED.session.fingerprint) + uint(1, 8)
    body += bytes(32) + text(tag) + blob(cohort) + blob(b"") + uint(count or len(shapes), 4)
    for index, shape in enumerate(shapes):
        body += text(name + "x" * index) + bytes([2, len(shape)])
        body += struct.pack(f"<{len(shape)}Q", *shape)
    body += uint(0, 8) + struct.pack("<?BBd", True, 64, 31, 0) * len(shapes)
    return body + sign(identity("hub"), body)


LARGE = (5000,)
PAST_A_LIMIT = {
    "values": request((_limits.MAX_VALUES + 1,)),
    "values in all": request((_limits.MAX_VALUES,), LARGE),
    "values that wrap 64 bits": request((2**32, 2**32)),
    "an empty tensor's width": request((0, 2**63)),
    "dimensions": request((*LARGE, *[1] * 32)),
    "tensors": request(LARGE, count=_limits.MAX_TENSORS + 1),
    "four billion tensors": request(LARGE, count=2**32 - 1),
    "a tensor's name": request(LARGE, name="w" * (_limits.MAX_TENSOR_NAME_BYTES + 1)),
    "tag": request(LARGE, tag="t" * (_limits.MAX_NAME_BYTES + 1)),
    "nodes": request(LARGE, cohort=b"\xff" * (_limits.MAX_NODES // 8 + 1)),
}


@pytest.mark.parametrize("limit", PAST_A_LIMIT)
def test_a_node_refuses_a_request(limit, tmp_path):
    node = STORED.new_node("a", tmp_path)

    def join():
        with pytest.raises(PeerError, match=r"over the limit|at most"):
            node.join(PAST_A_LIMIT[limit])

    under_a_memory_cap(join)


def test_a_request_at_the_limits_is_read_without_its_memory(tmp_path):
    node = STORED.new_node("a", tmp_path)
    name, tag = "w" * _limits.MAX_TENSOR_NAME_BYTES, "t" * _limits.MAX_NAME_BYTES

    def join():
        joined = node.join(request((_limits.MAX_VALUES, *[1] * 31), name=name, tag=tag))
        assert joined.upload_size > 8 * 10**9
        with pytest.raises(UsageError, match="shape"):
            joined.protect({name: np.zeros(3, np.float32)})
        with pytest.raises(SecaggError, match="out of memory"):
            joined.precompute()
        assert not joined.spent

    under_a_memory_cap(join)


def nested(depth):
    return [nested(depth - 1)] if depth else 1.0


def cycle():
    values = []
    values.append(values)
    return values


@pytest.mark.parametrize(
    ("like", "reason"),
    [
        (lambda: np.broadcast_to(np.float32(0), (_limits.MAX_VALUES + 1,)), "values"),
        (lambda: [1.0] * (_limits.MAX_TENSORS + 1), "tensors"),
        (lambda: {"w" * (_limits.MAX_TENSOR_NAME_BYTES + 1): 1.0}, "name"),
        (lambda: nested(_limits.MAX_NESTING + 1), "nested"),
        (cycle, "nested"),
    ],
)
def test_the_aggregator_opens_no_such_round(like, reason):
    def open_round():
        with pytest.raises(UsageError, match=reason):
            STORED.hub.open_round(1, like=like())

    under_a_memory_cap(open_round)


@pytest.mark.parametrize("count", [_limits.MAX_NODES + 1, 2**32 - 1])
def test_a_session_of_too_many_nodes_is_refused(count):
    body = STORED.session.to_bytes()[:-32]
    roster = body.index(identity("a").public._fields())

    def load():
        with pytest.raises(PeerError, match="over the limit"):
            Session.from_bytes(with_checksum(body[: roster - 4] + uint(count, 4) + body[roster:]))

    under_a_memory_cap(load)
