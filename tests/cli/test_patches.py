"""A site that applies a round's patch has the very files that the aggregator wrote."""

import json
import os
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
from cli.rounds import HUB, answer, run_round, set_up, train, upload
from safetensors.numpy import load_file, save_file

RANDOM = np.random.default_rng(0)
APPLY = "apply-patch p --base base.safetensors -o ours.safetensors"


def contents(path):
    if os.path.isdir(path):
        return {file.name: file.read_bytes() for file in Path(path).iterdir()}
    return Path(path).read_bytes()


def save_base(dtype="f4"):
    base = {"w": RANDOM.normal(0, 1, 20_000).astype(dtype), "b": np.ones(3, dtype)}
    save_file(base | {"count": np.array([5])}, "base.safetensors", {"author": "someone"})


@pytest.mark.parametrize(
    ("dtype", "options", "size"),
    [
        ("f4", "--bits 16", 2),
        ("f4", "--bits 8 --format-version 3", 1),
        (ml_dtypes.bfloat16, "--bits 16 --format-version 3", 2),
        ("f4", "--noise 1 --clip-norm 1 --format-version 3", 4),
    ],
)
def test_a_patch_gives_the_aggregators_file(secagg, dtype, options, size):
    set_up(secagg)
    save_base(dtype)
    train("base.safetensors")
    summary, _ = run_round(secagg, 1, "base.safetensors", "mean.safetensors --patch p", options)
    assert summary["patch_bytes"] == os.path.getsize("p") < 20_000 * size + 400
    secagg(APPLY)
    assert contents("ours.safetensors") == contents("mean.safetensors")
    assert (load_file("ours.safetensors")["w"] != load_file("base.safetensors")["w"]).any()


def save_tied(path, shift=0.0):
    """Two tied pairs, of which one is frozen."""
    moving, frozen = torch.linspace(-1, 1, 1000) + shift, torch.linspace(2, 3, 1000)
    state = {"z": moving, "head": moving, "frozen": frozen, "also_frozen": frozen}
    ties = {"head": "z", "also_frozen": "frozen"}
    if path.endswith(".pt"):
        wrapped = {f"module.{name}": tensor for name, tensor in state.items()}
        torch.save({"model": wrapped | {"module.x._extra_state": 1}, "epoch": 3}, path)
    elif path.endswith(".npz"):
        np.savez(path, **{name: tensor.numpy() for name, tensor in state.items()})
    elif path.endswith(".safetensors"):
        safetensors.torch.save_file({"z": moving, "frozen": frozen}, path, ties)
    else:
        os.mkdir(path)
        shards = {"z": "model-1-of-2.safetensors", "frozen": "model-2-of-2.safetensors"}
        for name, file in shards.items():
            safetensors.torch.save_file({name: state[name]}, f"{path}/{file}", ties)
        Path(path, "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
        for file in ("config.json", "merges.txt", "trainer_state.json"):
            Path(path, file).write_text("{}")


def train_tied():
    for shift, name in enumerate("abd"):
        save_tied(f"{name}.pt", shift)


@pytest.mark.parametrize("base", ["base.pt", "base.npz", "base.safetensors", "base"])
def test_ties_shards_and_settings_come_out_alike_in_every_format(secagg, base):
    set_up(secagg)
    save_tied(base)
    train_tied()
    summary, _ = run_round(secagg, 1, base, "first.npz --patch p", suffix=".pt")
    if base != "base.npz":
        assert summary["patch_bytes"] < 2_200
    for suffix in (".safetensors", ".npz", ".pt", "/"):
        secagg(f"aggregate a.m b.m d.m {HUB} -o mean{suffix}")
        secagg(f"apply-patch p --base {base} -o ours{suffix}")
        assert contents(f"ours{suffix}") == contents(f"mean{suffix}")
    assert Path("ours/merges.txt").exists() == (base == "base")
    np.testing.assert_allclose(np.load("ours.npz")["head"], np.linspace(0, 2, 1000), atol=1e-3)


@pytest.mark.parametrize(
    ("servers", "sites"), [("base.pt", "base.safetensors"), ("base.safetensors", "base.pt")]
)
def test_a_site_may_keep_a_tied_model_in_another_format(secagg, servers, sites):
    set_up(secagg)
    save_tied(servers)
    save_tied(sites)
    train_tied()
    secagg(f"open 1 --base {servers} --bits 16 {HUB} -o r")
    for name in "abd":
        secagg(f"protect {name}.pt --node {name}.node --request r --base {sites} -o {name}.m")
    secagg(f"follow-up a.m b.m d.m {HUB} -o asks")
    for name in "abd":
        secagg(answer(name, sites, ".pt"))
    secagg(f"aggregate a.m b.m d.m {HUB} -o mean.pt --patch p")
    secagg(f"apply-patch p --base {sites} -o ours.pt")
    ours = torch.load("ours.pt")
    torch.testing.assert_close(ours, torch.load("mean.pt"), rtol=0, atol=0)
    assert ours["z"].data_ptr() == ours["head"].data_ptr()


def test_a_patch_brings_its_ties_to_a_base_that_has_none(secagg):
    for path, shift in (("base.pt", 0), ("base.npz", 0), ("new.pt", 1)):
        save_tied(path, shift)
    secagg("make-patch new.pt --base base.pt -o p")
    assert json.loads(secagg("inspect p --json"))["tensors"]["head"] == {"tied_to": "z"}
    secagg("apply-patch p --base base.npz -o ours.safetensors")
    assert json.loads(secagg("inspect ours.safetensors --json"))["tied"] == {"head": "z"}


def test_the_patch_of_a_partial_result(secagg):
    set_up(secagg)
    save_base()
    train("base.safetensors")
    upload(secagg, 1, "base.safetensors")
    secagg(f"follow-up a.m b.m d.m {HUB} -o asks")
    secagg(f"aggregate {HUB} --partial -o mean.safetensors --patch p")
    assert "w" not in json.loads(secagg("inspect p --json"))["tensors"]
    secagg(APPLY)
    assert contents("ours.safetensors") == contents("mean.safetensors")


def test_a_round_without_a_base_is_applied_to_its_like(secagg):
    set_up(secagg)
    save_base()
    train("base.safetensors")
    secagg(f"open 1 --like base.safetensors {HUB} -o r")
    for name in "abd":
        secagg(f"protect {name}.safetensors --node {name}.node --request r -o {name}.m")
    secagg(f"aggregate a.m b.m d.m {HUB} -o mean.safetensors --patch p")
    secagg(APPLY)
    assert (contents("ours.safetensors"), secagg.err) == (contents("mean.safetensors"), "")
    save_file({"w": np.ones(2)}, "other")
    assert "the base does not" in secagg.fails("apply-patch p --base other -o x.npz")
    save_file(load_file("base.safetensors") | {"more": np.ones(2)}, "other")
    secagg("apply-patch p --base other -o x.npz")
    assert "no values for 'more'" in secagg.err


@pytest.mark.parametrize(
    "patch", ["mean.npz", "mean.npz.scales", "c", "c.notes", "a.m", "base.safetensors", "no/p"]
)
def test_a_patch_that_cannot_be_written_stops_the_command_first(secagg, patch):
    set_up(secagg)
    save_base()
    train("base.safetensors")
    upload(secagg, 1, "base.safetensors", "--noise 1 --clip-norm 1")
    assert patch in secagg.fails(f"aggregate a.m b.m d.m {HUB} -o mean.npz --patch {patch} --force")
    assert not Path("mean.npz").exists()


@pytest.fixture
def patch(secagg):
    save_base()
    train("base.safetensors")
    secagg("make-patch a.safetensors --base base.safetensors -o p")
    return Path("p")


@pytest.mark.parametrize("out", ["ours.safetensors", "ours/"])
def test_a_wrong_patch_is_refused_and_nothing_is_written(secagg, patch, out):
    sound, files = patch.read_bytes(), sorted(os.listdir())
    line = f"apply-patch p -o {out} --base"
    assert "p is for another base than b.safetensors" in secagg.fails(f"{line} b.safetensors")

    def flipped(at):
        return sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :]

    for data, message in [
        (flipped(20), "checksum"),  # in the base's digest
        (flipped(30_000), "checksum"),
        (sound[:-1], "cut short"),
        (sound[:40], "damaged"),
        (sound + b"\0", "left over"),
        (b"", "no secagg patch"),
        (contents("a.safetensors"), "no secagg patch"),
    ]:
        patch.write_bytes(data)
        assert message in secagg.fails(f"{line} base.safetensors")
        assert sorted(os.listdir()) == files


def test_apply_patch_never_replaces_its_base(secagg, patch):
    line = "apply-patch p --base base.safetensors --force -o base.safetensors"
    assert "for something else" in secagg.fails(line)


def test_inspect_describes_a_patch_and_notices_damage(secagg, patch):
    facts = json.loads(secagg("inspect p --json"))
    assert (facts["kind"], facts["bytes"]) == ("patch", patch.stat().st_size)
    assert facts["tensors"]["w"] == {"dtype": "float32", "shape": [20_000], "bits": 16}
    set_up(secagg)
    secagg(f"open 1 --base base.safetensors --bits 16 --format-version 3 {HUB} -o r")
    assert facts["base"] == json.loads(secagg("inspect r --json"))["base"]
    patch.write_bytes(patch.read_bytes()[:-32] + bytes(32))
    assert "checksum" in secagg.fails("inspect p")


@pytest.mark.parametrize("bits", [8, 16])
def test_make_patch_rounds_the_change(secagg, patch, bits):
    secagg(f"make-patch a.safetensors --base base.safetensors --bits {bits} -o p --force")
    assert patch.stat().st_size < 20_000 * bits / 8 + 400
    secagg(APPLY)
    ours, new, old = (load_file(f"{name}.safetensors")["w"] for name in ("ours", "a", "base"))
    assert np.abs(ours - new).max() < np.abs(new - old).max() * 2.0 ** (2 - bits)
    np.savez("other", v=np.ones(2))
    assert "only one of" in secagg.fails("make-patch other.npz --base base.safetensors -o q")


def test_apply_patch_holds_one_tensor_at_a_time(secagg):
    size = 2**24
    for name, value in (("base", 0), ("new", 1)):
        save_file({n: np.full(size // 4, value, "f4") for n in "uvw"}, f"{name}.safetensors")
    secagg("make-patch new.safetensors --base base.safetensors -o p")
    tracemalloc.start()
    try:
        secagg(APPLY)
        assert tracemalloc.get_traced_memory()[1] < size * 1.9
    finally:
        tracemalloc.stop()
    assert (load_file("ours.safetensors")["w"] == 1).all()
