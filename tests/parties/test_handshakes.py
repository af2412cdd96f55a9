"""A `Server` runs handshakes by itself, and its sites check each model that is a round's sum."""

import json
import logging
import time
from contextlib import suppress

import cryptography
import numpy as np
import pytest
from blake3 import blake3
from own_loop import Federation, shift, shifted

from secagg import Aggregator, DropoutError, Noise, PeerError, UsageError, apply_patch, make_patch
from secagg._codec.kinds import Kind
from secagg._node.disclosure import FAILED
from secagg._node.node_file import NodeFile
from secagg._node.site_folder import SiteFolder
from secagg._parties import envelope, model_feed
from secagg._parties.site_steps import Arrival
from secagg._values.patch import Patch

MODEL = {"w": np.zeros(5000, np.float32)}
DAY = 86400


def federation_in(folder, names="abc", **options):
    federation = Federation(folder, names, handshake=True, **options)
    federation.train = shift
    return federation


def add_one(name, model, config):
    return {key: values + 1 for key, values in model.items()}, 1


def steps(federation, name="a"):
    """The steps that the site was sent since the last call."""
    sent = [message for to, message in federation.sent if to == name]
    federation.sent.clear()
    return [envelope.from_bytes(Kind.SERVER_MESSAGE, each)["step"].decode() for each in sent]


def keys_at(federation, name):
    files = map(NodeFile.open, federation.own(name).runs.node_files())
    return [keys for file in files for keys in file._read(file._read_keys)]


@pytest.mark.parametrize(
    ("terms", "bits"), [({}, 16), ({"threshold": 2 / 3}, 8), ({}, None)], ids=str
)
def test_one_handshake_serves_a_run_whose_every_mean_is_checked(tmp_path, caplog, terms, bits):
    caplog.set_level(logging.INFO)
    federation, model = federation_in(tmp_path, **terms), MODEL
    with federation.server(bits=bits) as server:
        for _ in range(3):
            model = server.round(model).mean
        assert steps(federation).count("handshake") == 3
        assert all(keys_at(federation, name) for name in "abc")
    assert model["w"] == pytest.approx(3 * shifted("abc"), rel=0.05)
    for number in (1, 2):
        assert f"'b' has checked that the model is the mean of round {number} over" in caplog.text
    assert [record for record in caplog.records if record.levelno >= logging.WARNING] == []
    assert steps(federation) == ["end"]
    assert not any(keys_at(federation, name) for name in "abc")
    assert list(tmp_path.rglob("*.update")) == []
    assert server.round(model).nodes == tuple("abc")


def test_without_a_handshake_closing_sends_nothing(tmp_path):
    federation = Federation(tmp_path)
    with federation.server() as server:
        server.round(MODEL)
    assert steps(federation) == ["hello", "protect"]


def test_lattice_rounds_get_fresh_keys_and_no_checks(tmp_path, caplog):
    federation = federation_in(tmp_path, scheme="lattice")
    server = federation.server()
    result = server.round(server.round(MODEL).mean)
    assert result.mean["w"] == pytest.approx(2 * shifted("abc"), rel=1e-3)
    assert "check" not in caplog.text


@pytest.mark.parametrize("bits", [16, None])
def test_sites_refuse_a_mean_that_the_server_has_altered(tmp_path, monkeypatch, bits):
    """The server lies well: its request names the altered model, and the checksum fits."""
    federation = federation_in(tmp_path)
    server, honest = federation.server(bits=bits), model_feed.patch_without_aux
    server.round(MODEL)
    patch = honest(server._coordinator._feed._last_sum)
    body = bytearray(patch[:-32])
    body[Patch(patch).listed["w"].start + (0 if bits else 3)] ^= 1
    altered = bytes(body) + blake3(bytes(body)).digest()
    monkeypatch.setattr(model_feed, "patch_without_aux", lambda collector: altered)
    federation.trained.clear()
    with pytest.raises(DropoutError, match=r"b: this is not the sum that the nodes sent"):
        server.round(apply_patch(altered, base=MODEL))
    assert federation.trained == []


def test_a_true_sum_cannot_stand_for_another_model(tmp_path, monkeypatch):
    federation = federation_in(tmp_path)
    server = federation.server(bits=16)
    mean = server.round(MODEL).mean
    monkeypatch.setattr(model_feed, "_gives", lambda *arguments: True)
    with pytest.raises(DropoutError, match="not the sum that its patch holds"):
        server.round({"w": mean["w"] + 1})


def test_damage_on_the_way_is_not_blamed_on_the_server(tmp_path):
    federation = federation_in(tmp_path)

    def exchange(messages):
        for name, message in messages.items():
            if len(federation.trained) == 3 and len(message) > 10_000:
                message = message[:-5000] + bytes([message[-5000] ^ 1]) + message[-4999:]
            yield name, federation.handle(name, message)

    server = federation.server(exchange, bits=16)
    mean = server.round(MODEL).mean
    with pytest.raises(DropoutError, match="a: this patch is damaged: its checksum"):
        server.round(mean)


def test_both_sides_say_when_a_model_cannot_be_checked(tmp_path, caplog):
    federation = federation_in(tmp_path)
    server = federation.server(bits=16)
    change = server.round(MODEL).change
    assert caplog.text == ""
    stepped = apply_patch(make_patch({"w": change["w"] / 2}, base=MODEL), base=MODEL)
    assert server.round(stepped).nodes == tuple("abc")
    assert "the sites cannot check this model" in caplog.text
    assert "'a' cannot check this round's model" in caplog.text


def test_a_late_site_brings_a_new_handshake_and_the_others_still_check(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    federation = federation_in(tmp_path, "abcd")
    federation.lost = lambda name: name == "d"
    server = federation.server(bits=16)
    first = server.round(MODEL)
    federation.lost = lambda name: False
    steps(federation)
    assert (first.nodes, server.round(first.mean).nodes) == (tuple("abc"), tuple("abcd"))
    assert steps(federation)[:4] == ["handshake"] * 3 + ["protect"]
    assert "'a' has checked that the model is the mean of round 1" in caplog.text


def test_a_site_that_misses_a_round_keeps_its_keys(tmp_path):
    federation = federation_in(tmp_path, "abcd", threshold=0.5)
    server, model, counted = federation.server(bits=16), MODEL, []
    for number in range(3):
        federation.lost = lambda name, number=number: (name, number) == ("d", 1)
        result = server.round(model)
        model = result.mean
        counted.append("".join(result.nodes))
    assert counted == ["abcd", "abc", "abcd"]
    assert steps(federation).count("handshake") == 3


@pytest.mark.parametrize("answered", [1, 2, 3])
def test_a_site_that_drops_out_of_the_handshake_misses_the_round(tmp_path, caplog, answered):
    federation = federation_in(tmp_path, "abcd")
    federation.lost = lambda name: (
        name == "d" and sum(to == "d" for to, _ in federation.sent) > answered
    )
    with federation.server() as server:
        assert server.round(MODEL).nodes == tuple("abc")
    assert "'d' may still hold this run's keys" in caplog.text
    assert "'a' may still" not in caplog.text


def test_the_handshake_is_among_the_cohort_if_the_terms_forbid_all_sites(tmp_path):
    """With one colluder and a threshold of 1/2, only an even number of sites may take part."""
    federation = federation_in(tmp_path, "abcde", threshold=0.5, colluders=1)
    federation.train = lambda name, model, config: (model, 1)
    server = federation.server()
    server._coordinator.greet(1, "abcde", server._carry)
    server._names = list("abcd")
    server._coordinator.greet = lambda *arguments: None
    assert server.round(MODEL).nodes == tuple("abcd")


def test_a_site_that_has_lost_its_keys_gets_new_ones(tmp_path):
    federation = federation_in(tmp_path)
    server = federation.server(bits=16)
    mean = server.round(MODEL).mean
    NodeFile.open(*federation.own("b").runs.node_files()).erase_keys()
    with pytest.raises(DropoutError, match="b: the node lacks the keys"):
        server.round(mean)
    assert server.round(mean).mean["w"] == pytest.approx(2 * shifted("abc"), rel=1e-3)


def test_a_long_run_renews_its_keys_before_any_site_erases_them(tmp_path, monkeypatch):
    federation, now, handshakes = federation_in(tmp_path), time.time(), []
    federation.own("b").configure(max_key_days=2)
    server, model = federation.server(bits=16), MODEL
    for day in (0, 0.9, 1.1, 2.05, 2.2):
        monkeypatch.setattr(time, "time", lambda day=day: now + day * DAY)
        model = server.round(model).mean
        handshakes.append(steps(federation).count("handshake") // 3)
    assert handshakes == [1, 0, 1, 0, 1]


def test_the_keys_of_a_server_that_crashed_go_when_they_are_old(tmp_path, monkeypatch):
    federation, now = federation_in(tmp_path), time.time()
    federation.server().round(MODEL)
    (first,) = keys_at(federation, "a")
    federation.own("a").configure(max_key_days=1)
    monkeypatch.setattr(time, "time", lambda: now + 2 * DAY)
    federation.server().round(MODEL)
    assert [keys.id == first.id for keys in keys_at(federation, "a")] == [False]
    assert len(keys_at(federation, "b")) == 2


def test_an_old_cryptography_stops_the_run_with_the_way_out(tmp_path, monkeypatch):
    server = federation_in(tmp_path).server()
    monkeypatch.setattr(cryptography, "__version__", "44.0.0")
    with pytest.raises(PeerError, match=r"a: a handshake needs release 48 .* pip install"):
        server.round(MODEL)


def test_a_site_under_a_handshake_refuses_a_session_without_one(tmp_path):
    federation = federation_in(tmp_path)
    federation.terms = type(federation.terms)(federation.terms.nodes, federation.key.public)
    with pytest.raises(PeerError, match="handshake is False, and not True"):
        federation.server().round(MODEL)


def test_a_site_with_an_old_cryptography_does_not_accept_such_terms(tmp_path, monkeypatch):
    federation = federation_in(tmp_path)
    monkeypatch.setattr(cryptography, "__version__", "44.0.0")
    with pytest.raises(UsageError, match="needs release 48"):
        federation.own("a").accept(federation.terms)


@pytest.mark.parametrize("lie", ["swap", "drop", "reverse"])
def test_the_outline_cannot_rearrange_a_checked_model(tmp_path, monkeypatch, lie):
    federation, honest = federation_in(tmp_path), envelope.task_of
    federation.train = add_one
    server = federation.server(bits=16)
    mean = server.round({"u": np.zeros(2), "v": np.ones(2)}).mean

    def lying(model, config):
        task = json.loads(honest(model, config))
        (u, in_u), (v, in_v) = task["outline"][1]
        task["outline"][1] = {
            "swap": [[u, in_v], [v, in_u]],
            "drop": [[u, in_u]],
            "reverse": [[v, in_v], [u, in_u]],
        }[lie]
        return json.dumps(task).encode()

    monkeypatch.setattr(envelope, "task_of", lying)
    with pytest.raises(DropoutError, match="each tensor under its own name"):
        server.round(mean)


@pytest.mark.parametrize("trick", ["an earlier number", "ending the run"])
def test_a_server_cannot_silence_the_warning(tmp_path, caplog, trick):
    caplog.set_level(logging.INFO)
    server = federation_in(tmp_path).server(bits=16)
    server._number = 100
    server.round(MODEL)
    assert "'a' starts a run from the server's own model" in caplog.text
    assert "cannot check" not in caplog.text
    if trick == "ending the run":
        server._coordinator._start_session = lambda terms: None  # and going on with it
        server.close()
        server._coordinator._feed = model_feed.ModelFeed(16)
    else:
        server._number, server._coordinator._last_numbers = 1, {}
    with suppress(DropoutError):  # A late round keeps nothing for its second sum.
        server.round({"w": MODEL["w"] + 9})
    assert "'a' cannot check this round's model" in caplog.text


def test_a_parcel_of_an_older_version_is_refused_under_a_handshake(tmp_path):
    """The adapters read those, and would neither keep nor check their model."""
    federation = federation_in(tmp_path)
    federation.server().round(MODEL)
    sent = envelope.from_bytes(Kind.SERVER_MESSAGE, federation.sent[-1][1])
    with pytest.raises(PeerError, match="its version must be 3"):
        Arrival(federation.own("c"), sent | {"version": b"2"})


def test_a_site_warns_of_a_mean_without_its_second_sum(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    federation = federation_in(tmp_path, "abcd", threshold=0.5)
    # In a first round, a site's eighth message is the second sum's ask.
    federation.lost = lambda name: name == "d" and sum(to == "d" for to, _ in federation.sent) == 8
    federation.train = add_one
    server = federation.server(bits=16)
    result = server.round(MODEL | {"b": np.zeros(2)})
    assert result.skipped == ("w",)
    server.round(result.mean)
    assert (
        "'a' cannot check this round's model. It is the mean of round 1 but for 'w'" in caplog.text
    )
    assert "has checked" not in caplog.text


def test_without_a_base_a_site_warns_of_an_older_mean(tmp_path, caplog):
    server = federation_in(tmp_path).server()
    first = server.round(MODEL).mean
    first_sum = server._coordinator._feed._last_sum
    server.round(server.round(first).mean)
    assert "cannot check" not in caplog.text
    server._coordinator._feed._last_sum = first_sum
    server.round(first)
    assert "mean of round 1, which is not the last that this site trained in" in caplog.text


@pytest.mark.parametrize("bits", [16, None])
def test_spoiled_metrics_do_not_stop_a_model_with_a_key_named_aux(tmp_path, caplog, bits):
    federation = federation_in(tmp_path)

    def train(name, model, config):
        loss = config["loss"] if name == "a" else 1.0
        return {"aux": {"head": model["aux"]["head"] + 1}}, 1, {"loss": loss or float("nan")}

    federation.train = train
    server, model = federation.server(bits=bits, metrics=["loss"]), {"aux": {"head": np.zeros(2)}}
    for loss in (1.0, None):
        model = server.round(model, {"loss": loss}).mean
    assert "cannot check" not in caplog.text
    assert server.round(model, {"loss": 1.0}).mean["aux"]["head"].tolist() == [3.0, 3.0]
    assert "'b' cannot check this round's model" in caplog.text


@pytest.mark.parametrize("bits", [16, None])
def test_a_site_warns_of_its_own_model_in_another_order(tmp_path, caplog, bits):
    federation = federation_in(tmp_path)
    federation.train = add_one
    server = federation.server(bits=bits)
    mean = server.round({"u": np.zeros(2), "v": np.ones(2)}).mean
    server.round(mean)
    assert "'a' cannot check" not in caplog.text
    server.round(dict(reversed(mean.items())))
    assert "'a' cannot check this round's model" in caplog.text


def lying_in_round_one(monkeypatch, change):
    """The server opens its first round with `change(like)` as further arguments."""
    honest = Aggregator.open_round

    def open_round(self, number, **options):
        return honest(self, number, **options | (change(options["like"]) if number == 1 else {}))

    monkeypatch.setattr(Aggregator, "open_round", open_round)
    monkeypatch.setattr(model_feed, "_have_one_form", lambda *models: True)


def test_a_sum_without_a_base_must_have_the_form_of_the_sites_model(tmp_path, monkeypatch):
    federation = federation_in(tmp_path)
    federation.train = add_one
    lying_in_round_one(monkeypatch, lambda like: {"like": dict(reversed(like.items()))})
    server = federation.server()
    mean = server.round({"u": np.zeros(2), "v": np.ones(2)}).mean
    with pytest.raises(DropoutError, match="not those of the site's model, in order"):
        server.round(mean)


def test_a_site_refuses_bits_without_a_base(tmp_path, monkeypatch):
    lying_in_round_one(monkeypatch, lambda like: {"bits": 16})
    with pytest.raises(DropoutError, match="must have its model as the base"):
        federation_in(tmp_path).server().round(MODEL)


def test_a_site_that_is_still_training_when_the_run_ends_keeps_no_update(tmp_path):
    federation = federation_in(tmp_path)

    def train(name, model, config):
        server.close()
        return shift(name, model, config)

    federation.train, server = train, federation.server(bits=16)
    with pytest.raises(DropoutError):
        server.round(MODEL)
    assert (federation.trained, list(tmp_path.rglob("*.update"))) == (["a"], [])


def test_a_checked_model_that_is_sent_again_brings_no_warning(tmp_path, caplog):
    federation = federation_in(tmp_path)
    server = federation.server(bits=16)
    mean = server.round(MODEL).mean
    server.round(mean)
    server.round(mean)
    assert "cannot check" not in caplog.text


def test_a_site_that_cannot_check_for_lack_of_keys_takes_the_whole_model(tmp_path, caplog):
    federation = federation_in(tmp_path)
    server = federation.server(bits=16)
    mean = server.round(MODEL).mean
    NodeFile.open(*federation.own("a").runs.node_files()).erase_keys()
    server._coordinator._keying.end(list)  # so that the next round starts with a handshake
    assert server.round(mean).nodes == tuple("abc")
    assert "'a' cannot check this round's model" in caplog.text


def test_a_mean_with_other_ties_than_its_patch_goes_unchecked(tmp_path, caplog):
    """Fixed words know no ties, so their patch would give the sites two separate tensors."""
    federation = federation_in(tmp_path)
    federation.train = add_one
    server = federation.server()
    mean = server.round(dict.fromkeys(("in", "out"), np.ones(2))).mean
    assert server.round(dict.fromkeys(mean, mean["in"])).nodes == tuple("abc")
    assert "the sites cannot check this model" in caplog.text


def test_a_site_with_a_new_node_file_brings_a_new_handshake_at_once(tmp_path):
    federation = federation_in(tmp_path, "abcd", threshold=0.5)
    server = federation.server()
    model = server.round(MODEL).mean
    (path,) = federation.own("d").runs.node_files()
    path.unlink()
    counted = ["".join(server.round(model).nodes) for _ in range(2)]
    assert counted == ["abc", "abcd"]


@pytest.mark.parametrize("days", [0.0, float("nan")])
def test_a_greeting_with_an_impossible_key_age_is_refused(tmp_path, monkeypatch, days):
    server = federation_in(tmp_path).server()
    monkeypatch.setattr(SiteFolder, "max_key_days", days)
    with pytest.raises(DropoutError, match="a: the site's greeting is damaged"):
        server.round(MODEL)


@pytest.mark.parametrize("fails", [False, True])
def test_a_budget_pays_nothing_for_a_round_whose_keys_went_meanwhile(tmp_path, fails):
    """Two debits after good training and one after a failure would show the server which it was."""
    federation = federation_in(tmp_path, rules={"budget": {"epsilon": 10, "delta": 1e-5}})

    def train(name, model, config):
        server.close()
        if fails:
            raise ValueError("a row is bad")
        return model, 1

    federation.train, server = train, federation.server(noise=Noise(2.0, 1.0))
    with pytest.raises(DropoutError, match=f"a: {FAILED}"):
        server.round(MODEL)
    assert federation.own("a").rules.budget.spent == 0
