import json
from pathlib import Path

import numpy as np
import pytest

from secagg import Identity, jl
from secagg._codec import container
from secagg._codec.kinds import Kind
from secagg.training import PlanRegistry


def facts(secagg, path):
    return json.loads(secagg(f"inspect {path} --json"))


def test_an_identity_shows_only_what_its_public_half_does(secagg):
    secagg("identity a")
    private, public = facts(secagg, "a.identity"), facts(secagg, "a.public")
    assert private.pop("kind") != public.pop("kind")
    assert private == public
    assert public["fingerprint"] == Identity.load("a.identity").public.fingerprint


def test_a_checkpoint_shows_its_layout_and_no_value(secagg):
    np.savez("a", w=np.full((2, 3), 7.25, np.float32))
    expected = "kind: checkpoint\nvalues: 6\ntensors:\n  w: dtype float32, shape [2, 3]\n"
    assert secagg("inspect a.npz") == expected


@pytest.mark.parametrize(
    ("mark", "kind"),
    [
        (Kind.TRAINING_REQUEST, "training request"),
        (Kind.TRAINING_REPLY, "training reply"),
        (Kind.TRAINING_UPLOAD, "training upload"),
        (Kind.TRAINING_STATE, "training state"),
        (Kind.EXPERIMENT_CHECKPOINT, "experiment checkpoint"),
    ],
)
def test_files_of_the_training_layer(secagg, mark, kind):
    size = Path("file").write_bytes(container.pack(mark, {"private": 1}))
    assert facts(secagg, "file") == {"kind": kind, "format_version": 1, "bytes": size}


def test_long_term_keys_and_plan_registries(secagg):
    PlanRegistry("plans")
    Path("key").write_bytes(jl.generate_keys(3)[0].to_bytes())
    for path, kind in (("plans", "plan registry"), ("key", "Joye-Libert key")):
        size = Path(path).stat().st_size
        assert facts(secagg, path) == {"kind": kind, "format_version": 1, "bytes": size}


def test_a_foreign_file_is_refused(secagg):
    Path("notes").write_text("a private remark")
    error = secagg.fails("inspect notes")
    assert "notes" in error
    assert "remark" not in error
