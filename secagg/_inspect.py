"""What a file or message is, without any of its secrets. Nothing here is authenticated."""

import io
import math
import os
from dataclasses import asdict
from typing import BinaryIO

from ._aggregator.collector_state import CollectorState
from ._aggregator.handshake import SavedHandshake
from ._base.files import PathLike
from ._codec import wire
from ._codec.kinds import PROTOCOL_MARK, PROTOCOL_PREFIX_BYTES, Kind, expect
from ._node.node_file import NodeFile
from ._protocol.agreement import study_of
from ._protocol.handshake import REPLY_TO, HandshakeMessage, exchange_number
from ._protocol.header import HEADER_BYTES, Header
from ._protocol.identity import Identity, PublicIdentity
from ._protocol.proof import claim_of
from ._protocol.request import Request
from ._protocol.session import Session, Terms
from ._values.patch import Patch

Facts = dict[str, object]


def describe(path: PathLike) -> Facts:
    """Return JSON-ready facts, starting with "kind" and "format_version"."""
    return wire.load_stream(path, lambda file: _describe(file, path))


def describe_bytes(data: bytes) -> Facts:
    return _describe(io.BytesIO(data), None)


def _describe(file: BinaryIO, path: PathLike | None) -> Facts:
    start = file.read(HEADER_BYTES)
    kind, version = expect(start)
    facts: Facts = {"bytes": file.seek(0, os.SEEK_END)}
    file.seek(0)
    if kind == Kind.IDENTITY:
        facts = _party(Identity.from_bytes(file.read()).public)
    elif kind == Kind.PUBLIC_IDENTITY:
        facts = _party(PublicIdentity.from_bytes(file.read()))
    elif kind == Kind.SESSION:
        facts = _session(Session.from_bytes(file.read()))
    elif kind == Kind.TERMS:
        terms = Terms.from_bytes(file.read())
        facts = {"fingerprint": terms.fingerprint} | _terms(terms)
    elif kind == Kind.REQUEST:
        facts = _request(file.read())
    elif kind == Kind.COLLECTOR:
        state = CollectorState.read(file)
        facts = _request(state.request) | {"phase": state.phase.name.lower()}
        facts |= {phase.name.lower(): len(inbox) for phase, inbox in state.inboxes.items()}
    elif kind == Kind.NODE_FILE and path is not None:
        node = NodeFile.open(path)
        facts = _party(node.public) | {"uploads": node.round_count()}
        facts |= {"has_rules": node.rules is not None, "session": _session(node.session)}
    elif kind == Kind.PATCH:
        facts |= _patch(Patch(file))
    elif kind in (*REPLY_TO, *REPLY_TO.values()):
        facts = _handshake_message(file.read(), kind) | facts
    elif kind == Kind.HANDSHAKE:
        facts = _saved_handshake(SavedHandshake.read(file))
    elif start.startswith(PROTOCOL_MARK):
        header = Header.parse(memoryview(start))
        facts = {"node": header.node, "round": header.round, "request": header.digest.hex()} | facts
    return _labelled(kind.label, version, facts)


def _labelled(kind: str, version: int, facts: Facts) -> Facts:
    return {"kind": kind, "format_version": version, **facts}


def _party(party: PublicIdentity) -> Facts:
    return {"name": party.name, "fingerprint": party.fingerprint}


def _session(session: Session) -> Facts:
    fingerprints = {"fingerprint": session.fingerprint, "terms": session.terms_fingerprint}
    return fingerprints | _terms(session)


def _terms(session: Session | Terms) -> Facts:
    study = study_of(session)
    return {
        **({"study": study.title} if study else {}),
        "roster_fingerprint": session.roster_fingerprint,
        "scheme": session.scheme,
        "modulus_bits": session.modulus and session.modulus.bit_length(),
        "threshold": session.threshold,
        "min_nodes": session.min_nodes,
        "colluders": session.colluders,
        "groups": [list(group) for group in session.groups],
        "handshake": session.handshake,
        "sparse": session.sparse and asdict(session.sparse),
        "aggregator": _party(session.aggregator),
        "nodes": [_party(node) for node in session.nodes],
    }


def _request(data: bytes) -> Facts:
    request = Request.parse(data, None)
    return {
        "request": request.digest.hex(),
        "session": request.session_digest.hex(),
        "handshake": request.transcript.hex() or None,
        "round": request.round,
        "tag": request.tag,
        "cohort_size": len(request.cohort),
        "model": request.model_digest.hex() or None,
        "base": request.base_digest.hex() or None,
        "bits": request.layout.bits,
        "noise": request.layout.noise and asdict(request.layout.noise),
        "max_weight": request.layout.max_weight,
        "tensors": len(request.layout.encodings),
        "values": sum(math.prod(each.shape) for each in request.layout.encodings.values()),
    }


def _patch(patch: Patch) -> Facts:
    facts: Facts = {
        "base": patch.base_digest.hex() or None,
        "changed_tensors": len(patch.listed),
        "has_proof": patch.has_proof,
    }
    if patch.has_proof:
        request, counted = claim_of(patch)
        facts["unchecked_claim"] = {
            "round": request.round,
            "tag": request.tag,
            "nodes": len(counted),
            "request": request.digest.hex(),
            "session": request.session_digest.hex(),
        }
    return facts


def _handshake_message(data: bytes, kind: Kind) -> Facts:
    message = HandshakeMessage.parse(data, None, kind)
    facts: Facts = {
        "session": data[PROTOCOL_PREFIX_BYTES:][: wire.DIGEST_BYTES].hex(),
        "handshake_id": message.handshake_id.hex(),
        "exchange": exchange_number(kind),
    }
    if kind not in REPLY_TO:
        facts["node_position"] = message.sender  # in the session's list of nodes, from 0
    return facts


def _saved_handshake(saved: SavedHandshake) -> Facts:
    return {
        "session": saved.session_digest.hex(),
        "handshake_id": saved.id.hex(),
        "is_complete": saved.exchanges_done == len(REPLY_TO),
        "exchanges_done": saved.exchanges_done,
        "invited": saved.invited,
        "answers": saved.replies,
    }
