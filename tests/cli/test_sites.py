"""Sites, terms and rules, from set-up to audit, with the commands alone."""

import io
import json
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from secagg import Identity, Terms

NAMES = ("north", "south", "east")
HUB = "--session run.session --identity server.key --collector round.collector"


def agree(secagg, names=NAMES, options=""):
    keys = " ".join(f"{name}.pub" for name in names)
    secagg(f"terms {keys} --aggregator server.pub {options} -o all.terms --force")
    fingerprint = Terms.load("all.terms").fingerprint
    secagg("session --terms all.terms -o run.session --force")
    for name in names:
        secagg(f"accept all.terms --site {name}.json --fingerprint {fingerprint}")
        secagg(f"node --site {name}.json --session run.session")


def set_up(secagg, rules="", options=""):
    secagg("identity server -o server.key")
    np.savez("base", w=np.zeros(300, "f4"))
    for value, name in enumerate(NAMES):
        secagg(f"site {name} {rules}")
        np.savez(name, w=np.full(300, value, "f4"))
    agree(secagg, options=options)


def open_round(secagg, number, options="--like base.npz"):
    secagg(f"open {number} {HUB} {options} -o request --force")


def protect(name, options="", checkpoint=None):
    own = f"--site {name}.json --session run.session -o {name}.upload --force"
    return f"protect {checkpoint or name}.npz {own} --request request {options}"


def audit(secagg, name="north"):
    return json.loads(secagg(f"audit {name}.json --json"))


def test_a_round_under_terms_and_its_audit(secagg):
    set_up(secagg)
    assert stat.S_IMODE(os.stat("north.key").st_mode) == 0o600
    open_round(secagg, 7, "--like base.npz --tag 'a  b'")
    for name in NAMES:
        secagg(protect(name))
    secagg(f"aggregate north.upload south.upload east.upload {HUB} -o mean.npz")
    assert np.load("mean.npz")["w"].tolist() == [1] * 300

    (sent,) = audit(secagg)["releases"]
    expected = {"round": 7, "tag": "a  b", "tensors": ["w"], "cohort": list(NAMES)}
    assert sent.items() >= (expected | {"bytes": os.path.getsize("north.upload")}).items()
    heads, row = secagg("audit north.json").splitlines()[-2:]
    assert row[heads.index("bytes") :].startswith(str(sent["bytes"]))
    (file,) = Path("north-state").glob("*.db")
    assert json.loads(secagg(f"audit {file} --json")) == audit(secagg) | {"records_since": None}


def test_by_default_the_terms_allow_no_sum_without_a_site(secagg):
    set_up(secagg)
    secagg("site west")
    keys = "north.pub south.pub east.pub west.pub server.pub --aggregator server.pub --force"
    assert "caution" not in secagg(f"terms {keys} -o strict")
    assert Terms.load("strict").min_nodes == 4
    assert "subtract the two sums" in secagg(f"terms {keys} --threshold 2/3 -o lax")
    shown = secagg(f"terms {keys} --group north south --group east west --scheme lattice -o pairs")
    assert all(text in shown for text in ("whole: east, west", "lattice", "sum of two"))


def test_a_site_refuses_other_terms_and_ranges(secagg):
    set_up(secagg)
    keys = "north.pub south.pub east.pub --aggregator server.pub"
    secagg(f"session {keys} --min-nodes 2 -o other.session")
    assert "terms" in secagg.fails("node --site north.json --session other.session")
    assert "already" in secagg.fails("node --site north.json --session run.session")
    open_round(secagg, 1, "--like base.npz --max-weight 50")
    assert "max_weight" in secagg.fails(protect("north"))
    assert audit(secagg)["releases"] == []


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_terms_are_accepted_only_by_fingerprint_or_by_a_person(secagg, monkeypatch):
    set_up(secagg)
    secagg("site west")
    assert "roster" in secagg.fails("accept all.terms --site west.json")
    assert "secagg accept" in secagg.fails("node --site west.json --session run.session")
    secagg("terms north.pub south.pub west.pub --aggregator server.pub -o new.terms")
    line, before = "accept new.terms --site west.json", Path("west.json").read_text()
    assert "not the one given" in secagg.fails(f"{line} --fingerprint {'0' * 64}")
    for typed in (io.StringIO("yes\n"), Terminal("no\n"), Terminal("")):
        monkeypatch.setattr(sys, "stdin", typed)
        assert "nothing was accepted" in secagg.fails(line)
        assert Identity.load("west.key").public.fingerprint in secagg.out
    assert Path("west.json").read_text() == before
    monkeypatch.setattr(sys, "stdin", Terminal("yes\n"))
    secagg(line)
    assert audit(secagg, "west")["terms"] == Terms.load("new.terms").fingerprint


def test_new_terms_end_the_old_session_and_a_new_key_keeps_the_log(secagg):
    set_up(secagg)
    open_round(secagg, 1)
    secagg(protect("north"))
    assert "north.json exists already; pass --rekey" in secagg.fails("site north")
    assert "belongs to" in secagg.fails("site south --rekey -o north.json")
    secagg("site north --rekey")
    secagg("site west")
    os.rename("run.session", "old.session")
    agree(secagg, ("north", "south", "west"))
    assert "terms" in secagg.fails(protect("south", "--session old.session"))
    open_round(secagg, 1)
    secagg(protect("north"))
    assert [each["cohort"][2] for each in audit(secagg)["releases"]] == ["east", "west"]


def test_failures_stop_a_site_until_its_operator_resets_them(secagg):
    set_up(secagg, "--max-failures 1")
    np.savez("broken", w=np.full(300, np.nan, "f4"))
    open_round(secagg, 1)
    assert "NaN" in secagg.fails(protect("north", checkpoint="broken"))
    open_round(secagg, 2)
    assert "fail" in secagg.fails(protect("north"))
    assert audit(secagg)["failures"] == 1
    assert "failures: 1, now 0" in secagg("reset-failures north.json")
    secagg(protect("north"))
    assert [each["kind"] for each in audit(secagg)["releases"]] == ["failure", "upload"]


@pytest.mark.parametrize("unit", ["", "--unit site"])
def test_a_target_epsilon_lasts_exactly_its_rounds(secagg, unit):
    set_up(secagg, f"--epsilon 2 {unit}")
    open_round(secagg, 0)
    assert "noise" in secagg.fails(protect("north"))
    noise = f"--base base.npz --epsilon 2 --rounds 2 --clip-norm 1 {unit}"
    for number in (1, 2):
        open_round(secagg, number, noise)
        for name in NAMES:
            secagg(protect(name, "--base base.npz"))
    line = f"aggregate north.upload south.upload east.upload {HUB} -o mean.npz --json"
    summary = json.loads(secagg(line))
    assert "error_bound" not in summary
    assert np.load("mean.npz")["w"].std() == pytest.approx(summary["noise_multiplier"] / 3, rel=0.3)
    open_round(secagg, 3, noise)
    assert "past its budget" in secagg.fails(protect("north", "--base base.npz"))

    report = audit(secagg)
    assert 1.97 < report["budget"]["spent"] == report["releases"][-1]["epsilon"] <= 2
    assert [each["multiplier"] for each in report["ledger"]] == [summary["noise_multiplier"]] * 2
    secagg("site north --rekey")
    assert audit(secagg)["ledger"] == report["ledger"]
    assert "update" in secagg("audit north-state/privacy.ledger")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("site x --delta 1e-6", "go with --epsilon"),
        ("site x --clip 3", "max_weight"),
        ("site x --epsilon -1", "budget"),
        ("site x --rekey", "x.json"),
        ("session --terms t --threshold 2/3 -o s", "terms fix"),
        ("node --session s --identity k", "needs -o"),
        ("answer a --site x.json -o b", "--session"),
        ("audit absent.json", "absent.json"),
    ],
)
def test_bad_input_writes_nothing(secagg, line, message):
    assert message in secagg.fails(line)
    assert not os.listdir()


def test_the_example_makes_sites_that_have_accepted_its_terms(secagg):
    script = Path(__file__).parents[2] / "examples" / "make_sites.py"
    subprocess.run([sys.executable, script, "sites"], check=True)
    assert (
        audit(secagg, "sites/site-4")["terms"] == Terms.load("sites/federation.terms").fingerprint
    )


@pytest.mark.parametrize("lost", ["folder", "contents", "folder, made again", "run"])
def test_an_audit_says_when_it_cannot_know_what_has_left(secagg, lost):
    set_up(secagg)
    open_round(secagg, 1)
    secagg(protect("north"))
    assert "at least" not in secagg("audit north.json")
    if lost == "run":
        next(Path("north-state").glob("*.db")).unlink()
    else:
        shutil.rmtree("north-state")
    if lost == "contents":
        Path("north-state").mkdir()
    if lost == "folder, made again":
        agree(secagg)
    assert "sent: at least 0 bytes" in secagg("audit north.json")
    assert ("no records" if lost in ("folder", "contents") else "is gone") in secagg.err
    assert audit(secagg)["gaps"] == 1


def test_a_session_whose_file_is_gone_is_not_joined_again(secagg):
    set_up(secagg)
    shutil.rmtree("north-state")
    assert "new session" in secagg.fails("node --site north.json --session run.session")


def test_a_site_with_a_budget_accepts_no_sparse_terms(secagg):
    set_up(secagg, "--epsilon 3 --delta 1e-5")
    keys = " ".join(f"{name}.pub" for name in NAMES)
    secagg(f"terms {keys} --aggregator server.pub --sparse 0.1 0.1 -o sparse.terms")
    accept = f"--site north.json --fingerprint {Terms.load('sparse.terms').fingerprint}"
    assert "sparse graph" in secagg.fails(f"accept sparse.terms {accept}")
