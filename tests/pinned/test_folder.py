"""The folder that carries a study's messages."""

import logging
import math
import threading
import time

import pytest

from secagg import Identity, PeerError, Terms
from secagg._link import messages
from secagg._parties.abandoned import check_not_abandoned
from secagg._study import folder as module
from secagg._study.folder import ExchangeFolder

NAMES = ("../north", "south", "east")


def new_terms():
    return Terms(
        [Identity.generate(name).public for name in NAMES], Identity.generate("hub").public
    )


@pytest.fixture
def folder(tmp_path):
    return ExchangeFolder(tmp_path / "exchange", new_terms())


def send(folder, messages, timeout=math.inf):
    return dict(folder.exchange(messages, timeout))


def serving(folder, name, handle):
    thread = threading.Thread(target=folder.serve, args=(name, handle), daemon=True)
    thread.start()
    return thread


def test_each_site_gets_its_own_messages_until_the_study_is_over(folder, tmp_path):
    other = ExchangeFolder(tmp_path / "exchange", new_terms())
    outsider = serving(other, "south", pytest.fail)
    sites = [serving(folder, n, lambda message, n=n: message + n.encode()) for n in NAMES]
    for message in b"one", b"":
        assert send(folder, dict.fromkeys(NAMES, message)) == {
            n: message + n.encode() for n in NAMES
        }
    folder.finish()
    for site in sites:
        site.join(20)
    assert [site.is_alive() for site in (*sites, outsider)] == [False, False, False, True]
    other.finish()
    assert [path.suffix for path in tmp_path.rglob("*.*")] == [".finished"] * 2


def test_the_server_says_whom_it_waits_for_and_gives_up_in_time(
    folder, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(module, "_FIRST_NOTICE", 0.5)
    serving(folder, "south", bytes)
    with caplog.at_level(logging.INFO, "secagg.study"):
        assert send(folder, {"south": b"a", "east": b"b"}, timeout=2) == {"south": b"a"}
    assert any(each.startswith("waiting for 'east', for") for each in caplog.messages)
    assert list(tmp_path.rglob("*.message")) == []
    folder.finish()


def test_the_last_message_is_not_waited_for_without_end(folder, monkeypatch):
    monkeypatch.setattr(messages, "END_SECONDS", 0.1)
    assert send(folder, {"east": messages.SiteTask(messages.END, None, {}).to_bytes()}) == {}


def test_a_file_that_has_arrived_in_part_is_passed_over_until_it_is_whole(folder, tmp_path):
    replies = {}
    server = threading.Thread(target=lambda: replies.update(send(folder, {"east": b"x" * 999})))
    server.start()
    while not (found := list(tmp_path.rglob("*.message"))):
        time.sleep(0.01)
    whole, handled = found[0].read_bytes(), []
    found[0].write_bytes(whole[:500])
    serving(folder, "east", lambda message: handled.append(message) or b"done")
    time.sleep(0.3)
    assert handled == []
    found[0].write_bytes(whole)
    server.join(20)
    assert (handled, replies) == ([b"x" * 999], {"east": b"done"})
    folder.finish()


def test_a_new_server_takes_back_what_a_killed_one_has_left(folder, tmp_path):
    stale = tmp_path / "exchange" / f"{folder._stems['east']}-0.message"
    module._write(stale, b"stale")
    folder.finish()
    assert send(folder, {"south": b""}, timeout=0) == {}
    assert list(stale.parent.iterdir()) == []


def test_a_site_does_not_start_on_a_message_that_the_server_has_given_up(folder):
    is_reading, has_given_up, refusals = threading.Event(), threading.Event(), []

    def handle(message):
        check_not_abandoned()
        is_reading.set()
        has_given_up.wait(20)
        with pytest.raises(PeerError) as caught:
            check_not_abandoned()
        refusals.append(caught.value)
        return b""

    site = serving(folder, "east", handle)
    assert send(folder, {"east": b""}, timeout=3) == {}
    assert is_reading.is_set()
    has_given_up.set()
    folder.finish()
    site.join(20)
    assert len(refusals) == 1
