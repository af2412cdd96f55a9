"""What a file or message is, without any of its secrets. Nothing here is authenticated."""

from dataclasses import asdict

from ._aggregator.collector_state import CollectorState
from ._base.files import PathLike
from ._codec import wire
from ._codec.kinds import Kind, expect
from ._node.node_file import NodeFile
from ._protocol.header import Header
from ._protocol.identity import Identity, PublicIdentity
from ._protocol.request import Request
from ._protocol.session import Session

Facts = dict[str, object]
_SQLITE_MAGIC = b"SQLite format 3\0"


def describe(path: PathLike) -> Facts:
    """Return JSON-ready facts, starting with "kind" and "format_version"."""

    def parse(data: bytes) -> Facts:
        if not data.startswith(_SQLITE_MAGIC):
            return describe_bytes(data)
        file = NodeFile.open(path)
        facts = _party(file.identity.public) | {"uploads": file.round_count()}
        return _labelled("node file", expect(data)[1], facts | {"session": _session(file.session)})

    return wire.load(path, parse)


def describe_bytes(data: bytes) -> Facts:
    kind, version = expect(data)
    if kind == Kind.IDENTITY:
        facts = _party(Identity.from_bytes(data).public)
    elif kind == Kind.PUBLIC_IDENTITY:
        facts = _party(PublicIdentity.from_bytes(data))
    elif kind == Kind.SESSION:
        facts = _session(Session.from_bytes(data))
    elif kind == Kind.REQUEST:
        facts = _request(data)
    elif kind == Kind.COLLECTOR:
        state = CollectorState.parse(data)
        uploads, signatures, shares = (len(inbox.contents) for inbox in state.inboxes)
        facts = _request(state.request) | {"phase": state.phase.name.lower()}
        facts |= {"uploads": uploads, "signatures": signatures, "shares": shares}
    else:
        header = Header.parse(memoryview(data))
        facts = {"node": header.node, "round": header.round, "request": header.digest.hex()}
        facts["bytes"] = len(data)
    return _labelled(kind.label, version, facts)


def _labelled(kind: str, version: int, facts: Facts) -> Facts:
    return {"kind": kind, "format_version": version, **facts}


def _party(party: PublicIdentity) -> Facts:
    return {"name": party.name, "fingerprint": party.fingerprint}


def _session(session: Session) -> Facts:
    return {
        "fingerprint": session.fingerprint,
        "roster_fingerprint": session.roster_fingerprint,
        "scheme": session.scheme,
        "modulus_bits": session.modulus and session.modulus.bit_length(),
        "threshold": session.threshold,
        "min_nodes": session.min_nodes,
        "sparse": session.sparse and asdict(session.sparse),
        "aggregator": _party(session.aggregator),
        "nodes": [_party(node) for node in session.nodes],
    }


def _request(data: bytes) -> Facts:
    request = Request.parse(data, None)
    return {
        "request": request.digest.hex(),
        "session": request.session_digest.hex(),
        "round": request.round,
        "tag": request.tag,
        "cohort_size": len(request.cohort),
        "model": request.model_digest.hex() or None,
        "max_weight": request.layout.max_weight,
        "tensors": len(request.layout.encodings),
        "values": sum(each._run.count for each in request.layout.encodings.values()),
    }
