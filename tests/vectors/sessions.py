"""Identities, terms and sessions."""

from dataclasses import replace
from typing import NamedTuple

from message_model import ABSENT, text, with_checksum

from .inputs import NAMES, NODE, party, session_of
from .schemes import MODULUS
from .vector_file import VectorFile, party_fields


class Listed(NamedTuple):
    """A roster's entry, whose keys need belong to nobody."""

    field: bytes


def options_of(session):
    fractions = {name: getattr(session, name) for name in ("threshold", "corrupt", "dropping")}
    return {
        "scheme": session.scheme,
        "min_nodes": session.min_nodes,
        **{name: None if it == ABSENT else it for name, it in fractions.items()},
        "colluders": session.colluders,
        "groups": session.groups,
        "handshake": session.version == 3,
        "aggregator": session.aggregator.name,
        "nodes": [node.name for node in session.nodes],
        "terms_fingerprint": session.terms_fingerprint,
        "roster_fingerprint": session.roster_fingerprint,
    }


def sessions():
    file, own = VectorFile("Identities, terms and sessions."), party(NAMES[NODE])
    fields = {"name": own.name, "fingerprint": own.public_identity[-32:]}
    keys = party_fields(own)
    file.step("an identity", "read identity", bytes=own.identity, intermediate=keys, fields=fields)
    file.step("a public identity", "read public identity", bytes=own.public_identity, fields=fields)

    plain = session_of("plain", 3)
    sparse = {"min_nodes": 8, "corrupt": (1, 10), "dropping": (1, 5)}
    for name, session in {
        "version 1": plain,
        "Joye-Libert": session_of("jl", 3, scheme="jl", modulus=MODULUS, threshold=(2, 3)),
        "lattice masks": session_of("lattice", 3, 2, scheme="lattice"),
        "groups": session_of("groups", 6, 2, colluders=1, groups=(0, 1, 0, 1, 1, 0)),
        "a sparse graph": session_of("sparse", 10, 2, **sparse),
        "a handshake": session_of("handshake", 3, 3, min_nodes=2),
    }.items():
        fields = options_of(session)
        with_digest = fields | {"fingerprint": session.digest}
        file.step(f"a session: {name}", "read session", bytes=session.message, fields=with_digest)
        if name in ("version 1", "groups", "a handshake"):
            file.step(f"terms: {name}", "read terms", bytes=session.terms, fields=fields)

    def bad(name, reason, message):
        file.step(name, "read session", bytes=message, refused=reason)

    def changed(**fields):
        return replace(plain, **fields).message

    body, (first, second, third) = plain.message[:-32], plain.nodes
    bad("a wrong checksum", "The checksum does not match.", body + bytes(32))
    bad("terms for a session", "The kind is 15, not 3.", plain.terms)
    bad("a session of version 4", "The version is unknown.", changed(version=4))
    bad("a session with a spare byte", "A byte is left over.", with_checksum(body + b"\0"))
    bad("a needless version 2", "Version 1 can hold this session.", changed(version=2))
    bad("a threshold of 1/3", "It is under 1/2.", changed(threshold=(1, 3)))
    bad("a threshold of 4/6", "It is not in lowest terms.", changed(threshold=(4, 6)))
    bad("a min_nodes of 1", "It is under 2.", changed(min_nodes=1))
    twin = third._replace(name=first.name)
    bad("a name twice", "Two nodes share a name.", changed(nodes=(first, second, twin)))
    twin = third._replace(exchange_key=first.exchange_key)
    bad("a key twice", "Two nodes share an X25519 key.", changed(nodes=(first, second, twin)))
    weak = Listed(text(third.name) + b"\1" + bytes(31) + third.public_keys[1])
    message = changed(version=3, nodes=(first, second, weak))
    bad("a key of small order", "Anybody could sign for the last node.", message)
    return file
