"""Every file of a folder is averaged, or compared and copied, or named in a note."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from cli.rounds import HUB, run_round, set_up
from safetensors import safe_open


def write(folder, files):
    """A number stands for weights of that value, and a dict for JSON."""
    for name, content in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, int):
            safetensors.numpy.save_file({"w": np.full(3, content, "f4")}, path)
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content))


def files_in(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def value_in(path):
    return safetensors.numpy.load_file(path)["w"][0]


def pipeline(value):
    return {
        "model_index.json": {"unet": ["diffusers", "UNet"], "scheduler": ["diffusers", "DDPM"]},
        "unet/diffusion_pytorch_model.safetensors": value,
        "unet/config.json": {},
        "scheduler/scheduler_config.json": {},
        "pytorch_lora_weights.safetensors": 10 * value,
    }


def tiny_gpt():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=20, n_positions=8, n_embd=8, n_layer=1, n_head=2)
    return transformers.GPT2LMHeadModel(config)


def with_lora(model, seed, **options):
    peft = pytest.importorskip("peft")
    torch.manual_seed(seed)
    options |= {"r": 2, "init_lora_weights": False, "fan_in_fan_out": True}
    config = peft.LoraConfig(target_modules=["c_attn", "c_fc"], **options)
    return peft.get_peft_model(model, config), config


def lora_of(model):
    named = (each for each in model.named_parameters() if "lora" in each[0])
    return torch.cat([values.detach().flatten() for _, values in named])


@pytest.mark.filterwarnings("ignore:Already found a `peft_config`")
def test_an_adapter_beside_its_base_and_a_named_one_are_averaged(secagg):
    trained = []
    for seed, site in enumerate("ab"):
        (base := tiny_gpt()).save_pretrained(site)
        model, config = with_lora(base, seed)
        model.add_adapter("second", config)
        model.save_pretrained(site)
        trained.append(lora_of(model))
    secagg("simulate a b")
    assert secagg.err.endswith("secagg: note: left out of mean: 'README.md'\n")
    assert "name a folder" in secagg.fails("simulate a b -o mean.safetensors")
    mean = type(base).from_pretrained("mean")
    mean.load_adapter("mean/second", "second")
    torch.testing.assert_close(lora_of(mean), sum(trained) / 2)


def test_an_adapter_gets_its_tied_weights_under_each_name(secagg):
    for value, site in ((1, "a"), (3, "b")):
        os.mkdir(site)
        tied = torch.full((2,), float(value))
        torch.save({"wte": tied, "lm_head": tied}, f"{site}/adapter_model.bin")
    secagg("simulate a b")
    mean = safetensors.numpy.load_file("mean/adapter_model.safetensors")
    assert {name: each.tolist() for name, each in mean.items()} == {
        "wte": [2, 2],
        "lm_head": [2, 2],
    }


def test_no_file_is_lost_in_silence(secagg):
    shared = {"config.json": {}, "additional_chat_templates/tools.jinja": "x", "helper.py": "x"}
    unread = ["model.fp16.safetensors", "value_head.safetensors", "README.md", ".gitattributes"]
    for value, site in ((1, "a"), (3, "b")):
        write(site, shared | {"model.safetensors": value, "model_1.safetensors": 10 * value})
        write(site, dict.fromkeys(unread, 7) | {"log.txt": f"rows: {value}"})
        write(site, {"checkpoint-5/adapter_config.json": {}, "best/model.safetensors": 0})
    write("b", {"vocab.txt": "x", "args.json": {}})
    secagg("simulate a b")
    assert files_in("mean").keys() == {*shared, "model.safetensors", "model_1.safetensors"}
    assert (value_in("mean/model.safetensors"), value_in("mean/model_1.safetensors")) == (2, 20)
    named = [*unread, "log.txt", "checkpoint-5/", "best/", "vocab.txt", "args.json"]
    assert f"left out of mean: {', '.join(map(repr, sorted(named)))}\n" in secagg.err


def test_a_file_as_output_names_the_settings_that_it_cannot_hold(secagg):
    write("a", {"model.safetensors": 1, "config.json": {}})
    secagg("simulate a a -o mean.npz")
    assert "left out of mean.npz: 'config.json'" in secagg.err


def test_what_lies_beside_a_state_dict_is_named(secagg):
    weights = {"w": torch.ones(2)}
    torch.save({"state": {"model": weights, "step": 3}, "classes": ["no", "yes"]}, "a.pt")
    secagg("simulate a.pt a.pt")
    assert "left out of mean.pt: 'classes', 'state/step'" in secagg.err


def test_files_under_no_librarys_names_are_all_averaged(secagg):
    for value, site in ((1, "a"), (3, "b")):
        write(site, {"decoder.safetensors": value, "encoder.safetensors": -value})
    secagg("simulate a b")
    assert [value_in(f"mean/{name}") for name in sorted(os.listdir("mean"))] == [2, -2]


@pytest.mark.parametrize(
    ("index", "shard"),
    [
        ("model.safetensors.index.fp16.json", "model.fp16-00001-of-00001.safetensors"),
        ("model.safetensors.index.json", "model.safetensors-00001-of-00001.safetensors"),
    ],
)
def test_an_index_keeps_the_name_by_which_it_is_found(secagg, index, shard):
    write("a", {index: {"weight_map": {"w": shard}}, shard: 1})
    secagg("simulate a a")
    assert files_in("mean").keys() == {index, shard}


def test_only_a_like_folder_with_subfolders_is_replaced(secagg):
    write("a", pipeline(1))
    write("b", pipeline(3))
    secagg("simulate a b")
    secagg("simulate a b --weights 0 1 --force")
    assert value_in("mean/unet/diffusion_pytorch_model.safetensors") == 3
    write("mean", {"best/model.safetensors": 0})
    assert "would remove 'best/model.safetensors'" in secagg.fails("simulate a b --force")
    assert "needs" in secagg.fails("simulate a b -o b/unet --force")


@pytest.mark.parametrize("file", ["model.best.safetensors", "adapter_model.safetensors"])
def test_other_weights_in_the_output_folder_are_not_removed(secagg, file):
    write("a", {"model.safetensors": 1})
    write("mean", {"model.safetensors": 1, file: 1})
    assert f"would remove {file!r}" in secagg.fails("simulate a a --force")


def test_an_adapter_in_a_subfolder_that_not_all_have_is_left_out(secagg):
    for value, site in enumerate("abd"):
        write(site, {"adapter_model.safetensors": value, "adapter_config.json": {}})
    write("a/best", {"adapter_model.safetensors": 9, "adapter_config.json": {}})
    secagg("simulate a b d")
    assert secagg.err == "secagg: note: left out of mean: 'best/'\n"
    assert files_in("mean").keys() == files_in("b").keys()
    set_up(secagg)
    run_round(secagg, 1, "b", "real", suffix="")
    assert value_in("real/adapter_model.safetensors") == pytest.approx(1)


def test_a_routers_modules_and_further_tokenizers_are_the_models(secagg):
    files = {
        "router_config.json": {"types": {"query_0_Dense": "Dense"}},
        "query_0_Dense/model.safetensors": 1,
        "qformer_tokenizer/vocab.txt": "a",
    }
    write("a", files)
    secagg("simulate a a")
    assert files_in("mean").keys() == files.keys()


def test_a_sites_text_that_differs_from_the_bases_is_named(secagg):
    for site in ("base", "a"):
        write(site, {"model.safetensors": 1, "names.txt": site, "helper.py": ""})
    secagg("simulate a a --base base --bits 16")
    assert secagg.err == "secagg: note: left out of mean: 'names.txt'\n"
    assert files_in("mean")["names.txt"] == b"base"


def test_the_ties_and_metadata_in_an_index_are_kept(secagg):
    hub = pytest.importorskip("huggingface_hub")
    model = torch.nn.Sequential(*(torch.nn.Linear(20, 20, bias=False) for _ in range(3)))
    model[1].weight = model[0].weight
    os.mkdir("a")
    hub.save_torch_model(model, "a", max_shard_size=2000, metadata={"author": "us"})
    secagg("simulate a a")
    given, mean = (
        json.loads(files_in(each)["model.safetensors.index.json"]) for each in ("a", "mean")
    )
    assert {"author", "1.weight"} <= mean["metadata"].keys()
    assert mean["metadata"].items() <= given["metadata"].items()


def test_a_real_round_and_its_patch_give_the_same_pipeline(secagg):
    for value, site in enumerate(("base", "a", "b", "d")):
        write(site, pipeline(value))
    set_up(secagg)
    run_round(secagg, 1, "base", "mean --patch patch", suffix="")
    assert files_in("mean").keys() == pipeline(0).keys()
    assert value_in("mean/unet/diffusion_pytorch_model.safetensors") == pytest.approx(2)
    assert value_in("mean/pytorch_lora_weights.safetensors") == pytest.approx(20)
    secagg("apply-patch patch --base base -o patched")
    assert files_in("patched") == files_in("mean")

    own_weights = "a/unet/diffusion_pytorch_model.safetensors"
    again = f"protect a --node a.node --request r --base base -o {own_weights} --force"
    assert "needs" in secagg.fails(again)
    write("a", {"unet/diffusion_pytorch_model.safetensors": 5})
    assert "already" in secagg.fails("protect a --node a.node --request r --base base -o again")


def test_a_round_that_release_0_2_opened_on_a_folder_finishes(secagg):
    for value, site in enumerate("abd"):
        write(site, {"model.safetensors": value, "config.json": {}})
    set_up(secagg)
    secagg(f"open 1 --like a {HUB} -o r")
    packing = {"ties": {}, "folder": os.path.abspath("a"), "shards": {"w": "model.safetensors"}}
    Path("c.notes").write_text(json.dumps({"base": None, "key": None, "packing": packing}))
    for site in "abd":
        secagg(f"protect {site} --node {site}.node --request r -o {site}.m")
    secagg(f"aggregate a.m b.m d.m {HUB} -o mean")
    assert (value_in("mean/model.safetensors"), files_in("mean")["config.json"]) == (1, b"{}")


def test_metadata_is_kept_where_all_share_it(secagg):
    shared = {"format": "np", "author": "us", "lora_adapter_metadata": '{"lora_alpha": 32}'}
    for site in "ab":
        safetensors.numpy.save_file({"w": np.ones(2)}, site, shared | {"steps": site})
    secagg("simulate a b")
    assert safe_open("mean.safetensors", "np").metadata() == shared
    assert "left out of mean.safetensors: 'metadata steps'" in secagg.err
    secagg("simulate a b -o mean.npz")
    assert "'metadata lora_adapter_metadata'" in secagg.err


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"pytorch_model_fsdp_0/__0_0.distcp": ""}, "dcp_to_torch"),
        ({"zero_to_fp32.py": "", "global_step5/mp_rank_00_model_states.pt": ""}, "zero_to_fp32"),
        ({"checkpoint-5/model.safetensors": 1}, "among 'checkpoint-5/'"),
        ({"shard-00001-model-00001-of-00001.safetensors": 1}, "each GPU wrote its own slices"),
    ],
)
def test_a_folder_without_whole_weights_is_refused_with_the_way_out(secagg, files, message):
    write("a", files)
    assert message in secagg.fails("simulate a a")


@pytest.mark.filterwarnings("ignore:torch.quantize_per_tensor")
def test_tensors_that_do_not_hold_the_models_values_are_refused(secagg, monkeypatch):
    from torch.distributed.tensor import DeviceMesh, Shard, distribute_tensor

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        sharded = distribute_tensor(torch.ones(4), DeviceMesh("cpu", [0]), [Shard(0)])
        torch.save({"w": sharded}, "sharded.pt")
    finally:
        torch.distributed.destroy_process_group()
    torch.save({"w": torch.quantize_per_tensor(torch.ones(4), 0.1, 0, torch.qint8)}, "quantized.pt")
    torch.save({"w": torch.empty(0)}, "empty.pt")
    assert "one GPU's slices" in secagg.fails("simulate sharded.pt sharded.pt")
    assert "quantize the mean" in secagg.fails("simulate quantized.pt quantized.pt")
    assert "gather them" in secagg.fails("simulate empty.pt empty.pt")


def mean_state(models):
    states = [model.state_dict() for model in models]
    return {name: sum(state[name] for state in states) / len(states) for name in states[0]}


@pytest.mark.long
def test_diffusers_loads_the_mean_of_pipelines_and_of_adapters_at_their_strength(secagg):
    diffusers, peft = pytest.importorskip("diffusers"), pytest.importorskip("peft")

    def unet():
        blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
        sizes = {"block_out_channels": [8], "norm_num_groups": 4, "cross_attention_dim": 8}
        return diffusers.UNet2DConditionModel(attention_head_dim=2, **sizes, **blocks)

    unets = [unet(), unet()]
    for site, model in zip("ab", unets, strict=True):
        diffusers.DDPMPipeline(model, diffusers.DDPMScheduler()).save_pretrained(site)
    secagg("simulate a b")
    mean = diffusers.DDPMPipeline.from_pretrained("mean").unet
    torch.testing.assert_close(mean.state_dict(), mean_state(unets))

    for site, model in zip("ab", unets, strict=True):
        model.add_adapter(peft.LoraConfig(r=4, lora_alpha=32, target_modules=["to_q", "to_k"]))
        model.save_lora_adapter(f"{site}-lora")
    secagg("simulate a-lora b-lora -o lora")
    mean.load_lora_adapter("lora", prefix=None, weight_name="pytorch_lora_weights.safetensors")
    assert [config.lora_alpha for config in mean.peft_config.values()] == [32]


@pytest.mark.long
def test_sentence_transformers_loads_the_mean_with_all_its_modules(secagg):
    library = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer.modules import Dense, Pooling

    def model():
        modules = [Dense(4, 4), Pooling(4, "max"), Dense(4, 2)]
        return library.SentenceTransformer(modules=modules, device="cpu")

    models = [model(), model()]
    for site, each in zip("ab", models, strict=True):
        each.save(site, create_model_card=False)
    secagg("simulate a b")
    mean = library.SentenceTransformer("mean", device="cpu")
    torch.testing.assert_close(mean.state_dict(), mean_state(models))
