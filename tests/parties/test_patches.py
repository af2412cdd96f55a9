"""A `Site` gets the server's model bit for bit, in as few bytes as it can."""

import warnings
from collections import namedtuple

import ml_dtypes
import numpy as np
import pytest
from own_loop import WEIGHTS, Federation

from secagg import DropoutError, apply_patch, make_patch
from secagg._codec.kinds import Kind
from secagg._parties import envelope
from secagg._parties.model_feed import ModelFeed
from secagg._values import base as base_module

COUNT = 100_000
MODEL = {
    "w": np.random.default_rng(0).normal(size=COUNT).astype(np.float32),
    "frozen": np.ones(COUNT, np.float32),
    "bias": np.zeros(3, np.float32),
}


class Watched(Federation):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.train, self.seen = self.step, []

    def step(self, name, model, config):
        self.seen.append({key: values.tobytes() for key, values in model.items()})
        noise = np.random.default_rng([WEIGHTS[name], len(self.seen)]).normal(size=COUNT)
        model["w"] += (noise / 100).astype(np.float32)
        model["bias"] += 1
        return model, WEIGHTS[name]

    def round(self, server, model):
        """Return the result, and the bytes a value of "w" that went down to each site."""
        self.sent.clear()
        self.seen.clear()
        result = server.round(model)
        assert self.seen == [{key: it.tobytes() for key, it in model.items()}] * len(result.nodes)
        sizes = dict.fromkeys(self.names, 0)
        for name, message in self.sent:
            sizes[name] += len(message) / COUNT
        return result, {name: round(size) for name, size in sizes.items()}

    def models(self, name):
        return list(self.own(name).state.glob("*.model"))


@pytest.mark.parametrize(
    ("terms", "bits", "size"),
    [({}, 16, 2), ({"threshold": 2 / 3}, 8, 1), ({"scheme": "lattice"}, 16, 2), ({}, None, 4)],
    ids=str,
)
def test_the_mean_goes_down_in_the_words_that_came_up(tmp_path, terms, bits, size):
    federation = Watched(tmp_path, **terms)
    server = federation.server(bits=bits)
    result, sizes = federation.round(server, MODEL)
    assert sizes == dict.fromkeys("abc", 8)
    for _ in range(2):
        model = result.mean
        result, sizes = federation.round(server, model)
        assert sizes == dict.fromkeys("abc", size)
    assert federation.round(server, model)[1] == dict.fromkeys("abc", 0)
    assert len(federation.models("a")) == 1


@pytest.mark.parametrize("bits", [8, 16])
def test_a_model_that_apply_patch_made_goes_down_as_that_patch(tmp_path, bits):
    federation = Watched(tmp_path)
    server, model, unrounded = federation.server(bits=bits), MODEL, MODEL
    for number in range(4):
        result, sizes = federation.round(server, model)
        assert sizes["a"] == (bits // 8 if number else 8)
        unrounded = {
            key: it + 0.01 * np.tanh(99 * result.change[key]) for key, it in unrounded.items()
        }
        model = apply_patch(make_patch(unrounded, base=model, bits=bits), base=model)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("size", [1e-6, 1e-5, 1e-4, 1e-3, 1e-2])
def test_the_words_of_a_rounded_16_bit_model_are_found_again(dtype, size):
    rng, feed = np.random.default_rng(1), ModelFeed(8)
    unrounded = MODEL["w"] / 50
    model = unrounded.astype(dtype)
    unrounded = model.astype(np.float32)
    feed.publish(model)
    for _ in range(3):
        feed.delivered("a")
        unrounded = unrounded + (size * rng.normal(size=COUNT)).astype(np.float32)
        held, model = model, apply_patch(make_patch(unrounded, base=model, bits=8), base=model)
        feed.publish(model)
        assert len(feed.patch_for("a")) < COUNT + 200
        assert apply_patch(feed.patch_for("a"), base=held).tobytes() == model.tobytes()


@pytest.mark.parametrize("bits", [None, 32])
def test_the_change_is_measured_from_the_model_that_was_sent(tmp_path, bits):
    def train(name, model, config):
        return Layer(model.weight + np.float32(2**-7), model.steps + WEIGHTS[name]), 1

    federation, Layer = Federation(tmp_path), namedtuple("Layer", "weight steps")
    federation.train = train
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "this round matches a named tuple")
        result = federation.server(bits=bits).round(Layer(np.full(300, 5, np.float32), 7))
    np.testing.assert_allclose(result.change.weight, 2**-7, rtol=1e-6)
    assert result.change.steps == 2


def test_a_late_request_leaves_the_base_that_a_second_sum_needs(tmp_path):
    def exchange(messages):
        for name, message in messages.items():
            is_request = "task" in envelope.from_bytes(Kind.SERVER_MESSAGE, message)
            if name == "d" and is_request and not late:
                late.append(message)
                continue
            yield name, federation.handle(name, message)
            if name == "d" and is_request:
                federation.handle("d", late[0])

    federation, late = Watched(tmp_path, "abcd", threshold=2 / 3), []
    server = federation.server(exchange, bits=16)
    server.round(MODEL)
    federation.train = lambda name, model, config: ({"frozen": model["frozen"] + 1}, 1)
    result = server.round(MODEL | {"bias": MODEL["bias"] + 1})  # "frozen" needs a second sum
    assert (result.nodes, result.skipped) == (tuple("abcd"), ())


def test_any_other_model_arrives_unrounded_and_the_log_says_how_to_save_bytes(
    tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr("secagg._parties.model_feed._NOTABLE_BYTES", 0)
    federation = Watched(tmp_path)
    server = federation.server(bits=8)
    mean = federation.round(server, MODEL)[0].mean
    mean["w"][np.abs(mean["w"]) < 0.1] = 0
    assert federation.round(server, mean)[1]["a"] == 4
    assert "make_patch(stepped, base=model, bits=8)" in caplog.text


def test_another_order_or_other_tensors_come_whole(tmp_path):
    federation = Watched(tmp_path)
    server = federation.server(bits=16)
    federation.round(server, MODEL)
    for model in (dict(reversed(MODEL.items())), MODEL | {"more": np.ones(2)}):
        assert federation.round(server, model)[1]["a"] == 8
        assert list(federation.seen[0]) == list(model)


def test_a_site_that_missed_a_model_gets_the_whole(tmp_path):
    federation = Watched(tmp_path, "abcd", threshold=2 / 3)
    server = federation.server(bits=16)
    result = federation.round(server, MODEL)[0]
    federation.lost = lambda name: name == "d"
    result = federation.round(server, result.mean)[0]
    federation.lost = lambda name: False
    result, sizes = federation.round(server, result.mean)
    assert (sizes, result.nodes) == ({"a": 2, "b": 2, "c": 2, "d": 8}, tuple("abcd"))


@pytest.mark.parametrize("fault", ["gone", "empty", "a flipped bit", "a frozen tensor's bit"])
@pytest.mark.parametrize("is_new", [True, False])
def test_a_site_whose_model_is_damaged_gets_the_whole_in_the_same_round(tmp_path, fault, is_new):
    federation = Watched(tmp_path)
    server = federation.server(bits=16)
    mean = federation.round(server, MODEL)[0].mean
    (path,) = federation.models("b")
    content = bytearray(path.read_bytes())
    content[len(content) // 4 * (1 if fault == "a flipped bit" else 3)] ^= 1
    path.write_bytes(b"" if fault == "empty" else content)
    if fault == "gone":
        path.unlink()
    result, sizes = federation.round(server, mean if is_new else MODEL)
    assert (result.nodes, sizes["b"] - sizes["a"]) == (tuple("abc"), 8)
    assert not list(federation.own("b").state.glob("failures-*/*"))


def changing_the_message_of_b(federation, change):
    def exchange(messages):
        for name, message in messages.items():
            received = envelope.from_bytes(Kind.SERVER_MESSAGE, message)
            if name == "b" and "task" in received:
                message = envelope.to_bytes(Kind.SERVER_MESSAGE, received | change(received))
            yield name, federation.handle(name, message)

    return exchange


@pytest.mark.parametrize("bits", [None, 16])
@pytest.mark.parametrize("names_it", [True, False])
def test_a_site_never_trains_on_or_keeps_a_patch_of_its_own(tmp_path, bits, names_it):
    def change(received):
        if not federation.models("b"):
            return {}
        other = make_patch(MODEL | {"bias": MODEL["bias"] + 7}, base=MODEL)
        digest = base_module.Base(apply_patch(other, base=MODEL)).digest
        return {"patch": other, "model": digest if names_it else received["model"]}

    federation = Watched(tmp_path)
    server = federation.server(changing_the_message_of_b(federation, change), bits=bits)
    mean, held = server.round(MODEL).mean, federation.models("b")
    with pytest.raises(DropoutError, match="b: "):
        server.round(mean)
    assert (federation.trained.count("b"), federation.models("b")) == (1, held)


def test_a_site_refuses_ties_that_the_request_does_not_bind(tmp_path):
    def tied(received):
        feed = ModelFeed(None)
        feed.publish({"x": model["x"], "y": model["x"]})
        return {"patch": feed.whole()}

    federation, model = Federation(tmp_path), {"x": np.ones(3), "y": np.ones(3)}
    with pytest.raises(DropoutError, match=r"b: .*'y' is not what the message says"):
        federation.server(changing_the_message_of_b(federation, tied)).round(model)


def test_a_repeated_patch_gets_the_same_reply(tmp_path):
    def twice(messages):
        for name, message in messages.items():
            reply = federation.handle(name, message)
            assert federation.handle(name, message) == reply or b"ticket" in reply
            yield name, reply

    federation = Watched(tmp_path)
    server = federation.server(twice, bits=16)
    server.round(server.round(MODEL).mean)
    assert len(federation.trained) == 6


def test_a_site_hashes_only_what_has_changed_and_that_once(tmp_path, monkeypatch):
    def counting(data=b""):
        hashed.append(len(data))
        return blake3(data)

    def exchange(messages):
        for name, message in messages.items():
            with monkeypatch.context() as patched:
                if name == "a":
                    patched.setattr(base_module, "blake3", counting)
                    patched.setattr(base_module, "_chunk_digests", None)
                reply = federation.handle(name, message)
            yield name, reply

    federation, blake3, hashed = Watched(tmp_path), base_module.blake3, []
    server, values_hashed = federation.server(exchange, bits=16), []
    mean = server.round(MODEL).mean  # with a second sum
    for _ in range(3):
        values_hashed.append(round(sum(hashed) / 4 / COUNT))
        hashed.clear()
        server.round(mean)
    assert values_hashed == [2, 1, 0]


def test_float32_weights_against_a_16_bit_model_keep_their_change(tmp_path):
    def train(name, model, config):
        return {"w": model["w"].astype(np.float32) + np.float32(2**-12)}, 1

    federation = Federation(tmp_path)
    federation.train, model = train, {"w": np.ones(300, ml_dtypes.bfloat16)}
    with pytest.warns(RuntimeWarning, match="erases most"):
        result = federation.server(bits=16).round(model)
    np.testing.assert_allclose(result.change["w"], 2**-12, rtol=1e-3)
