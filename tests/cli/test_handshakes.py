"""Terms with a handshake, and its three exchanges, with the commands alone."""

from pathlib import Path

import cryptography

from secagg import PublicIdentity, Session, Terms

ROSTER = "a.pub b.pub d.pub --aggregator hub.pub"


def make_keys(secagg):
    secagg("identity hub -o hub.key")
    for name in "abd":
        secagg(f"site {name}")


def test_terms_and_sessions_have_a_handshake_only_with_the_flag(secagg):
    make_keys(secagg)
    assert "handshake: none" in secagg(f"terms {ROSTER} -o plain")
    *nodes, hub = (PublicIdentity.load(f"{name}.pub") for name in ("a", "b", "d", "hub"))
    assert Path("plain").read_bytes() == Terms(nodes, hub).to_bytes()
    assert "can check each sum" in secagg(f"terms {ROSTER} --handshake -o t")
    assert "cannot check" in secagg(f"terms {ROSTER} --handshake --scheme lattice -o lattice")
    secagg(f"session {ROSTER} --handshake -o s")
    assert Terms.load("t").handshake
    assert Session.load("s").handshake
    assert "the terms fix" in secagg.fails("session --terms plain --handshake -o other")


def test_accept_says_at_once_that_cryptography_is_too_old(secagg, monkeypatch):
    make_keys(secagg)
    secagg(f"terms {ROSTER} --handshake -o t")
    accept = f"accept t --site a.json --fingerprint {Terms.load('t').fingerprint}"
    with monkeypatch.context() as patched:
        patched.setattr(cryptography, "__version__", "47.0.1")
        assert "cryptography>=48" in secagg.fails(accept)
    assert "terms" not in Path("a.json").read_text()
    assert "fresh post-quantum keys" in secagg(accept)
