"""The rounds in fixtures/: what went into them, and access to their files and messages."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import ml_dtypes
import numpy as np

from secagg import Aggregator, Collector, Identity, Node, Session, SparseGraph

V1 = Path(__file__).parent / "fixtures" / "v1"
V2 = V1.with_name("v2")
NAMES = "abcdefghij"
ROUND, TAG = 7, "étape"
MODEL = {"w": np.arange(6, dtype=np.float32).reshape(2, 3), "code": b"plan"}
# Each phase's name, what the aggregator sends in it, and what comes back.
PHASES = (
    ("uploads", None, "upload"),
    ("signatures", "signature-ask", "signature-reply"),
    ("shares", "shares-ask", "shares-reply"),
)


def small(level):
    return {"w": np.array([level, -level / 4], np.float32), "steps": np.array(6 * level, np.int64)}


def every_dtype(level):
    numbers = ["f2", ml_dtypes.bfloat16, "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"]
    return {
        "numbers": [np.full((1, 2), 6 * level).astype(dtype) for dtype in numbers],
        "rest": (np.array([True, False]), np.zeros((0, 3), np.float32), float(level)),
    }


def every_width(level):
    ramp = np.arange(4097, dtype=np.float32) / 8192 - 0.25
    return {"narrow": ramp * level, "wide": ramp * -level, **small(level)}


def sized_base():
    ramp = np.arange(257, dtype=np.float32) / 256
    return {"known": ramp, "new": -ramp, "small": np.float32([0.5, -3]), "tied": ramp}


def sized_update(level):
    return {name: values * np.float32(1 + level / 8) for name, values in sized_base().items()}


def identity(name):
    return Identity.load(V1 / "identities" / f"{name}.identity")


@dataclass
class StoredRound:
    """Node i, counted from 1, has weight i and the values `update(i)`, which are linear in i."""

    name: str
    size: int
    policy: dict
    update: object = small
    terms: dict = field(default_factory=dict)
    dropped: str = ""
    whole: bool = True  # else only the first collector is stored, to keep the files small

    @property
    def folder(self):
        return V1 / self.name

    @property
    def survivors(self):
        return [name for name in NAMES[: self.size] if name not in self.dropped]

    @property
    def phases(self):
        return PHASES if self.dropped else PHASES[:1]

    @cached_property
    def session(self):
        return Session.load(self.folder / "session")

    @cached_property
    def hub(self):
        return Aggregator(self.session, identity("hub"))

    def read(self, name):
        return (self.folder / name).read_bytes()

    def collector(self, phase):
        """In each phase's file, only the message of node "a" has arrived."""
        return Collector.load(self.folder / f"{phase}.collector", self.hub)

    def node_a(self, stage, path):
        """A copy of node "a" as it was when it had "uploaded" or "signed"."""
        path.write_bytes(self.read(f"{stage}.node"))
        return Node.open(path)

    def new_node(self, name, folder):
        return Node.create(folder / f"{name}.node", self.session, identity(name))

    def protect(self, node, request):
        level = NAMES.index(node.name) + 1
        joined = node.join(request, model=MODEL)
        return joined.protect(self.update(level), weight=level, aux={"loss": float(level)})

    def finish(self, collector, phase):
        """Take a collector from `phase` to the result, with the stored messages."""
        start = [name for name, _, _ in self.phases].index(phase)
        for _, _, reply in self.phases[start:]:
            for name in collector.pending:
                if name in self.survivors:
                    collector.add(self.read(f"{name}.{reply}"))
            collector.follow_ups()
        return collector.finish()

    def check(self, result):
        levels = np.array([NAMES.index(name) + 1 for name in self.survivors])
        assert result.nodes == tuple(self.survivors)
        assert result.total_weight == levels.sum()
        assert result.aux == {"loss": levels.mean()}
        _assert_close(result.mean, self.update(float((levels**2).sum() / levels.sum())))


def _assert_close(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, dict):
        assert list(found) == list(expected)
        found, expected = list(found.values()), list(expected.values())
    if isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            _assert_close(*pair)
    else:
        found, expected = np.asarray(found), np.asarray(expected)
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        np.testing.assert_allclose(found.astype(float), expected.astype(float), atol=1e-6)


_CLIPPED = {"clip": {"narrow": 0.6}, "max_weight": 3}
# The sizes and dropouts make each integer's mean, 6 * sum(i^2) / sum(i), a whole number.
ROUNDS = [
    StoredRound("lom", 3, {}, every_dtype),
    StoredRound("lom-threshold", 5, {"threshold": 2 / 3}, dropped="e"),
    StoredRound("jl", 3, {"scheme": "jl"}),
    StoredRound("jl-threshold", 4, {"scheme": "jl", "threshold": 0.5}, dropped="d"),
    StoredRound("sparse", 10, {"sparse": SparseGraph(corrupt=0.1, dropping=0.1)}, dropped="j"),
    StoredRound("lom-large", 2, {"min_nodes": 2}, every_width, _CLIPPED, whole=False),
    StoredRound(
        "jl-large", 2, {"min_nodes": 2, "scheme": "jl"}, every_width, _CLIPPED, whole=False
    ),
]
WHOLE_ROUNDS = [stored for stored in ROUNDS if stored.whole]
BY_NAME = {stored.name: stored for stored in ROUNDS}
