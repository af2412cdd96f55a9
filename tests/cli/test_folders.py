"""Hugging Face folders go in, and a folder that `from_pretrained` loads comes out."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

SHARDS = {"a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"}


def make_folder(name, value):
    Path(name).mkdir()
    for tensor, file in SHARDS.items():
        safetensors.numpy.save_file({tensor: np.full(3, value, "f4")}, f"{name}/{file}")
    Path(name, "model.safetensors.index.json").write_text(json.dumps({"weight_map": SHARDS}))
    for file in ("config.json", "trainer_state.json", "optimizer.pt"):
        Path(name, file).write_text("{}")


def test_from_pretrained_loads_the_mean_of_sharded_whole_and_old_folders(secagg):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=50, n_positions=8, n_embd=16, n_layer=1, n_head=2)
    models = [transformers.GPT2LMHeadModel(config) for _ in range(3)]
    models[0].save_pretrained("sharded", max_shard_size="6KB")
    models[1].save_pretrained("whole")
    config.save_pretrained("old")
    torch.save(models[2].state_dict(), "old/pytorch_model.bin")
    states = [model.state_dict() for model in models]
    wanted = {name: sum(state[name] for state in states) / 3 for name in states[0]}
    for number, order in enumerate(("sharded whole old", "old sharded whole")):
        secagg(f"simulate {order} -o mean-{number}.5")
        mean, report = transformers.GPT2LMHeadModel.from_pretrained(
            f"mean-{number}.5", output_loading_info=True
        )
        assert not any(report.values())
        torch.testing.assert_close(mean.state_dict(), wanted)
    assert sorted(os.listdir("mean-0.5")) == sorted(os.listdir("sharded"))


def test_only_settings_are_copied_and_only_a_like_folder_is_replaced(secagg):
    make_folder("one", 1)
    make_folder("two", 3)
    secagg("simulate one two/model.safetensors.index.json")
    expected = ["config.json", *SHARDS.values(), "model.safetensors.index.json"]
    assert sorted(os.listdir("mean")) == expected
    assert json.loads(secagg("inspect mean --json"))["files"] == [*SHARDS.values()]
    assert "exists already" in secagg.fails("simulate one two")
    for out in ("one", f"one/{SHARDS['a']}", "."):
        assert "needs" in secagg.fails(f"simulate one two -o {out} --force")
    secagg("simulate one two --weights 0 1 --force")
    assert safetensors.numpy.load_file(f"mean/{SHARDS['b']}")["b"].tolist() == [3, 3, 3]
    Path("mean/notes.txt").touch()
    assert "would remove 'notes.txt'" in secagg.fails("simulate one two --force")


@pytest.mark.parametrize(
    ("listed", "message"),
    [
        ({"a": "../two/" + SHARDS["a"]}, "beside it"),
        ({"a": 5}, "damaged"),
        (SHARDS | {"c": SHARDS["a"]}, "lists 'c'"),
        ({"a": "absent.safetensors"}, "absent.safetensors: No such file"),
        (None, "no model.safetensors or index"),
    ],
)
def test_a_broken_folder_is_refused(secagg, listed, message):
    make_folder("one", 1)
    make_folder("two", 3)
    index = Path("one/model.safetensors.index.json")
    index.write_text(json.dumps({"weight_map": listed})) if listed else index.unlink()
    assert message in secagg.fails("simulate one two")
