import copy
import pickle

import pytest
from parties import Parties

from secagg import DropoutError, PeerError, UsageError, drive


def test_a_refused_reply_is_a_dropout(tmp_path):
    parties = Parties(tmp_path, "abcde", threshold=0.5)
    collector = parties.hub.open_round(1, like=1.0)
    honest = parties.exchange(collector, dict(zip("abcde", [1.0, 2.0, 3.0, 8.0, 9.0], strict=True)))

    def exchange(messages):
        for name, reply in honest(messages):
            yield name, {"d": reply[:-1], "e": PeerError("no route")}.get(name, reply)

    result = drive(collector, exchange)
    assert (result.nodes, result.mean) == (("a", "b", "c"), 2)


def test_it_gives_the_reasons_and_then_asks_only_the_silent(tmp_path):
    parties, asked = Parties(tmp_path), []
    collector = parties.hub.open_round(1, like=1.0)
    early, late = (parties.exchange(collector, dict.fromkeys(names, 4.0)) for names in ("ab", "c"))
    with pytest.raises(DropoutError, match="\nc: its disk is full") as caught:
        drive(collector, lambda messages: [*early(messages), ("c", PeerError("its disk is full"))])
    assert caught.value.pending == ("c",)
    assert (
        drive(collector, lambda messages: asked.append(list(messages)) or late(messages)).mean == 4
    )
    assert asked == [["c"]]


def test_parties_say_why_they_cannot_be_pickled(tmp_path):
    parties = Parties(tmp_path)
    collector = parties.hub.open_round(1, like=1.0)
    for party in (parties.hub, collector, parties.node("a").join(collector.request)):
        for duplicate in (pickle.dumps, copy.copy, copy.deepcopy):
            with pytest.raises(UsageError, match="another process"):
                duplicate(party)
