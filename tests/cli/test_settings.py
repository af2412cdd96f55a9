"""Models whose tensors have the same shapes, but mean other things, are not averaged."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from cli.rounds import HUB, set_up

LABELS = {"0": "benign", "1": "malignant"}
SWAPPED = {"0": "malignant", "1": "benign"}
SQUARE = {"height": 8, "width": 8}
OLD, NEW = {"transformers_version": "4.40"}, {"transformers_version": "5.2"}


def folder(name, file, content):
    Path(name).mkdir(exist_ok=True)
    safetensors.numpy.save_file({"w": np.ones(2)}, f"{name}/model.safetensors")
    Path(name, file).write_bytes(
        content if isinstance(content, bytes) else json.dumps(content).encode()
    )


def tokenizer(words="ab", merge="a b", **rest):
    model = {"vocab": {word: number for number, word in enumerate(words)}, "merges": [merge]}
    return {"model": model, "added_tokens": [], **rest}


@pytest.mark.parametrize(
    ("file", "one", "other", "message"),
    [
        ("adapter_config.json", {"lora_alpha": 32}, {"lora_alpha": 8}, "is 32 in a and 8 in b"),
        ("adapter_config.json", {"peft_version": "1", "use_rslora": True}, {}, "use_rslora"),
        ("adapter_config.json", {"alpha_pattern": {"q": 4}}, {"alpha_pattern": {}}, "alpha_pat"),
        ("config.json", {"id2label": LABELS}, {"id2label": SWAPPED}, "id2label in config.json"),
        ("config.json", OLD, NEW | {"id2label": SWAPPED}, "id2label"),
        ("config.json", NEW, NEW | {"tie_word_embeddings": False}, "not set in a and false in b"),
        ("config.json", OLD | {"hidden_act": "relu"}, NEW | {"hidden_act": "gelu"}, "hidden_act"),
        ("config.json", {"text_config": {"n": 1}}, {"text_config": {"n": 2}}, "text_config.n"),
        ("preprocessor_config.json", {"image_mean": [0.5]}, {"image_mean": [0.4]}, "image_mean"),
        ("tokenizer.json", tokenizer("ab"), tokenizer("ba"), "vocab in tokenizer.json differs"),
        ("vocab.json", {"content": 0, "lstrip": 1}, {"content": 0, "lstrip": 2}, "vocab.json"),
        ("vocab.txt", b"a\nb\n", b"b\na\n", "vocab.txt differs between a and b"),
        ("labels.json", ["no", "yes"], ["yes", "no"], "labels.json"),
        ("config.json", b"{", b"{}", "config.json"),
        ("config.json", {"block_version": "v1"}, {"block_version": "v2"}, "block_version"),
        (
            "config.json",
            OLD | {"rope_theta": 1},
            NEW | {"rope_parameters": {"rope_theta": 2}},
            "rope",
        ),
        (
            "config.json",
            OLD | {"pooling_mode_cls_token": True},
            {"pooling_mode": "mean"},
            "pooling",
        ),
        ("preprocessor_config.json", {"size": {"shortest_edge": 8}}, {"size": SQUARE}, "size_of"),
        ("tokenizer.json", tokenizer(), tokenizer(post_processor={"type": "T"}), "post_processor"),
    ],
)
def test_settings_that_differ_are_an_error_that_names_them(secagg, file, one, other, message):
    folder("a", file, one)
    folder("b", file, other)
    assert message in secagg.fails("simulate a b")
    assert not Path("mean").exists()


@pytest.mark.parametrize(
    ("file", "one", "other"),
    [
        ("adapter_config.json", {"target_modules": ["q", "v"]}, {"target_modules": ["v", "q"]}),
        ("adapter_config.json", {"lora_alpha": 8, "use_rslora": False}, {"lora_alpha": 8.0}),
        ("config.json", OLD | {"_name_or_path": "x", "torch_dtype": "float32"}, NEW),
        ("config.json", {"use_cache": False, "rope_scaling": None}, {"use_cache": True}),
        ("config.json", {"id2label": {"0": "LABEL_0"}}, {}),
        ("config.json", {"pooling_mode_mean_tokens": True}, {"pooling_mode": "mean"}),
        ("adapter_config.json", {"feedforward_modules": [*"ab"]}, {"feedforward_modules": [*"ba"]}),
        ("tokenizer.json", tokenizer(truncation={"max_length": 9}), tokenizer(merge=["a", "b"])),
        ("tokenizer_config.json", {"max_length": 9}, {}),
        ("special_tokens_map.json", {"unk": "?"}, {"unk": {"content": "?", "lstrip": False}}),
        ("vocab.txt", b"a\nb\n", b"a\r\nb\r\n"),
    ],
)
def test_other_spellings_of_the_same_settings_pass_without_a_word(secagg, file, one, other):
    folder("a", file, one)
    folder("b", file, other)
    secagg("simulate a b")
    assert secagg.err == ""
    assert Path("mean", file).read_bytes() == Path("a", file).read_bytes()


@pytest.mark.parametrize(
    ("one", "other", "key"),
    [
        ({"base_model_name_or_path": "/a"}, {"base_model_name_or_path": "/b"}, "base_model_name"),
        ({"attn_pdrop": 0.1}, {"attn_pdrop": 0.2}, "attn_pdrop"),
        ({"pad_token_id": None}, {"pad_token_id": 0}, "pad_token_id"),
        ({"eos_token_id": 0}, {"eos_token_id": 2}, "eos_token_id"),
        ({"data_dir": "north"}, {"data_dir": "south"}, "data_dir"),
    ],
)
def test_a_harmless_difference_is_a_note(secagg, one, other, key):
    folder("a", "config.json", one)
    folder("b", "config.json", other)
    secagg("simulate a b")
    assert f"the mean has those of a: {key}" in secagg.err


def test_what_only_one_release_writes_is_said_not_to_be_compared(secagg):
    folder("a", "config.json", OLD | {"size": 8})
    folder("b", "config.json", NEW | {"size": SQUARE, "head_dim": 8})
    secagg("simulate a b")
    assert "Not compared: head_dim in config.json, size_of in config.json\n" in secagg.err


def test_the_settings_beside_a_file_that_is_named_are_compared(secagg):
    for name, alpha in (("a", 8), ("b", 64)):
        folder(name, "adapter_config.json", {"lora_alpha": alpha})
        os.link(f"{name}/model.safetensors", f"{name}/adapter_model.safetensors")
    error = secagg.fails("simulate a/adapter_model.safetensors b/adapter_model.safetensors")
    assert "lora_alpha" in error
    secagg("simulate a/model.safetensors b/model.safetensors")


@pytest.mark.parametrize(
    ("tensor", "config"), [("w", {"quantization_config": {"bits": 4}}), ("topk_indices", {})]
)
def test_codes_are_also_known_by_the_config_or_their_name(secagg, tensor, config):
    for name, code in (("a", 0x0F), ("b", 0xF0)):
        folder(name, "config.json", config)
        safetensors.numpy.save_file({tensor: np.full(2, code, "u4")}, f"{name}/model.safetensors")
    assert f"{tensor!r} differs between a and b" in secagg.fails("simulate a b")


def test_sites_are_compared_with_each_other_where_the_base_is_silent(secagg):
    folder("base", "config.json", OLD)
    folder("a", "config.json", NEW | {"head_dim": 8})
    folder("b", "config.json", NEW | {"head_dim": 4})
    assert "8 in a and 4 in b" in secagg.fails("simulate a b --base base --bits 16")


def test_an_adapters_settings_in_metadata_are_compared(secagg):
    def save(name, **settings):
        metadata = {"lora_adapter_metadata": json.dumps(settings)} if settings else None
        safetensors.numpy.save_file({"w": np.ones(2)}, name, metadata)

    save("a", **{"unet.lora_alpha": 32, "unet.target_modules": ["q", "v"]})
    save("b", **{"unet.lora_alpha": 32, "unet.target_modules": ["v", "q"]})
    save("weak", **{"unet.lora_alpha": 4})
    save("bare")
    secagg("simulate a b")
    assert "unet.lora_alpha in lora_adapter_metadata" in secagg.fails("simulate a weak -o m.npz")
    assert "only 'a' has lora_adapter_metadata" in secagg.fails("simulate bare a -o m.npz")


def test_quantized_codes_are_not_averaged_unless_they_are_the_same(secagg):
    def save(name, code, head):
        layer = {"fc.weight": np.full((4, 1), code, "u1"), "fc.weight.absmax": np.ones(1, "f4")}
        safetensors.numpy.save_file(layer | {"bn.count": np.array(head)}, name)

    save("a", 0x1F, head=2)
    save("b", 0x1F, head=4)
    save("other", 0x20, head=2)
    secagg("simulate a b")
    mean = safetensors.numpy.load_file("mean.safetensors")
    assert (mean["fc.weight"].max(), mean["bn.count"]) == (0x1F, 3)
    assert "'fc.weight' differs" in secagg.fails("simulate a other -o m.npz")


@pytest.fixture
def labelled(secagg):
    for name, labels in (("start", LABELS), ("a", LABELS), ("swapped", SWAPPED)):
        folder(name, "config.json", {"id2label": labels})
    set_up(secagg)


@pytest.mark.usefixtures("labelled")
def test_a_site_compares_its_settings_with_the_servers_and_spends_nothing(secagg):
    assert "r.settings" in secagg(f"open 1 --like start {HUB} -o r")
    assert "id2label" in secagg.fails("protect swapped --node a.node --request r -o a.m")
    secagg("protect a --node a.node --request r -o a.m")
    assert secagg.err == ""


@pytest.mark.usefixtures("labelled")
@pytest.mark.parametrize(
    ("opened", "received"),
    [("--base start --bits 16", "--base start"), ("--like start --model start", "--model start")],
)
def test_without_the_servers_file_the_received_model_is_compared(secagg, opened, received):
    secagg(f"open 1 {opened} {HUB} -o r")
    os.remove("r.settings")
    assert "id2label" in secagg.fails(f"protect swapped --node a.node --request r {received} -o m")


@pytest.mark.usefixtures("labelled")
def test_settings_of_an_earlier_request_are_not_used(secagg):
    secagg(f"open 1 --like start {HUB} -o r")
    earlier = Path("r.settings").read_bytes()
    for name in ("r", "c", "c.notes"):
        os.remove(name)
    secagg(f"open 2 --like swapped {HUB} -o r")
    Path("r.settings").write_text("[]")
    assert "damaged" in secagg.fails("protect swapped --node a.node --request r -o a.m")
    Path("r.settings").write_bytes(earlier)
    secagg("protect swapped --node a.node --request r -o a.m")
    assert "not compared with them: config.json" in secagg.err


@pytest.mark.usefixtures("labelled")
def test_no_patch_is_made_to_a_model_with_other_settings(secagg):
    assert "id2label" in secagg.fails("make-patch swapped --base start -o patch")
