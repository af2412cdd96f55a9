"""Messages that pass through files, a bounded part at a time."""

import io
import os
import threading
import tracemalloc

import numpy as np
import pytest
from parties import Parties

from secagg import Collector, PeerError, RangeError, StorageError, UsageError, drive
from secagg._aggregator import asks as asks_module

LARGE = 2_300_001  # several windows and blocks in any words


def ramp(count=LARGE):
    return np.linspace(-1, 1, count, dtype=np.float32)


def streamed(parties, name, collector, values):
    file = io.BytesIO()
    assert parties.node(name).join(collector.request).protect(values, into=file) == b""
    return file.getvalue()


@pytest.mark.parametrize(
    "options", [{}, {"clip": 4.0, "max_weight": 1}, {"bits": 32}], ids=["default", "clip", "sized"]
)
def test_streams_and_bytes_mix(tmp_path, options):
    parties = Parties(tmp_path, threshold=0.5)
    like = {"w": ramp(), "strided": ramp(1500 * 1501).reshape(1500, -1).T, "n": np.arange(5000)}
    collector = parties.hub.open_round(1, like=like, **options)

    def exchange(messages):
        for name, message in messages.items():
            node, file = parties.node(name), None if name == "a" else io.BytesIO()
            if message == collector.request:
                joined = node.join(message)
                if name == "b":
                    joined.precompute()
                reply = joined.protect(like, into=file)
            else:
                reply = node.answer(message, values=like, into=file)
            reply = reply or file.getvalue()
            yield name, reply if name == "c" else io.BytesIO(reply)

    result = drive(collector, exchange)
    assert result.nodes == ("a", "b", "c")
    for name, values in like.items():
        assert np.abs(result.mean[name] - values).max() < 1e-6


def test_a_pipe_carries_an_upload(tmp_path, scheme):
    parties = Parties(tmp_path, scheme=scheme)
    values = ramp(100_000 if scheme == "lom" else 20)
    collector = parties.hub.open_round(1, like=values)

    def send(name, descriptor):
        with open(descriptor, "wb", buffering=0) as file:
            parties.node(name).join(collector.request).protect(values, into=file)

    for name in "abc":
        reading, writing = os.pipe()
        sender = threading.Thread(target=send, args=(name, writing))
        sender.start()
        with open(reading, "rb", buffering=0) as file:
            assert collector.add(file) == name
        sender.join()
    assert collector.finish().mean == pytest.approx(values, abs=1e-6)


def test_each_side_holds_a_bounded_part_and_the_sum_once(tmp_path):
    parties, values, mib = Parties(tmp_path, "ab", min_nodes=2), ramp(12 * 2**20), 2**20
    like = dict(enumerate(np.split(values, 12)))
    collector = parties.hub.open_round(1, like=like)
    collector.save(tmp_path / "saved")
    assert (tmp_path / "saved").stat().st_size < 2000

    def peak_of(step):
        tracemalloc.start()
        try:
            step()
            return tracemalloc.get_traced_memory()[1] / mib
        finally:
            tracemalloc.stop()

    for name, total in (("a", 96), ("b", 0)):
        with (tmp_path / "upload").open("w+b") as file:
            joined = parties.node(name).join(collector.request)
            assert peak_of(lambda: joined.protect(like, into=file)) < 40  # noqa: B023
            file.seek(0)
            assert peak_of(lambda: collector.add(file)) < total + 40
    assert peak_of(lambda: collector.save(tmp_path / "saved")) < 8
    assert peak_of(lambda: Collector.load(tmp_path / "saved", parties.hub)) < 96 + 8
    firsts = {}
    assert peak_of(lambda: collector.finish(each=lambda n, t: firsts.update({n: t[0]}))) < 16
    assert firsts == pytest.approx({str(n): part[0] for n, part in like.items()}, abs=1e-6)


def test_a_bad_value_at_the_very_end_stops_the_first_byte(tmp_path):
    parties, values, file = Parties(tmp_path), ramp(), io.BytesIO()
    joined = parties.node("a").join(parties.hub.open_round(1, like=values).request)
    values[-1] = np.inf
    with pytest.raises(RangeError):
        joined.protect(values, into=file)
    for unfit in (io.StringIO(), "a path", io.BufferedReader(io.BytesIO())):
        with pytest.raises(UsageError, match="binary file"):
            joined.protect(ramp(), into=unfit)
    assert not file.getvalue()
    assert not joined.spent


def test_the_round_is_spent_before_the_first_byte_and_a_cut_stream_is_not_made_again(tmp_path):
    parties = Parties(tmp_path)
    joined = parties.node("a").join(parties.hub.open_round(1, like=ramp(9)).request)

    class FullDisk:
        def write(self, data):
            assert joined.spent
            raise OSError(28, "No space left on device")

    with pytest.raises(StorageError, match="cut short"):
        joined.protect(ramp(9), into=FullDisk())
    with pytest.raises(UsageError, match="already protected"):
        joined.protect(ramp(9), into=io.BytesIO())


def test_a_refused_or_cut_stream_changes_nothing(tmp_path):
    parties, values = Parties(tmp_path), ramp(1_200_000)
    collector = parties.hub.open_round(1, like=values)
    first, second, third = (streamed(parties, name, collector, values) for name in "abc")
    collector.add(io.BytesIO(first))
    flipped, block = bytearray(second), 2**22
    flipped[-2000] ^= 1
    swapped = second[:block] + second[2 * block :][:999] + second[block + 999 :]
    for bad in (second[:100], second[:-1], second[:5_000_000], second + b"\0", flipped, swapped):
        with pytest.raises(PeerError):
            collector.add(io.BytesIO(bad))
    assert collector.pending == ("b", "c")
    for upload in (first, second, third):
        collector.add(io.BytesIO(upload))
    assert np.abs(collector.finish().mean - values).max() < 1e-6


def test_many_asks_are_made_on_demand_from_shares_on_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(asks_module, "_HELD_BYTES", 1000)
    monkeypatch.setattr("secagg._aggregator.spool.IN_MEMORY_BYTES", 1000)
    parties = Parties(tmp_path, "abcde", threshold=0.5)
    collector = parties.hub.open_round(1, like=1.0)
    for name in "abcd":
        collector.add(parties.upload(name, collector, 2.0))
    parties.answer(collector, collector.follow_ups())
    asks = collector.follow_ups()
    assert asks["a"] != asks["a"]  # each has a nonce of its own
    parties.answer(collector, asks)
    assert collector.finish().mean == 2
