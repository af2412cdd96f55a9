import errno
import json
import os
import stat
from pathlib import Path

import numpy as np
import pytest

from secagg import Aggregator, Identity, Session

HUB = "--session trial.session --identity hub.identity --collector round.collector"
VALUES = {"a": 1.0, "b": 2.0, "c": 4.0, "d": 8.0}
UPLOADS = "a.upload b.upload c.upload d.upload"


def set_up(secagg, policy="", opening=""):
    for name in (*VALUES, "hub"):
        secagg(f"identity {name}")
    publics = " ".join(f"{name}.public" for name in VALUES)
    secagg(f"session {publics} --aggregator hub.public {policy} -o trial.session")
    for name, value in VALUES.items():
        np.savez(name, w=np.full(5000, value, np.float32), steps=np.int64(value * 10))
        secagg(f"node --session trial.session --identity {name}.identity -o {name}.node")
    secagg(f"open 1 --like a.npz {HUB} {opening} -o round.request")


def protect(name, out=None, options=""):
    files = f"{name}.npz --node {name}.node --request round.request -o {out or name + '.upload'}"
    return f"protect {files} --weight {3 if name == 'a' else 1} {options}"


def answer_all(secagg, names, phase):
    for name in names:
        secagg(f"answer asks{phase}/{name}.ask --node {name}.node -o {name}.answer{phase}")
    return " ".join(f"{name}.answer{phase}" for name in names)


@pytest.mark.parametrize(
    ("policy", "opening"), [("", ""), ("--scheme jl", ""), ("", "--clip 8 --max-weight 3")]
)
def test_a_round_with_files_alone(secagg, policy, opening):
    set_up(secagg, policy, opening)
    for name in VALUES:
        secagg(protect(name))
    summary = json.loads(secagg(f"aggregate {UPLOADS} {HUB} -o mean.npz --json"))
    assert (summary["nodes"], summary["total_weight"]) == (list(VALUES), 6)
    with np.load("mean.npz") as mean:
        np.testing.assert_allclose(mean["w"], 17 / 6, atol=1e-6)
        assert (mean["steps"], mean["steps"].dtype) == (28, np.int64)


def test_a_round_that_loses_a_node_and_an_ask(secagg):
    set_up(secagg, "--threshold 2/3")
    for name in "abc":
        secagg(protect(name))
    uploads = "a.upload b.upload c.upload"
    assert "secagg follow-up" in secagg.fails(f"aggregate {uploads} {HUB} -o mean.npz")
    assert "went on without: d" in secagg(f"follow-up {uploads} {HUB} -o asks1")
    os.remove("asks1/b.ask")
    secagg(f"follow-up --again {HUB} -o asks1 --force")
    secagg(f"follow-up {answer_all(secagg, 'abc', 1)} {HUB} -o asks2")
    answers = answer_all(secagg, "abc", 2)
    assert "secagg aggregate" in secagg.fails(f"follow-up {answers} {HUB} -o asks3")
    secagg(f"aggregate {answers} {HUB} -o mean.npz")
    with np.load("mean.npz") as mean:
        np.testing.assert_allclose(mean["w"], 9 / 5)

    for path in filter(Path.is_file, Path().rglob("*")):
        if path.suffix not in (".npz", ".lock"):
            assert json.loads(secagg(f"inspect {path} --json"))
            assert "{" not in secagg(f"inspect {path}")


def test_a_missing_or_damaged_upload_is_named_and_the_round_still_finishes(secagg):
    set_up(secagg)
    for name in VALUES:
        secagg(protect(name))
    Path("cut.upload").write_bytes(Path("d.upload").read_bytes()[:-1])
    three = "a.upload b.upload c.upload"
    assert "'d'" in secagg.fails(f"aggregate {three} {HUB} -o mean.npz")
    assert "cut.upload" in secagg.fails(f"aggregate {three} cut.upload {HUB} -o mean.npz")
    assert not Path("mean.npz").exists()
    secagg(f"aggregate {UPLOADS} {HUB} -o mean.npz")


def test_private_files_are_0600(secagg):
    set_up(secagg)
    for path in ("a.identity", "a.node", "round.collector"):
        assert stat.S_IMODE(os.stat(path).st_mode) == 0o600


def test_nothing_is_overwritten_unasked(secagg):
    set_up(secagg)
    before = {path: path.read_bytes() for path in Path().iterdir()}
    for line in (
        "identity a",
        "session a.public b.public c.public --aggregator hub.public -o trial.session",
        "node --session trial.session --identity a.identity -o a.node",
        f"open 2 --like a.npz {HUB} -o other.request",
        "simulate a.npz b.npz -o c.npz",
    ):
        assert "exists already" in secagg.fails(line)
    assert before == {path: path.read_bytes() for path in Path().iterdir()}
    secagg("identity a --force")
    assert Path("a.identity").read_bytes() != before[Path("a.identity")]


@pytest.mark.parametrize(
    "out", ["b.npz", "absent/a.upload", "b.npz/a.upload", ". --force", "a.node --force", "x" * 300]
)
def test_an_output_that_cannot_be_written_does_not_spend_the_round(secagg, out):
    set_up(secagg)
    secagg.fails(protect("a", out))
    secagg(protect("a"))
    assert not [*Path().glob(".secagg-*")]


def test_the_same_command_gives_the_same_upload_and_another_checkpoint_none(secagg):
    set_up(secagg)
    secagg(protect("a"))
    assert "same upload as before" in secagg(protect("a", "again.upload"))
    assert Path("again.upload").read_bytes() == Path("a.upload").read_bytes()
    assert "already protected" in secagg.fails(protect("a", "other.upload") + " --weight 4")
    Path("b.npz").replace("a.npz")
    assert "already protected" in secagg.fails(protect("a", "other.upload"))
    assert not Path("other.upload").exists()


def test_a_full_disk_does_not_spend_the_round(secagg, monkeypatch):
    def no_room(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    set_up(secagg)
    with monkeypatch.context() as patch:
        patch.setattr(os, "posix_fallocate", no_room, raising=False)
        assert "No space left" in secagg.fails(protect("a"))
    secagg(protect("a"))


def test_a_disk_that_cannot_set_room_aside_still_takes_an_upload(secagg, monkeypatch):
    def not_offered(*_):
        raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))

    set_up(secagg)
    monkeypatch.setattr(os, "posix_fallocate", not_offered, raising=False)
    for name in VALUES:
        secagg(protect(name))
    secagg(f"aggregate {UPLOADS} {HUB} -o mean.npz")


def test_an_upload_that_is_cut_short_spends_nothing(secagg, monkeypatch):
    def interrupted(file, data):
        file.write(data)
        raise KeyboardInterrupt

    set_up(secagg)
    with monkeypatch.context() as patch:
        patch.setattr("secagg._node.sender.write_all", interrupted)
        assert secagg.run(protect("a")) != 0
    assert not [*Path().glob("*upload"), *Path().rglob("*.reply")]
    for name in VALUES:
        secagg(protect(name))
    secagg(f"aggregate {UPLOADS} {HUB} -o mean.npz")


def test_an_upload_whose_name_is_taken_at_the_last_moment_stays_in_the_outbox(secagg, monkeypatch):
    set_up(secagg)
    with monkeypatch.context() as patch:
        patch.setattr(os, "posix_fallocate", lambda *_: Path("a.upload").touch(), raising=False)
        error = secagg.fails(protect("a"))
    assert "run the same command again" in error
    secagg(protect("a", "a.upload --force"))
    for name in "bcd":
        secagg(protect(name))
    secagg(f"aggregate {UPLOADS} {HUB} -o mean.npz")


def test_a_round_bound_to_a_model_needs_that_model(secagg):
    set_up(secagg, opening="--model a.npz")
    assert "model" in secagg.fails(protect("b"))
    assert "model" in secagg.fails(protect("b", options="--model b.npz"))
    secagg(protect("b", options="--model a.npz"))


def test_a_request_made_in_python_may_have_prefixed_names(secagg):
    set_up(secagg)
    hub = Aggregator(Session.load("trial.session"), Identity.load("hub.identity"))
    with np.load("a.npz") as arrays:
        collector = hub.open_round(2, like={f"module.{n}": a for n, a in arrays.items()})
    Path("round.request").write_bytes(collector.request)
    secagg(protect("a"))
    assert collector.add(Path("a.upload").read_bytes()) == "a"


def test_a_node_can_pin_the_sessions_fingerprint(secagg):
    set_up(secagg)
    fingerprint = Session.load("trial.session").fingerprint
    assert fingerprint in secagg("inspect trial.session")
    line = "node --session trial.session --identity a.identity -o new.node --fingerprint"
    assert fingerprint in secagg.fails(f"{line} {fingerprint[::-1]}")
    secagg(f"{line} {fingerprint.upper()}")


def test_a_name_never_becomes_a_path(secagg):
    names = ["../up", "A", "a"]
    for number, name in enumerate([*names, "hub"]):
        secagg(f"identity {name} -o {'hub' if name == 'hub' else number}")
    secagg("session 0.public 1.public 2.public --aggregator hub.public --threshold 2/3 -o s")
    os.rename("s", "trial.session")
    np.savez("like", w=np.zeros(1))
    secagg(f"open 1 --like like.npz {HUB} -o r")
    for number in range(3):
        secagg(f"node --session trial.session --identity {number}.identity -o {number}.node")
        secagg(f"protect like.npz --node {number}.node --request r -o {number}.upload")
    secagg(f"follow-up 0.upload 1.upload 2.upload {HUB} -o asks")
    assert sorted(os.listdir("asks")) == ["%2E.%2Fup.ask", "A~2.ask", "a~3.ask"]
    assert "%2E.%2Fup.identity" in secagg("identity ../up")
