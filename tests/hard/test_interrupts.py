"""After an interrupt at any line, a call has either happened or not, and the round can finish."""

import io
import sys
from itertools import count
from linecache import getline

import numpy as np
import pytest
from parties import Parties

from secagg import Collector

VALUES = np.ones(300, np.float32)
# The code that decides what has happened. What it calls either returns or raises.
WATCHED = ("_node/round.py", "_node/sender.py", "_node/second_sum.py", "_node/node_file.py")
WATCHED += ("_node/guard.py", "_aggregator/collector.py", "_base/interrupts.py")


def interrupted(call, at):
    """Return what `call` returns, or None if it had a line number `at` to be stopped at."""
    lines = count()

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.endswith(WATCHED) or frame.f_code.co_name == "__del__":
            return None
        # A signal is handled in no line that only leaves a `with` block, but a tracer could be.
        is_exit = frame.f_lineno in entered.setdefault(id(frame), set()) and is_with(frame)
        entered[id(frame)].add(frame.f_lineno)
        if event == "line" and not is_exit and next(lines) == at:
            raise KeyboardInterrupt
        return trace

    def is_with(frame):
        return getline(frame.f_code.co_filename, frame.f_lineno).lstrip().startswith("with ")

    entered = {}
    sys.settrace(trace)
    try:
        return call()
    except KeyboardInterrupt:
        return None
    finally:
        sys.settrace(None)


def test_protect(tmp_path):
    parties = Parties(tmp_path)
    for at in count():
        collector = parties.hub.open_round(at, like=VALUES)
        joined = parties.node("a").join(collector.request)
        upload = interrupted(lambda: joined.protect(VALUES), at)  # noqa: B023
        assert joined.spent == (upload is not None)
        assert collector.add(upload or joined.protect(VALUES)) == "a"
        if upload:
            break
    assert at > 50
    assert len(parties.node("a").log()) == at + 1


def test_a_second_sum(tmp_path):
    parties = Parties(tmp_path, "ab", min_nodes=2)
    collector = parties.hub.open_round(1, like=VALUES, bits=8)
    for name in "ab":
        collector.add(parties.upload(name, collector, VALUES))
    ask, node = collector.follow_ups()["a"], parties.node("a")
    replies = (interrupted(lambda: node.answer(ask, values=VALUES), at) for at in count())
    stops, reply = next((stops, reply) for stops, reply in enumerate(replies) if reply)
    assert stops > 50
    assert collector.add(reply) == "a"


@pytest.mark.parametrize("carry", [bytes, io.BytesIO])
def test_add(tmp_path, carry):
    parties = Parties(tmp_path)
    collector = parties.hub.open_round(1, like=VALUES)
    collector.save(tmp_path / "empty")
    uploads = [parties.upload(name, collector, VALUES) for name in "abc"]
    for at in count():
        collector = Collector.load(tmp_path / "empty", parties.hub)
        sender = interrupted(lambda: collector.add(carry(uploads[0])), at)  # noqa: B023
        for upload in uploads:
            collector.add(upload)
        assert (collector.finish().mean == 1).all()
        if sender:
            break
    assert at > 10
