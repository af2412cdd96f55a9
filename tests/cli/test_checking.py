"""`apply-patch` checks a round's sum, and writes only what it has checked."""

import json
import os
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from blake3 import blake3
from cli.keyed_run import HUB, join, own, shake_hands
from cli.rounds import train
from safetensors.numpy import save_file

from secagg._cli import patches
from secagg._values.patch import Patch

BASE = "--base base.safetensors"
ROUND = f"{HUB} --collector c"
CHECK = f"apply-patch p {BASE} {own('a')} -o ours.safetensors"


def make_patch(secagg, *, options=f"{BASE} --bits 16", values=2_000, is_partial=False):
    join(secagg)
    shake_hands(secagg)
    save_file({name: np.ones(values, "f4") for name in "uvw"}, "base.safetensors")
    train("base.safetensors")
    secagg(f"open 7 --tag trial {options} {ROUND} -o r")
    base = BASE if BASE in options else ""
    for name in "abd":
        secagg(f"protect {name}.safetensors {own(name)} --request r {base} -o {name}.m --force")
    last = "a.m b.m d.m"
    if "--bits" in options:
        secagg(f"follow-up {last} {ROUND} -o asks --force")
        for name in "abd":
            update = f"--checkpoint {name}.safetensors {base}"
            secagg(f"answer asks/{name}.ask {own(name)} {update} -o {name}.m --force")
    secagg(f"aggregate {'--partial' if is_partial else last} {ROUND} -o mean.safetensors --patch p")


@pytest.fixture(scope="module")
def kept_round(tmp_path_factory):
    return tmp_path_factory.mktemp("kept") / "round"


@pytest.fixture
def patch(secagg, kept_round):
    """The usual round is run once, and each test gets a copy of its folder."""
    if kept_round.exists():
        shutil.copytree(kept_round, ".", dirs_exist_ok=True)
    else:
        make_patch(secagg)
        shutil.copytree(".", kept_round)


def is_the_mean():
    return Path("ours.safetensors").read_bytes() == Path("mean.safetensors").read_bytes()


def altered(patch, at):
    """With a checksum that fits, as a server would make it."""
    body = patch[:at] + bytes([patch[at] ^ 1]) + patch[at + 1 : -32]
    return body + blake3(body).digest()


def test_a_checked_patch_gives_the_mean_and_names_its_round(secagg, patch):
    request = json.loads(secagg("inspect r --json"))["request"]
    assert f"round: 7\ntag: trial\nrequest: {request}\nnodes: [a, b, d]\n" in secagg(CHECK)
    assert secagg.err == ""
    assert is_the_mean()
    claim = json.loads(secagg("inspect p --json"))["unchecked_claim"]
    assert (claim["round"], claim["tag"], claim["request"]) == (7, "trial", request)


def test_a_round_without_a_base_is_checked_too(secagg):
    make_patch(secagg, options="--like base.safetensors")
    assert "round: 7" in secagg(CHECK)
    assert is_the_mean()


def test_skipped_tensors_are_named(secagg):
    make_patch(secagg, is_partial=True)
    assert "skipped: [u, v, w]" in secagg(CHECK)
    assert "no mean" in secagg.err


def test_an_altered_patch_is_refused_and_nothing_is_written(secagg, patch):
    sound, files = Path("p").read_bytes(), sorted(os.listdir())
    first_word = Patch(sound).listed["u"].start
    # The last tensor's step is found wrong only after all tensors are in the draft.
    for at in (first_word, first_word - 12):
        Path("p").write_bytes(altered(sound, at))
        for out in ("ours.safetensors", "ours/"):
            assert "not the sum" in secagg.fails(CHECK.replace("ours.safetensors", out))
            assert sorted(os.listdir()) == files
    Path("p").write_bytes(b"")
    assert "no secagg patch" in secagg.fails(CHECK)


def test_a_patch_never_looks_checked_when_it_was_not(secagg, patch):
    assert "checked" not in secagg(f"apply-patch p {BASE} -o plain.npz")
    assert "p was not checked" in secagg.err
    for half in ("--session s", "--site a.json", "--site '' --session ''", "--node ''"):
        secagg.fails(f"apply-patch p {BASE} {half} -o ours.safetensors")
    secagg(f"make-patch mean.safetensors {BASE} -o other")
    assert "has proof: False" in secagg("inspect other")
    assert "no proof" in secagg.fails(CHECK.replace(" p ", " other "))
    secagg("erase-keys a.json")
    assert "erased its keys" in secagg.fails(CHECK)
    assert not Path("ours.safetensors").exists()


def overwrite_before_writing(monkeypatch, path, at):
    """Change a file in place as the tensors are written, which is after the tags' check."""
    checked_sum = patches.checked_sum

    def meddling(node, patch, base, sink):
        def change_and_write(name, values):
            with open(path, "r+b") as file:
                file.seek(at)
                file.write(b"\x12\x34")
            sink(name, values)

        return checked_sum(node, patch, base, change_and_write)

    monkeypatch.setattr(patches, "checked_sum", meddling)


def test_a_patch_that_changes_meanwhile_is_used_as_it_was_checked(secagg, patch, monkeypatch):
    overwrite_before_writing(monkeypatch, "p", Patch(Path("p").read_bytes()).listed["w"].start)
    secagg(CHECK)
    assert is_the_mean()


def test_a_base_that_changes_meanwhile_is_refused(secagg, patch, monkeypatch):
    overwrite_before_writing(
        monkeypatch, "base.safetensors", os.path.getsize("base.safetensors") - 2
    )
    assert "has changed while" in secagg.fails(CHECK)
    assert not Path("ours.safetensors").exists()


@pytest.mark.long
def test_checking_holds_one_tensor_and_its_base_at_a_time(secagg):
    size = 2**24
    make_patch(secagg, values=size // 4)
    tracemalloc.start()
    try:
        secagg(CHECK)
        assert tracemalloc.get_traced_memory()[1] < size * 3
    finally:
        tracemalloc.stop()
    assert is_the_mean()
