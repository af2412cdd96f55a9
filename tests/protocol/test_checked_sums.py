"""Under a handshake a node gets the round's result from its patch, and refuses any other patch."""

import io
import random
from collections import namedtuple
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import tag_model
import torch
from blake3 import blake3
from parties import Parties

from secagg import Collector, Noise, PeerError, UsageError, apply_patch, drive, make_patch
from secagg._aggregator.collector import patch_without_aux
from secagg._codec import wire
from secagg._codec.kinds import Kind
from secagg._native import vectors
from secagg._node.round import protect_via_draft
from secagg._protocol.header import Header
from secagg._protocol.keys import derive
from secagg._protocol.proof import proof_of
from secagg._protocol.second_sum import SecondSum
from secagg._values import encoder
from secagg._values.layout import Layout
from secagg._values.parts import parts_of, tag_runs
from secagg._values.patch import Patch, write_patch
from secagg._values.result import entries_of, sums_of
from secagg._values.words import PlainWords

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

WEIGHTS = {"a": 10, "b": 200, "c": 3, "d": 41}
ENCODINGS = {
    "fixed": {},
    "clipped": {"clip": 8.0, "max_weight": 200},
    "8 bits": {"bits": 8},
    "16 bits": {"bits": 16},
    "32 bits": {"bits": 32},
    "noise": {"noise": Noise(0.5, 1.0)},
    "noise in 64 bits": {"noise": Noise(1e6, 1.0)},
}


def model(count=4099):
    rng = np.random.default_rng(0)
    tied = rng.normal(size=count).astype(np.float32)
    return {
        "in": tied,
        "out": tied,
        "turned": rng.normal(size=(17, 19)).astype(np.float32).T,
        "brain": rng.normal(size=301).astype(ml_dtypes.bfloat16),
        "frozen": rng.normal(size=300).astype(np.float32),
        "bias": rng.normal(size=3),
        "running_var": np.abs(rng.normal(size=260)).astype(np.float32),
        "steps": np.arange(257),
        "empty": np.zeros((0, 2), np.float32),
    }


def trained(base, seed, pace=0.01):
    rng = np.random.default_rng(seed)
    new = dict(base)
    for name in ("in", "turned", "brain", "bias", "running_var"):
        new[name] = (base[name] + pace * rng.normal(size=base[name].shape)).astype(base[name].dtype)
    return new | {"out": new["in"]}


def run(parties, number, base, options, names="abc", pace=0.01, **more):
    """One round with aux vars, in which only `names` upload. Returns its collector."""
    has_base = "bits" in options or "noise" in options
    updates = {name: trained(base, [number, ord(name)], pace) for name in names}
    aux = {name: {"loss": np.float64(ord(name) / 100)} for name in names}
    start = base if has_base else None
    collector = parties.hub.open_round(
        number, like=base, aux_like=aux[names[0]], base=start, **options, **more
    )
    drive(collector, parties.exchange(collector, updates, weights=WEIGHTS, aux=aux, base=start))
    return collector


def assert_same(one, other):
    assert one.keys() == other.keys()
    for name in one:
        assert (one[name].dtype, one[name].tobytes()) == (other[name].dtype, other[name].tobytes())


def with_checksum(body):
    return bytes(body) + blake3(bytes(body)).digest()


def rewritten(collector, *, entries=None, counted=None, sums=None, request=None):
    """The round's patch as a server that lies could write it."""
    result = collector.finish()
    entries = entries_of(result) if entries is None else entries
    proof = proof_of(
        request or collector.request,
        collector._tally.counted() if counted is None else counted,
        sums or sums_of(result),
        {entry.name for entry in entries},
        has_aux=True,
    )
    return write_patch(collector._base.digest, entries, None, list(proof))


@pytest.fixture
def parties(tmp_path):
    return Parties(tmp_path, "abcd", handshake=True, threshold=0.5).shake_hands()


@pytest.fixture(scope="module", params=ENCODINGS)
def rounds(request, tmp_path_factory):
    """Two rounds from one base, each with a dropout. If sized, both have a second sum."""
    folder, base, options = tmp_path_factory.mktemp("checked"), model(), ENCODINGS[request.param]
    parties = Parties(folder, "abcd", handshake=True, threshold=0.5).shake_hands()
    first = run(parties, 1, base, options)
    if "bits" in options:  # Some tensors fit the first sum, one outgrows it, and some are idle.
        idle = {"frozen": 1.0, "steps": 1.0}
        scales = first.finish().scales | {"turned": 1e-9} | idle
        options = options | {"scales": scales}
    return parties, base, first, run(parties, 2, base, options, "abd")


def test_verify_gives_the_rounds_result_even_to_a_node_that_did_not_count(rounds):
    parties, base, *collectors = rounds
    for collector, name in zip(collectors, "dc", strict=True):
        result, patch = collector.finish(), collector.patch()
        checked = parties.node(name).verify(patch, base=base)
        assert_same(checked.mean, result.mean)
        assert_same(checked.mean, apply_patch(patch, base=base))
        assert_same(checked.sum, result.sum)
        assert_same(checked.change, result.change)
        for fact in ("nodes", "scales", "total_weight", "skipped", "error_bounds", "aux", "digest"):
            assert getattr(checked, fact) == getattr(result, fact)
        assert (checked.round, checked.tag) == (collector.round, "")
        assert checked.digest == collector.digest
        assert name not in checked.nodes


@pytest.mark.parametrize("changes", [40, pytest.param(2000, marks=pytest.mark.long)])
def test_a_patch_that_is_changed_anywhere_is_refused(rounds, changes):
    """Half of the changes hit the list or the proof, which are a small share of the bytes."""
    parties, base, _, collector = rounds
    patch, rng, node = collector.patch(), random.Random(changes), parties.node("a")
    opened, end = Patch(patch), len(patch) - 32
    words = range(min(each.start for each in opened.listed.values()), end - len(opened.proof()))
    rest = [*range(words.start), *range(words.stop, end)]
    for _ in range(changes):
        body, at = bytearray(patch[:end]), rng.choice(rng.choice((words, rest)))
        body[at] ^= rng.choice((1, 0x80, rng.randrange(1, 256)))
        with pytest.raises(PeerError):
            node.verify(with_checksum(body), base=base)


def test_each_tensor_and_each_word_of_the_head_is_covered(rounds):
    parties, base, _, collector = rounds
    patch, node = collector.patch(), parties.node("a")
    assert rewritten(collector) == patch
    places = []
    for name, listed in Patch(patch).listed.items():
        if size := len(Patch(patch).words(name)):
            places += [listed.start, listed.start + size - 1]
    for sums in sums_of(collector.finish()):
        start = patch.index(sums.head + sums.tags[0])
        places += [start + at for at in (0, 16, 32, *range(48, len(sums.head) + 1, 64))]
    for at in places:
        body = bytearray(patch[:-32])
        body[at] ^= 1
        with pytest.raises(PeerError, match="not the sum that the nodes sent"):
            node.verify(with_checksum(body), base=base)


def test_a_tag_plus_its_prime_is_refused(rounds):
    parties, base, _, collector = rounds
    patch = collector.patch()
    tags = [tag for sums in sums_of(collector.finish()) for tag in sums.tags if tag in patch]
    assert len(tags) >= 2
    for tag in tags:
        more = wire.uint(int.from_bytes(tag, "little") + tag_model.PRIMES[len(tag)], len(tag))
        with pytest.raises(PeerError, match="not the sum that the nodes sent"):
            parties.node("a").verify(with_checksum(patch[:-32].replace(tag, more)), base=base)


def test_another_list_of_nodes_is_refused(rounds):
    parties, base, _, collector = rounds
    for counted, reason in (
        ([0, 1, 2], "its nodes"),
        ([0, 1, 2, 3], "its nodes"),
        ([0, 1], "terms do not allow"),
        ([], "terms do not allow"),
        ([0, 1, 7], "terms do not allow"),
    ):
        with pytest.raises(PeerError, match=reason):
            parties.node("a").verify(rewritten(collector, counted=counted), base=base)


def test_a_sum_from_another_round_is_refused(rounds):
    parties, base, first, second = rounds
    node = parties.node("a")
    with pytest.raises(PeerError, match="not the sum"):
        node.verify(rewritten(second, request=first.request), base=base)
    if second.has_base:
        with pytest.raises(PeerError, match="another base"):
            node.verify(first.patch(), base=first.finish().mean)


@pytest.mark.parametrize("options", ENCODINGS.values(), ids=ENCODINGS)
def test_two_patches_added_together_are_refused(tmp_path, options):
    """The words and the tags both add up, in two rounds that differ only in their number."""
    parties, base = Parties(tmp_path, handshake=True).shake_hands(), model()
    if "bits" in options:
        options = options | {"scales": run(parties, 0, base, options).finish().scales}
    first, second = (run(parties, number, base, options) for number in (1, 2))
    for addend in (second, first):
        (total,) = first._state.totals.values()
        before = bytes(total)
        first._format.scheme.add(total, bytes(*addend._state.totals.values()))
        first._tally._first_sum = first._result = first._latest = None
        first._tally.first_sum().to_sum_again = {}  # Doubled sizes would call for a second sum.
        patch = first.patch()
        with pytest.raises(PeerError, match="not the sum that the nodes sent"):
            parties.node("a").verify(patch, base=base)
        total[:] = before


def test_how_words_become_values_is_not_the_servers_to_say(parties):
    base = model()
    collector = run(parties, 1, base, {"bits": 16})
    honest = {entry.name: entry for entry in entries_of(collector.finish())}
    one = honest["turned"]
    for entries in (
        honest | {"turned": one._replace(coding=replace(one.coding, factor=one.coding.factor * 2))},
        honest | {"turned": one._replace(coding=replace(one.coding, non_negative=True))},
        honest | {"frozen": honest["bias"]._replace(name="frozen")},
        {name: entry for name, entry in honest.items() if name != "turned"},
        {name: entry for name, entry in honest.items() if name != "out"},
    ):
        with pytest.raises(PeerError, match="names, shapes or steps"):
            parties.node("a").verify(rewritten(collector, entries=[*entries.values()]), base=base)


def test_a_proof_has_one_form(parties):
    base = model()
    collector = run(parties, 1, base, {})
    proof, entries = bytes(Patch(collector.patch()).proof()), entries_of(collector.finish())
    request, nodes = wire.blob(collector.request), wire.bitmap([0, 1, 2])
    rest = proof.removeprefix(request + wire.blob(nodes) + b"\0\1")
    for middle, end, reason in (
        (wire.blob(nodes + b"\0") + b"\0\1", b"", "spare bytes"),
        (wire.blob(nodes) + b"\1\1", b"", "where the sizes call for none"),
        (wire.blob(nodes) + b"\2\1", b"", "a flag"),
        (wire.blob(nodes) + b"\0\2", b"", "a flag"),
        (wire.blob(nodes) + b"\0\1", b"\0", "left over"),
    ):
        patch = write_patch(b"", entries, None, [request, middle, rest, end])
        with pytest.raises(PeerError, match=reason):
            parties.node("a").verify(patch, base=base)


def test_a_tensor_cannot_be_listed_with_fewer_words_than_were_summed(parties):
    """Zeros add nothing to a hash, so the tag alone would not miss them."""
    values = np.array([1.0, 0.0])
    collector = parties.hub.open_round(1, like=values)
    (entry,) = entries_of(
        drive(collector, parties.exchange(collector, dict.fromkeys("abc", values)))
    )
    short = entry._replace(shape=(1,), words=lambda: entry.words()[: entry.coding.word_bytes])
    with pytest.raises(PeerError, match="values of 'values'"):
        parties.node("a").verify(rewritten(collector, entries=[short]), base=values)


def test_idle_tensors_cost_no_narrow_words_and_leave_their_neighbours_checked(parties):
    base = {"running_var": np.ones(300), "frozen": np.ones(50_000), "bias": np.ones(2)}
    scales = {"running_var": 1.0, "frozen": 1.0}
    collector = parties.hub.open_round(1, like=base, base=base, bits=8, scales=scales)
    updates = dict.fromkeys("abc", base | {"bias": np.zeros(2)})
    drive(collector, parties.exchange(collector, updates, base=base))
    assert len(collector.patch()) < 50_000 < collector.upload_size
    assert parties.node("a").verify(collector.patch(), base=base).mean["bias"].tolist() == [0, 0]


def test_a_patch_cannot_name_another_base_than_its_request(parties):
    """`apply_patch` would put the true change on top of that other base."""
    base = model()
    collector = run(parties, 1, base, {"bits": 16})
    proof = Patch(collector.patch()).proof()
    patch = write_patch(bytes(32), entries_of(collector.finish()), None, [proof])
    with pytest.raises(PeerError, match="not the sum that the nodes sent"):
        parties.node("a").verify(patch, base=base)


def test_a_signed_request_that_no_node_would_join_is_refused_before_any_word(parties):
    base = {"x": np.zeros(300), "y": np.ones(300)}
    collector = parties.hub.open_round(1, like=base, base=base, bits=16)
    drive(collector, parties.exchange(collector, dict.fromkeys("abc", base), base=base))
    layout = collector._request.layout
    x, y = layout.declared.values()
    for declared, changes, reason in (
        ([x, y], layout.changes._replace(slack=1), "breaks the session's policy"),
        ([x, y._replace(tied_to="x")], layout.changes, "does not fit its own base"),
    ):
        request = replace(collector._request, layout=Layout(declared, None, 4, changes))
        patch = rewritten(collector, request=request.signed_by(parties.identities["hub"]))
        with pytest.raises(PeerError, match=reason):
            parties.node("a").verify(patch, base=base)


def test_a_checked_result_does_not_follow_the_callers_buffer(parties):
    """`sum` is decoded on first use, which may be long after the check."""
    base = model()
    collector = run(parties, 1, base, {})
    buffer = bytearray(collector.patch())
    checked = parties.node("a").verify(buffer, base=base)
    buffer[:] = bytes(len(buffer))
    assert_same(checked.sum, collector.finish().sum)


def test_every_part_has_a_prime_wider_than_its_words(rounds):
    """Adding a prime to a word is the one change that a tag modulo that prime cannot see."""
    layout = rounds[3]._request.layout
    for part in parts_of(layout):
        widths = [layout.encodings[name].word_bits for name in part.tensors] or [512]
        assert tag_model.PRIMES[part.tag_bytes] > 2 ** max(widths)
        assert 8 * part.tag_bytes >= tag_model.PRIMES[part.tag_bytes].bit_length() + 64


def test_a_wide_word_plus_the_narrow_prime_is_refused(parties):
    values = np.zeros(5000, np.float32)
    collector = parties.hub.open_round(1, like=values)
    drive(collector, parties.exchange(collector, dict.fromkeys("abc", values)))
    body, at = bytearray(collector.patch()[:-32]), Patch(collector.patch()).listed["values"].start
    body[at : at + 8] = wire.uint(2**61 - 1, 8)
    with pytest.raises(PeerError, match="values of 'values'"):
        parties.node("a").verify(with_checksum(body), base=values)


@pytest.fixture
def plain_tags(monkeypatch):
    """The sum tags of each message, by part, before their masks. The spoil word comes last."""
    messages, original = [], PlainWords.sum_tags

    def noting(words):
        tags, parts = original(words), []
        rest = io.BytesIO(tags)
        for each in tag_runs(parts_of(words._layout)):
            parts += [rest.read(each.word_bytes) for _ in range(each.count)]
        messages.append([int.from_bytes(part, "little") for part in parts])
        return tags

    monkeypatch.setattr(PlainWords, "sum_tags", noting)
    return messages


def test_no_pad_serves_twice(tmp_path, plain_tags):
    """With no change and no weight every hash is zero, so each tag is its pad."""
    parties = Parties(tmp_path, handshake=True).shake_hands()
    values, aux = {"x": np.zeros(300), "y": np.zeros(300), "z": np.zeros(2)}, np.zeros(2)
    for tag in ("one", "other"):
        scales = {"x": 1.0, "y": 1.0}
        collector = parties.hub.open_round(
            1, tag=tag, like=values, aux_like=aux, bits=8, scales=scales
        )
        for name in "abc":
            parties.upload(name, collector, values, aux=aux, weight=0)
    primes = [2**521 - 1] * 3 + [2**61 - 1] * 2
    pads = [tag % p for tags in plain_tags for tag, p in zip(tags[:-1], primes, strict=True)]
    assert len(set(pads)) == len(pads) == 30


def test_a_second_sum_has_pads_of_its_own_and_each_head_is_as_specified(tmp_path, plain_tags):
    parties, values = Parties(tmp_path, handshake=True).shake_hands(), np.ones(300)
    collector = parties.hub.open_round(1, like=values, bits=16)
    drive(collector, parties.exchange(collector, dict.fromkeys("abc", values), weights=WEIGHTS))
    group_key = parties.node("a")._file.handshakes()[0].group_key
    key = derive(group_key, collector._tally.second_sum.format.digest, b"secagg sum tag")
    for position, (name, tags) in enumerate(zip("abc", plain_tags[3:], strict=True)):
        expected = tag_model.hash_of(key, 0, 80, [0, 0, WEIGHTS[name]])
        assert (expected + tag_model.pad(key, 0, 80, position) - tags[0]) % (2**521 - 1) == 0


@pytest.mark.parametrize("scheme", ["lom", "jl"])
@pytest.mark.parametrize("how", ["whole", "precomputed", "streamed"])
def test_tags_travel_masked_however_an_upload_is_made(tmp_path, plain_tags, scheme, how):
    parties = Parties(tmp_path, handshake=True, scheme=scheme).shake_hands()
    base = {"w": np.zeros(257, np.float32), "b": np.zeros(2)}
    collector = parties.hub.open_round(1, like=base, base=base, bits=8, scales={"w": 3.0})
    for name in "abc":
        joined = parties.node(name).join(collector.request, base=base)
        file = io.BytesIO() if how == "streamed" else None
        if how == "precomputed":
            joined.precompute()
        upload = joined.protect({key: each + 1 for key, each in base.items()}, into=file)
        upload = upload or file.getvalue()
        assert not any(wire.uint(tag % 2**128, 16) in upload for tag in plain_tags[-1][:-1])
        collector.add(io.BytesIO(upload) if file else upload)
    collector.save(tmp_path / "round")
    patch = Collector.load(tmp_path / "round", parties.hub, base=base).patch()
    checked = parties.node("a").verify(io.BytesIO(patch), base=base)
    assert_same(checked.mean, collector.finish().mean)
    assert checked.mean["b"].tolist() == [1.0, 1.0]


def test_tags_have_masks_that_cover_nothing_else(tmp_path, plain_tags):
    """The upload starts with a word of zero, so there it shows the bare mask."""
    parties, values = Parties(tmp_path, handshake=True).shake_hands(), np.zeros(2)
    collector = parties.hub.open_round(1, like=values)
    payload = parties.upload("a", collector, values)[collector._format.payload]
    start = collector._request.layout.vector.size
    mask = int.from_bytes(payload[start : start + 16], "little") - plain_tags[0][0]
    assert wire.uint(mask % 2**128, 16) not in payload


def test_joye_libert_with_a_dropout_and_a_second_sum(tmp_path):
    parties = Parties(tmp_path, "abcd", handshake=True, scheme="jl", threshold=0.5).shake_hands()
    base = {"w": np.zeros(257, np.float32)}
    collector = parties.hub.open_round(1, like=base, base=base, bits=8, scales={"w": 1e-3})
    updates = {name: {"w": base["w"] + ord(name)} for name in "abd"}
    result = drive(collector, parties.exchange(collector, updates, base=base))
    assert_same(parties.node("c").verify(collector.patch(), base=base).mean, result.mean)


def test_tags_cover_words_that_are_written_in_many_windows(tmp_path):
    parties, base = Parties(tmp_path, handshake=True).shake_hands(), np.zeros(1_100_000, np.float32)
    for number, options in enumerate(({}, {"noise": Noise(1e6, 1.0), "base": base})):
        collector = parties.hub.open_round(number, like=base, **options)
        assert collector.upload_size > 2**23
        for name in "abc":
            joined, file = (
                parties.node(name).join(collector.request, base=options.get("base")),
                io.BytesIO(),
            )
            joined.protect(base + 1, into=file)
            collector.add(file.getvalue())
        checked = parties.node("a").verify(collector.patch(), base=base)
        assert checked.mean.tobytes() == collector.finish().mean.tobytes()


def test_a_node_that_sends_random_words_sends_a_random_tag(tmp_path, plain_tags):
    """An honest tag stays under 2^128 / 3. All of 24 random ones do once in 10^11 times."""
    parties = Parties(tmp_path, handshake=True).shake_hands()
    values = {str(index): np.ones(257) for index in range(24)}
    collector = parties.hub.open_round(1, like=values, bits=8, scales=dict.fromkeys(values, 1.0))
    for name, weight in (("a", 1), ("b", 100)):
        parties.upload(name, collector, values, weight=weight)
    within, over = (max(tags[1:-1]) for tags in plain_tags)
    assert within < 2**128 // 3 < over
    assert [tags[-1] for tags in plain_tags] == [0, 0]  # The spoil word does not tell of it.


def upload_with_loss(parties, name, collector, values, *, spoiled):
    return protect_via_draft(
        parties.node(name).join(collector.request),
        values,
        weight=1,
        aux={"loss": 1.0},
        spoiled=spoiled,
        progress=None,
        into=None,
        before_spending=len,
    )


def test_spoiled_aux_vars_come_back_as_missing(tmp_path, plain_tags):
    parties, values = Parties(tmp_path, handshake=True).shake_hands(), np.ones(2)
    collector = parties.hub.open_round(1, like=values, aux_like={"loss": 0.0})
    for name in "abc":
        spoiled = ["aux/loss"] if name == "b" else []
        collector.add(upload_with_loss(parties, name, collector, values, spoiled=spoiled))
    checked = parties.node("a").verify(collector.patch(), base=values)
    assert (checked.aux, checked.mean.tolist()) == (None, [1.0, 1.0])
    with pytest.raises(PeerError, match="values of 'aux/loss'"):
        parties.node("a").verify(rewritten(collector), base=values)


def test_a_node_that_spoils_sends_a_random_word_and_a_random_tag(tmp_path, plain_tags, monkeypatch):
    """A fixed word would count those that spoiled, and a true tag would tell of the others' sum."""
    parties, values = Parties(tmp_path, handshake=True).shake_hands(), np.ones(2)
    collector = parties.hub.open_round(1, like=values, aux_like={"loss": 0.0})
    monkeypatch.setattr(encoder, "random_words", lambda layout, name, may_wrap: bytes(16))
    for name in "ab":
        upload_with_loss(parties, name, collector, values, spoiled=["aux/loss"])
    assert len({0, *(tags[-1] for tags in plain_tags)}) == 3
    group_key = parties.node("a")._file.handshakes()[0].group_key
    key = derive(group_key, collector.digest, b"secagg sum tag")
    true_tag = tag_model.pad(key, 2, 80, 0)  # as the words are zero
    assert (plain_tags[0][2] - true_tag) % (2**521 - 1) != 0


def test_a_server_can_withhold_aux_vars_but_no_part_of_the_model(parties):
    base = model()
    collector = run(parties, 1, base, {"bits": 16})
    checked = parties.node("a").verify(patch_without_aux(collector), base=base)
    assert checked.aux is None
    assert_same(checked.mean, collector.finish().mean)

    odd = {"aux": {"head": np.ones(2)}, "body": np.ones(2)}
    collector = parties.hub.open_round(2, like=odd)
    result = drive(collector, parties.exchange(collector, dict.fromkeys("abc", odd)))
    checked = parties.node("a").verify(patch_without_aux(collector), base=odd)
    assert checked.mean["aux"]["head"].tolist() == [1.0, 1.0]
    entries = entries_of(result)
    proof = proof_of(collector.request, [0, 1, 2], sums_of(result), ["body"], has_aux=False)
    with pytest.raises(PeerError, match="differ in 'aux/head'"):
        parties.node("a").verify(write_patch(b"", entries, None, list(proof)), base=odd)


def test_a_model_tensor_cannot_be_tied_to_an_aux_var(parties):
    values, aux = {"w": np.ones(2)}, {"m": np.full(2, 9.0)}
    honest = parties.hub.open_round(1, like=values, aux_like=aux, aux_weighted=True, bits=16)
    w, m = honest._request.layout.declared.values()
    layout = Layout([m, w._replace(tied_to=m.name)], None, 4, honest._request.layout.changes)
    signed = replace(honest._request, layout=layout).signed_by(parties.identities["hub"])
    proof = wire.blob(signed) + wire.blob(wire.bitmap(range(4))) + bytes(2)
    with pytest.raises(PeerError, match="ties 'w' to 'aux/m', which is an aux var"):
        parties.node("a").verify(write_patch(b"", [], None, [proof]), base=values)


def until_second_sum(parties, values, scales):
    collector = parties.hub.open_round(1, like=values, bits=16, scales=scales)
    for name in "abcd":
        collector.add(parties.upload(name, collector, values))
    while not collector.needs_values:
        asks = collector.follow_ups()
        parties.answer(collector, {} if collector.needs_values else asks)
    return collector, asks


def test_a_second_sum_is_whole_or_absent(parties):
    values = {"x": np.ones(300), "y": np.ones(300), "z": np.ones(300)}
    collector, asks = until_second_sum(parties, values, {"x": 5.0})
    partial = collector.finish(partial=True)
    checked = parties.node("a").verify(collector.patch(), base=values)
    assert checked.skipped == partial.skipped == ("y", "z")
    assert_same(checked.mean, partial.mean)
    for name, ask in asks.items():
        collector.add(parties.node(name).answer(ask, values=values))
    entries = entries_of(collector.finish())
    assert parties.node("a").verify(collector.patch(), base=values).skipped == ()
    with pytest.raises(PeerError, match="not the sum"):
        parties.node("a").verify(rewritten(collector, entries=entries[:2]), base=values)


def test_a_node_answers_only_the_second_sum_that_follows_from_the_sizes(tmp_path):
    parties = Parties(tmp_path, "abcd", handshake=True).shake_hands()
    values = {"x": np.ones(300), "y": np.ones(300), "z": np.ones(300)}
    collector, _ = until_second_sum(parties, values, {"x": 5.0})
    honest, first = collector._tally.second_sum, collector._tally.first_sum()
    doubled = bytearray(first.head)
    vectors.add(memoryview(doubled), first.head, first.layout.vector.head)

    def answer(ranges, head=first.head):
        asked = SecondSum(parties.session, honest.request, range(4), ranges, head + first.tags[0])
        header = Header.new(Kind.SECOND_SUM_ASK, honest.request, "a")
        ask = header.seal(collector._tally.keys, 0, asked.ask(collector.request))
        return parties.node("a").answer(ask, values=values)

    for ranges in (
        {"y": honest.ranges["y"]},
        {"x": 9.0} | honest.ranges,
        honest.ranges | {"z": 1.0},
    ):
        with pytest.raises(PeerError, match="do not follow from the sizes"):
            answer(ranges)
    with pytest.raises(PeerError, match="its sizes fail the check"):
        answer({name: 2 * scale for name, scale in first.scales.items()}, bytes(doubled))
    assert collector.add(answer(honest.ranges)) == "a"


def test_the_last_patch_can_be_checked_after_a_new_handshake_but_not_after_the_run(parties):
    base = model()
    patch = run(parties, 1, base, {"bits": 16}).patch()
    node = parties.shake_hands().node("a")
    assert node.verify(patch, base=base).round == 1
    node.erase_keys()
    with pytest.raises(PeerError, match="has erased them"):
        node.verify(patch, base=base)


def test_what_cannot_be_checked_is_refused_with_the_reason(tmp_path, parties):
    base = model()
    node, patch = parties.node("a"), run(parties, 1, base, {"bits": 16}).patch()
    with pytest.raises(PeerError, match="no round's sum"):
        node.verify(make_patch(trained(base, 1), base=base), base=base)
    with pytest.raises(PeerError, match="checksum"):
        node.verify(patch[:-1] + bytes([patch[-1] ^ 1]), base=base)
    with pytest.raises(UsageError, match="bytes"):
        node.verify("patch", base=base)
    for options, reason in (
        ({"handshake": True}, "another session"),
        ({"handshake": True, "scheme": "lattice"}, "off by a rounding error"),
        ({}, "only sums under a handshake"),
    ):
        with pytest.raises(PeerError, match=reason):
            Parties(tmp_path, **options).node("a").verify(patch, base=base)


@pytest.mark.filterwarnings("ignore:this round matches a named tuple")
@pytest.mark.parametrize("bits", [None, 16])
def test_the_result_has_the_containers_of_the_nodes_own_base(parties, bits):
    Layer = namedtuple("Layer", "weight bias")
    sent = {"layer": Layer(np.ones(300, np.float32), np.ones(2, np.float32)), "more": [np.ones(1)]}
    own = {"more": [torch.ones(1).double()], "layer": Layer(torch.ones(300), torch.ones(2))}
    base = sent if bits else None
    collector = parties.hub.open_round(1, tag="train", like=sent, bits=bits, base=base)
    drive(collector, parties.exchange(collector, dict.fromkeys("abc", sent), base=base))
    checked = parties.node("a").verify(collector.patch(), base=own)
    assert list(checked.mean) == ["more", "layer"]
    assert checked.tag == "train"
    assert torch.equal(checked.mean["layer"].weight, torch.ones(300))
    with pytest.raises(PeerError, match=r"another base|differ in 'more/0'"):
        parties.node("a").verify(collector.patch(), base={"layer": own["layer"]})
