"""Each site is sent a patch, nothing or the whole model, and ends up with the server's bits."""

from dataclasses import replace

import pytest
import torch
from digits_plan import Digits, same
from study_sites import DATA, Sites, step_of
from torch import nn

from secagg._link.messages import Hello, SiteTask, payload_of
from secagg._values import base
from secagg.federation import STRATEGIES, Experiment, SlidingWindow
from secagg.training import TrainingNode, TrainingReply, TrainingRequest

WIDTH = 1000
VALUES = 75 * WIDTH + 10
WIDE = {"model_args": {"width": WIDTH}}


def bytes_a_value(result):
    return result.table["download_bytes"] / len(DATA) / VALUES


def request_in(message):
    return TrainingRequest.from_bytes(SiteTask.from_bytes(message).payload)


def held_files(sites, name):
    return list((sites.folder / name).rglob("*.model"))


class Watched(Digits):
    """Notes each model that a site is given."""

    loaded = None

    def load_shared_parameters(self, parameters):
        Watched.loaded.append({name: each.clone() for name, each in parameters.items()})
        super().load_shared_parameters(parameters)
        for each in parameters.values():  # This must not reach the model that the site holds.
            each.zero_()


@pytest.mark.parametrize("options", [{"scheme": "plain"}, {}, {"scheme": "lattice"}])
def test_without_bits_a_model_travels_once(options):
    sent = bytes_a_value(Experiment(Digits, DATA, **WIDE, **options).run(2))
    assert sent.between(4, 4.2).all()


@pytest.mark.filterwarnings("ignore:at bits=8")
@pytest.mark.parametrize("bits", [16, pytest.param(8, marks=pytest.mark.long)])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_strategy_sends_a_narrow_patch_that_gives_the_servers_bits(strategy, bits):
    Watched.loaded = []
    result = Experiment(Watched, DATA, strategy=strategy, bits=bits, **WIDE).run(2)
    controls = 4 if strategy == "scaffold" else 0
    assert bits / 8 < bytes_a_value(result)[2] - controls < bits / 8 + 0.25
    assert all(same(each, result.parameters) for each in Watched.loaded[-len(DATA) :])


def test_a_users_strategy_is_rounded_only_if_it_asks():
    def halfway(round):
        change = round.train().change
        returned.append({name: each + change[name] / 2 for name, each in round.previous.items()})
        return returned[-1]

    returned, Watched.loaded = [], []
    exact = Experiment(Watched, DATA, strategy=halfway, bits=16, **WIDE).run(2)
    assert same(exact.parameters, returned[-1])
    assert same(Watched.loaded[-1], returned[-1])
    rounded = Experiment(
        Digits, DATA, strategy=lambda round: round.rounded(halfway(round)), bits=16, **WIDE
    ).run(2)
    assert bytes_a_value(rounded)[2] < 2.2 < 4 < bytes_a_value(exact)[2]
    torch.testing.assert_close(rounded.parameters, exact.parameters, rtol=0, atol=1e-3)


def test_frozen_and_tied_tensors_are_not_sent_again():
    class Tied(Digits):
        def init_model(self):
            frozen, shared = nn.Linear(64, 200).requires_grad_(False), nn.Linear(200, 200)
            return nn.Sequential(frozen, shared, nn.Tanh(), shared)

    sent = Experiment(Tied, DATA).run(1).table["download_bytes"] / len(DATA) / 4
    assert sent.tolist() == pytest.approx([65 * 200 + 201 * 200, 201 * 200], abs=2000)


@pytest.mark.parametrize(("step", "damage"), [("train 2", "flipped"), ("validate 2", "lost")])
def test_a_site_that_lacks_the_model_gets_all_of_it_and_counts_no_failure(tmp_path, step, damage):
    def exchange(messages):
        if "b" in messages and step_of(messages["b"]) == step and ("b", step) not in sites.seen:
            (path,) = held_files(sites, "b")
            content = bytearray(path.read_bytes())
            content[len(content) // 2] ^= 1
            path.unlink()
            if damage == "flipped":
                path.write_bytes(content)
        sent.extend(len(each) for each in messages.values() if step_of(each) != "hello")
        return sites.exchange(messages)

    sites, sent = Sites(tmp_path), []
    for name in DATA:
        sites.configure(name, max_failures=1)
    result = Experiment(Digits, sites.remote(exchange), **WIDE).run(3)
    assert result.table["nodes"].tolist() == [0, 4, 4, 4]
    assert result.table["scored_nodes"].tolist() == [4, 4, 4, 4]
    assert [sites.seen.count((name, step)) for name in DATA] == [1, 2, 1, 1]
    assert sites.seen.count(("b", "hello")) == 1
    assert not (tmp_path / "b/last-failure.txt").exists()
    assert result.table["download_bytes"].sum() == sum(sent)
    assert same(result.parameters, Experiment(Digits, DATA, **WIDE).run(3).parameters)


def test_a_site_that_cannot_take_even_the_whole_model_is_a_dropout(tmp_path):
    def exchange(messages):
        for name, message in messages.items():
            if (name, step_of(message)) == ("b", "train 1"):
                task, request = SiteTask.from_bytes(message), request_in(message)
                payload = replace(request, model_digest="0" * 64).to_bytes()
                message = replace(task, payload=payload).to_bytes()
            yield from sites.exchange({name: message})

    sites = Sites(tmp_path, threshold=2 / 3)
    result = Experiment(Digits, sites.remote(exchange), threshold=2 / 3).run(1)
    assert result.table["nodes"][1] == 3
    assert sites.seen.count(("b", "train 1")) == 2


@pytest.mark.parametrize("strategy", ["fedadam", "clipped"])
def test_a_repeated_message_gets_the_same_reply(tmp_path, strategy):
    def twice(messages):
        for name, reply in sites.exchange(messages):
            if step_of(messages[name]) != "hello":
                assert sites.site(name).handle(messages[name]) == reply
            yield name, reply

    sites = Sites(tmp_path)
    result = Experiment(Digits, sites.remote(twice), strategy=strategy, bits=16).run(2)
    assert result.table["nodes"].tolist() == [0, 4, 4]


def test_a_site_that_missed_rounds_or_was_not_selected_catches_up(tmp_path):
    sites, Watched.loaded = Sites(tmp_path, plans=[Watched], threshold=2 / 3), []
    sites.lost = lambda name, step: (name, step) == ("d", "validate 1")
    options = {"threshold": 2 / 3, "selection": SlidingWindow(0.75), "bits": 16}
    result = Experiment(Watched, sites.remote(), **options).run(3)
    assert result.table["scored_nodes"].tolist() == [4, 3, 4, 4]
    assert all(same(each, result.parameters) for each in Watched.loaded[-len(DATA) :])
    assert len(held_files(sites, "d")) == 1


def test_two_runs_at_the_same_sites_each_keep_their_model(tmp_path):
    def exchange(messages):
        if step_of(next(iter(messages.values()))) == "train 2":
            Experiment(Digits, sites.remote(), seed=1, bits=16).run(1)
        return sites.exchange(messages)

    sites = Sites(tmp_path)
    result = Experiment(Digits, sites.remote(exchange), bits=16, **WIDE).run(2)
    assert bytes_a_value(result)[2] < 2.2
    assert len(held_files(sites, "a")) == 2


def test_a_new_session_in_one_process_sends_no_model_again(monkeypatch):
    monkeypatch.setattr("secagg.federation._simulation.ROUNDS_PER_SESSION", 2)
    assert bytes_a_value(Experiment(Digits, DATA, bits=16, **WIDE).run(2))[2] < 2.2


def test_one_earlier_site_gives_its_cohort_the_earlier_messages(tmp_path):
    def exchange(messages):
        for name, reply in sites.exchange(messages):
            step = step_of(messages[name])
            if (name, step) == ("d", "hello"):
                reply = replace(Hello.from_reply(reply), newest=2).to_bytes()
            elif step.startswith(("train", "validate")):
                is_named[step] = request_in(messages[name]).model_digest is not None
            yield name, reply

    sites, is_named = Sites(tmp_path), {}
    options = {"selection": lambda context: list("abc" if context.round == 1 else "abd")}
    result = Experiment(Digits, sites.remote(exchange), **options).run(2)
    assert [step for step, named in is_named.items() if named] == ["train 1"]
    assert same(result.parameters, Experiment(Digits, DATA, **options).run(2).parameters)


@pytest.mark.parametrize("strategy", ["fedavg", "clipped"])
def test_a_site_hashes_each_model_once(tmp_path, monkeypatch, strategy):
    def counting(data=b""):
        hashed.append(len(data))
        return blake3(data)

    def exchange(messages):
        nonlocal at_site
        for name, message in messages.items():
            hashed.clear()
            yield name, sites.site(name).handle(message)
            at_site += sum(hashed) if name == "a" else 0

    sites, hashed, at_site, blake3 = Sites(tmp_path), [], 0, base.blake3
    monkeypatch.setattr(base, "blake3", counting)
    monkeypatch.setattr(base, "_chunk_digests", None)  # the hash of format 2
    Experiment(Digits, sites.remote(exchange), strategy=strategy, bits=16, **WIDE).run(2)
    assert at_site == pytest.approx(3 * 4 * VALUES, rel=0.01)


def test_the_plan_sees_the_names_sorted_whatever_their_order_in_the_patch():
    Watched.loaded = []
    result = Experiment(Watched, DATA).run(1)
    assert list(result.parameters) != sorted(result.parameters)
    assert all(list(each) == sorted(each) for each in Watched.loaded)


def test_a_site_takes_no_model_but_the_one_that_the_signed_request_binds(tmp_path):
    def recorded(seed):
        def exchange(messages):
            found.append(messages["a"])
            return sites.exchange(messages)

        found = []
        sites.lost = lambda name, step: name == "a" and step != "hello"
        Experiment(Digits, sites.remote(exchange), seed=seed).run(0)
        return SiteTask.from_bytes(found[1]), request_in(found[1])

    def reply_to(**fields):
        message = replace(task, payload=replace(request, **fields).to_bytes()).to_bytes()
        return TrainingReply.from_bytes(payload_of(sites.site("a").handle(message)))

    sites = Sites(tmp_path)
    (_, other), (task, request) = recorded(1), recorded(0)
    assert reply_to(patch=other.patch).step == "receive_model"
    assert reply_to(patch=other.patch, model_digest=other.model_digest).step == "join"
    assert not held_files(sites, "a")
    assert reply_to().ok
    assert held_files(sites, "a")

    node = TrainingNode("a", DATA["a"], plans=[Digits], state=tmp_path / "own", policy="off")
    assert node.run(replace(request, secagg=None).to_bytes()).outcome == "refused"


def test_the_kept_update_does_not_store_the_model_again(tmp_path):
    def exchange(messages):
        yield from sites.exchange(messages)
        sizes.extend(path.stat().st_size for path in tmp_path.rglob("*.kept"))

    sites, sizes = Sites(tmp_path), []
    Experiment(Digits, sites.remote(exchange), bits=16, **WIDE).run(1)
    assert 4 < max(sizes) / VALUES < 4.1
