"""Terms with a handshake, and its three exchanges, with the commands alone."""

import json
import os
import shutil
import time
from pathlib import Path

import cryptography
import numpy as np
import pytest
from cli.keyed_run import HUB, ROSTER, answer_all, join, make_keys, own, shake_hands

from secagg import PublicIdentity, Session, Terms
from secagg._node.node_file import NodeFile

OPEN = f"open 1 --like like.npz {HUB} --collector c -o r --force"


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


@pytest.fixture
def four_sites(secagg):
    """Any three of them can finish a round."""
    join(secagg, "abde", "--threshold 2/3")
    np.savez("like", w=np.zeros(3, "f4"))


def test_open_waits_for_the_whole_handshake_and_inspect_follows_it(secagg, four_sites):
    assert "Start one with `secagg handshake`" in secagg.fails(OPEN)
    assert "with -o" in secagg.fails(f"handshake {HUB}")
    assert not Path("s.handshake").exists()
    answers = ""
    for exchange in (1, 2, 3):
        secagg(f"handshake {answers} {HUB} -o asks --force")
        assert f"still in exchange {exchange}" in secagg.fails(OPEN)
        answers = answer_all(secagg, "abde")
        state, ask, answer = (
            json.loads(secagg(f"inspect {path} --json"))
            for path in ("s.handshake", "asks/b.ask", "b.m")
        )
        assert (state["exchanges_done"], state["is_complete"]) == (exchange - 1, False)
        assert ask["exchange"] == answer["exchange"] == exchange
        assert answer["node_position"] == 1
        assert state["handshake_id"] == answer["handshake_id"]
        assert state["session"] == answer["session"] == Session.load("s").fingerprint
    for _ in range(2):
        assert "is complete" in secagg(f"handshake {answers} {HUB}")
    assert "complete already" in secagg.fails(f"handshake {answers} --without e {HUB}")
    assert "is complete: True" in secagg("inspect s.handshake")
    assert "cohort: [a, b, d, e]" in secagg(OPEN)
    assert "something else" in secagg.fails(OPEN.replace("-o r", "-o s.handshake"))

    assert "--force to start a new one" in secagg.fails(f"handshake {HUB} -o new")
    secagg("session --terms t -o s --force")
    assert "another session" in secagg.fails(OPEN)


@pytest.mark.parametrize("lost_in", [1, 3])
def test_a_site_is_left_out_only_by_name(secagg, four_sites, lost_in):
    answers = ""
    for _ in range(lost_in):
        secagg(f"handshake {answers} {HUB} -o asks --force")
        answers = answer_all(secagg, "abde")
    state, rest = Path("s.handshake").read_bytes(), f"{HUB} -o asks --force"
    assert "lacks the answers of 'e'" in secagg.fails(f"handshake a.m b.m d.m {rest}")
    assert "lacks the answers of 'd'" in secagg.fails(f"handshake a.m b.m --without e {rest}")
    assert "cannot do without" in secagg.fails(f"handshake a.m b.m --without d e {rest}")
    assert "among the messages" in secagg.fails(f"handshake {answers} --without e {rest}")
    assert "the nodes are" in secagg.fails(f"handshake a.m b.m d.m --without x {rest}")
    assert Path("s.handshake").read_bytes() == state

    said = secagg(f"handshake a.m b.m d.m --without e {rest}")
    assert ("starts again" in said) == (lost_in > 1)
    while "is complete" not in said:
        said = secagg(f"handshake {answer_all(secagg, 'abd')} {rest}")
    assert "left out: e" in said
    assert "cohort: [a, b, d]" in secagg(OPEN)


def test_files_that_are_repeated_or_mixed_up_spoil_nothing(secagg, four_sites):
    rest = f"{HUB} -o asks --force"
    secagg(f"handshake --without e {rest}")
    answers = answer_all(secagg, "abd")
    assert "asks/a.ask: expected" in secagg.fails(f"handshake {answers} asks/a.ask {rest}")
    secagg(f"handshake {answers} a.m {rest}")
    assert "answers of exchange 2" in secagg.fails(f"handshake {answers} {rest}")
    secagg(f"handshake {answer_all(secagg, 'abd')} {rest}")
    assert "latest ask for 'a'" in secagg.fails(f"answer asks/b.ask {own('a')} -o x")
    shutil.rmtree("asks")
    secagg(f"handshake --again {rest}")
    assert "is complete" in secagg(f"handshake {answer_all(secagg, 'abd')} {HUB}")


def group_keys(name):
    files = map(NodeFile.open, Path(f"{name}-state").glob("*.db"))
    return [keys.group_key for file in files for keys in file.handshakes()]


def is_on_disk(key, name):
    return any(key in file.read_bytes() for file in Path(f"{name}-state").glob("*.db"))


def runs_with_keys(secagg):
    return json.loads(secagg("audit a.json --json"))["keys"]


def test_erase_keys_of_one_run_of_all_runs_and_of_one_file(secagg):
    join(secagg)
    shake_hands(secagg)
    (first,) = group_keys("a")
    Path("s").rename("earlier")
    secagg("session --terms t -o s")
    assert "no run of s" in secagg.fails("erase-keys a.json --session s")
    for name in "abd":
        secagg(f"node {own(name)}")
    shake_hands(secagg)
    (second,) = set(group_keys("a")) - {first}

    secagg("erase-keys a.json --session earlier")
    assert (is_on_disk(first, "a"), is_on_disk(second, "a")) == (False, True)
    (run,) = runs_with_keys(secagg)
    assert run["session"] == Session.load("s").fingerprint
    assert f"{run['since']}  {run['session'][:8]}" in secagg("audit a.json")
    secagg(f"erase-keys {run['file']}")
    assert not is_on_disk(second, "a")

    assert "is marked as: identity" in secagg.fails("erase-keys b.key")
    damaged = Path("b-state", f"{'0' * 32}.db")
    damaged.write_text("not a database")
    os.utime(damaged, (0, 0))  # so that it is met first
    Path("b.key").unlink()
    assert "keys may remain" in secagg.fails("erase-keys b.json")
    assert not is_on_disk(first, "b")
    assert not is_on_disk(second, "b")


def test_any_command_of_a_site_erases_its_old_keys(secagg, monkeypatch):
    join(secagg, rules="--max-key-days 2")
    shake_hands(secagg)
    secagg("session --terms t -o later")
    (key,), now = group_keys("a"), time.time()
    monkeypatch.setattr(time, "time", lambda: now + 1.5 * 86_400)
    assert runs_with_keys(secagg)
    monkeypatch.setattr(time, "time", lambda: now + 2.5 * 86_400)
    assert runs_with_keys(secagg) == []
    secagg("node --site b.json --session later")
    assert [is_on_disk(key, name) for name in "abd"] == [False, False, True]
