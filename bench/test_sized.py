"""Sized rounds on real models: bytes, accuracy, CPU time, and how often they sum again."""

import runpy
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from rounds import WEIGHT, Parties, moved, update
from safetensors import numpy as numpy_files
from safetensors import torch as torch_files
from sklearn.datasets import load_digits

from secagg import Collector, simulate

SEEDS = range(5)


@pytest.fixture
def summed_again(monkeypatch):
    """The requests that have had a second sum. Each run's first round is among them."""
    requests, follow_ups = set(), Collector.follow_ups

    def watched(collector):
        asks = follow_ups(collector)
        if collector.needs_values:
            requests.add(collector.request)
        return asks

    monkeypatch.setattr(Collector, "follow_ups", watched)
    return requests


def two_rounds(parties, trained, base):
    first = parties.whole_round(trained, base=base, bits=16)
    return first, parties.whole_round(trained, base=base, bits=16, scales=first.scales)


def test_resnets_bytes(report, tmp_path, resnet):
    count = sum(it.size for it in resnet.values())
    results = two_rounds(Parties(tmp_path, 10), moved(resnet), resnet)
    for label, result in zip(("first", "later"), results, strict=True):
        report(f"ResNet-18, bits=16, {label} round", result.upload_bytes / count, "B", at_most=2.05)


def test_distilgpt2s_bytes(report, tmp_path):
    from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
    from transformers import AutoModelForCausalLM

    def ratios(label, model, state_of, plain):
        base = {name: it.clone() for name, it in state_of(model).items()}
        with torch.no_grad():
            for parameter in filter(lambda each: each.requires_grad, model.parameters()):
                parameter.add_(torch.randn_like(parameter), alpha=0.01)
        results = two_rounds(Parties(tmp_path, 3), state_of(model), base)
        report(f"{label}: plain checkpoint", plain / 1e6, "MB")
        most = max(result.upload_bytes for result in results)
        report(f"{label}: upload at bits=16 / plain", most / plain, at_most=1.05)

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").bfloat16()
    model.save_pretrained(tmp_path / "plain")
    plain = (tmp_path / "plain/model.safetensors").stat().st_size
    ratios("distilgpt2, bfloat16", model, lambda it: it.state_dict(), plain)
    model = get_peft_model(
        model, LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True)
    ).half()
    plain = len(torch_files.save(get_peft_model_state_dict(model)))
    ratios("LoRA adapters, float16", model, get_peft_model_state_dict, plain)


def test_a_frozen_tensor(report, tmp_path):
    parties, values, frozen = Parties(tmp_path, 3), update(1000), update(10_000_000)
    alone = two_rounds(parties, {"w": values}, {"w": -values})
    beside = two_rounds(parties, {"w": values, "f": frozen}, {"w": -values, "f": frozen})
    extra = max(b.upload_bytes - a.upload_bytes for a, b in zip(alone, beside, strict=True))
    report("A frozen tensor of 10M values", extra, "B", at_most=100)


def test_a_whole_round_against_plain_averaging(race, report, threads, tmp_path, resnet):
    """All parties' CPU time to sum the updates."""
    threads(1)
    parties, trained = Parties(tmp_path, 10), moved(resnet)
    first = two_rounds(parties, trained, resnet)[0]

    def plain():
        totals = {name: np.zeros(it.shape, np.float32) for name, it in resnet.items()}
        for _ in parties.names:
            for name, it in numpy_files.load(numpy_files.save(trained)).items():
                totals[name] += np.float32(WEIGHT) * it
        return {name: it / np.float32(10 * WEIGHT) for name, it in totals.items()}

    best = race(
        rounds=3,
        clock=time.process_time,
        plain=plain,
        first=lambda: parties.whole_round(trained, base=resnet, bits=16),
        later=lambda: parties.whole_round(trained, base=resnet, bits=16, scales=first.scales),
    )
    for name, seconds in best.items():
        report(f"ResNet-18, 10 nodes, {name}: CPU", seconds, "s")


def sgd_steps(seed):
    """One step of SGD a round on batches of two digits, where one hard row moves the model far."""
    images, labels = (torch.tensor(each) for each in load_digits(return_X_y=True))
    torch.manual_seed(seed)
    layers = [torch.nn.Linear(*sizes) for sizes in ((64, 128), (128, 128), (128, 10))]
    network = torch.nn.Sequential(layers[0], torch.nn.ReLU(), layers[1], torch.nn.ReLU(), layers[2])

    def trained(base):
        network.load_state_dict(base)
        rows = torch.randint(len(labels), (2,))
        network.zero_grad()
        torch.nn.functional.cross_entropy(network(images[rows] / 16), labels[rows]).backward()
        return {name: (it - 0.1 * it.grad).detach() for name, it in network.named_parameters()}

    return {name: it.clone() for name, it in network.double().state_dict().items()}, trained


def students_t_steps(seed):
    """Ten tensors whose changes have three degrees of freedom."""
    rng = np.random.default_rng(seed)

    def trained(base):
        return {name: it + rng.standard_t(3, it.size) / 1000 for name, it in base.items()}

    return {f"layer{index}": np.zeros(2000) for index in range(10)}, trained


@pytest.mark.parametrize("steps", [sgd_steps, students_t_steps])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_second_sums_under_heavy_tails(report, monkeypatch, summed_again, steps):
    """The tail grows heavy only once most rows are learnt, so 400 plain rounds come first."""
    rounds, nodes = 100, 5
    torch.set_num_threads(1)

    def share(bits):
        summed_again.clear()
        for seed in SEEDS:
            (model, trained), scales = steps(seed), None
            for _ in range(400):
                updates = [trained(model) for _ in range(nodes)]
                model = {name: sum(each[name] for each in updates) / nodes for name in model}
            for _ in range(1 + rounds):
                updates = [trained(model) for _ in range(nodes)]
                result = simulate(updates, base=model, bits=bits, scales=scales)
                model, scales = result.mean, result.scales
        return (len(summed_again) - len(SEEDS)) / (len(SEEDS) * rounds)

    label = f"Later rounds with a second sum, {steps.__name__}"
    for bits in (16, 8):
        report(f"{label}, bits={bits}", share(bits), "", at_most=0.05)
    monkeypatch.setattr("secagg._values.sizes._FADING", 0)
    report(f"{label}, with ranges from the last round alone", share(16), "", at_least=0.15)


def test_the_demos_accuracy(report, summed_again, tmp_path_factory):
    demo = runpy.run_path(Path(__file__).parents[1] / "examples/demo.py")
    data, test = demo["split_digits"]()
    torch.set_num_threads(1)

    def last_model(seed, bits):
        torch.manual_seed(seed)
        first = demo["network"]().state_dict()
        if bits is None:
            return list(demo["plain_rounds"](first, data))[-1][0]
        return list(demo["secure_rounds"](first, data, tmp_path_factory.mktemp("run"), bits))[-1][0]

    def accuracy(bits):
        return 100 * np.mean([demo["accuracy"](last_model(seed, bits), *test) for seed in SEEDS])

    plain = accuracy(bits=None)
    report("Demo, five seeds: plain", plain, "%")
    for bits in (16, 8):
        summed_again.clear()
        secure = accuracy(bits=bits)
        report(f"Demo, five seeds: bits={bits}", secure, "%")
        report(f"Demo: bits={bits} off plain", abs(secure - plain), "points", at_most=0.5)
        share = (len(summed_again) - len(SEEDS)) / (len(SEEDS) * (demo["ROUNDS"] - 1))
        report(f"Demo: bits={bits}, later rounds with a second sum", share, "", at_most=0.05)
