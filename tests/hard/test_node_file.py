"""A node's file under kills, races and a full disk: one upload and one list per round, at most."""

import itertools
import os
import random
import re
import resource
import signal
import sqlite3
import sys
import time
from collections import Counter
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import pytest
from hard import children
from stored_rounds import BY_NAME, MODEL, small

from secagg import Collector, Node, PeerError, StorageError, UsageError

STORED = BY_NAME["lom-threshold"]
many_races = pytest.mark.parametrize("races", [3, pytest.param(15, marks=pytest.mark.long)])


def request_for(number):
    return STORED.hub.open_round(number, like=small(0)).request


@pytest.mark.parametrize("kills", [20, pytest.param(80, marks=pytest.mark.long)])
def test_a_killed_node_never_releases_two_uploads(tmp_path, kills):
    """Each life starts with the round that the last one released, to try to send it again."""
    path, outbox = tmp_path / "a.node", tmp_path / "outbox"
    STORED.new_node("a", tmp_path)
    outbox.write_text("0\n")

    def released():
        return [int(line) for line in outbox.read_text().split()]

    def live(ready):
        node = Node.open(path)
        with outbox.open("ab", buffering=0) as sent:
            os.write(ready, b".")
            for number in itertools.count(max(released()[-1], 1)):
                with suppress(UsageError):
                    node.join(request_for(number)).protect(small(number))
                    sent.write(b"%d\n" % number)

    rng, (started, ready) = random.Random(0), os.pipe()
    Node.open(path).join(request_for(0)).protect(small(0))
    window = 0.02  # seconds; it adapts, so that about half of the lives release something
    for _ in range(kills):
        before = len(released())
        pid = children.start(live, ready)
        os.read(started, 1)
        time.sleep(rng.uniform(0, window))
        os.kill(pid, signal.SIGKILL)
        assert children.wait(pid) == -signal.SIGKILL
        assert Node.open(path).join(request_for(released()[-1])).spent
        window *= 0.8 if len(released()) > before else 1.25
    os.close(started)
    os.close(ready)

    assert len(released()) > kills // 10
    assert set(Counter(released()).values()) == {1}
    with closing(sqlite3.connect(path)) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def race(*functions):
    """Start the functions at one moment, each in a process. Return how many were not refused."""
    gate, opener = os.pipe()

    def run(function):
        os.close(opener)
        os.read(gate, 1)
        try:
            function()
        except (UsageError, PeerError):
            os._exit(2)

    pids = [children.start(run, function) for function in functions]
    os.close(opener)
    codes = [children.wait(pid) for pid in pids]
    os.close(gate)
    assert set(codes) <= {0, 2}
    return codes.count(0)


@many_races
def test_racing_processes_get_one_upload(tmp_path, races):
    node = STORED.new_node("a", tmp_path)
    for number in range(races):
        joined = node.join(request_for(number))
        joined.precompute()  # so both children hold the very same masks
        assert race(*(lambda n=n, it=joined: it.protect(small(n)) for n in (1, 2))) == 1


@many_races
def test_racing_processes_sign_one_survivor_list(tmp_path, races):
    asks = []
    late = STORED.protect(STORED.new_node("e", tmp_path), STORED.read("request"))
    for last in (STORED.read("d.upload"), late):
        collector = STORED.collector("uploads")
        for upload in (STORED.read("b.upload"), STORED.read("c.upload"), last):
            collector.add(upload)
        asks.append(collector.follow_ups()["a"])
    for _ in range(races):
        node = STORED.node_a("uploaded", tmp_path / "a.node")
        assert race(*(lambda ask=ask, it=node: it.answer(ask) for ask in asks)) == 1


@contextmanager
def full_disk(room):
    """Writes beyond `room` bytes of any file fail. Python ignores the signal that comes too."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


# From no journal, through part of it, to a whole journal and part of the file.
@pytest.mark.parametrize("room", [0, 600, 5000, 9000, 13000, 17500])
def test_a_full_disk_gives_an_error_and_no_upload(room, tmp_path):
    node, request = STORED.new_node("a", tmp_path), STORED.read("request")
    with pytest.raises(StorageError, match="nothing was sent"), full_disk(room):
        STORED.protect(node, request)
    node = Node.open(tmp_path / "a.node")
    assert not node.join(request, model=MODEL).spent
    assert STORED.protect(node, request)


@pytest.mark.parametrize(("stage", "ask"), [("uploaded", "signature"), ("signed", "shares")])
def test_a_full_disk_gives_no_answer(stage, ask, tmp_path):
    node = STORED.node_a(stage, tmp_path / "a.node")
    with pytest.raises(StorageError), full_disk(600):
        node.answer(STORED.read(f"a.{ask}-ask"))
    assert node.answer(STORED.read(f"a.{ask}-ask"))


def test_a_full_disk_leaves_no_half_file(tmp_path):
    with pytest.raises(StorageError), full_disk(5000):
        STORED.new_node("a", tmp_path)
    assert not list(tmp_path.iterdir())

    collector, path = STORED.collector("uploads"), tmp_path / "round"
    collector.save(path)
    collector.add(STORED.read("b.upload"))
    with pytest.raises(StorageError), full_disk(600):
        collector.save(path)
    assert list(tmp_path.iterdir()) == [path]
    STORED.check(STORED.finish(Collector.load(path, STORED.hub), "uploads"))


def version_of(path):
    with closing(sqlite3.connect(path)) as database:
        return database.execute("PRAGMA user_version").fetchone()[0]


def test_a_file_of_format_1_is_migrated_by_its_first_change_and_forgets_nothing(tmp_path):
    path = tmp_path / "a.node"
    node = STORED.node_a("signed", path)
    assert node.join(STORED.read("request"), model=MODEL).spent
    assert (node.log(), node.rules) == ([], None)
    assert path.read_bytes() == STORED.read("signed.node")

    with pytest.raises(StorageError), full_disk(path.stat().st_size + 4096):
        node.join(request_for(8)).protect(small(1))
    assert version_of(path) == 1
    node.join(request_for(8)).protect(small(1))
    assert version_of(path) == 2

    node = Node.open(path)
    assert node.join(STORED.read("request"), model=MODEL).spent
    assert node.answer(STORED.read("a.signature-ask")) == STORED.read("a.signature-reply")
    assert node.answer(STORED.read("a.shares-ask"))
    assert [(each.kind, each.round) for each in node.log()] == [("upload", 8), ("shares", 7)]


def test_a_new_file_has_the_documented_schema(tmp_path):
    def columns(database):
        query = "SELECT t.name, c.* FROM sqlite_master t LEFT JOIN pragma_table_info(t.name) c"
        return database.execute(query).fetchall()

    STORED.new_node("a", tmp_path)
    page = (Path(__file__).parents[2] / "docs/reference/format-sites.md").read_text()
    with closing(sqlite3.connect(":memory:")) as told:
        told.executescript("".join(re.findall("(?s)```sql\n(.*?)```", page)))
        with closing(sqlite3.connect(tmp_path / "a.node")) as made:
            assert columns(made) == columns(told)


def test_every_commit_asks_for_a_full_sync(tmp_path, monkeypatch):
    node, statements, connect = STORED.new_node("a", tmp_path), [], sqlite3.connect

    def traced(*args, **options):
        database = connect(*args, **options)
        statements.clear()
        database.set_trace_callback(statements.append)
        return database

    monkeypatch.setattr(sqlite3, "connect", traced)
    node.join(request_for(1)).protect(small(1))
    settings = statements[: statements.index("BEGIN IMMEDIATE")]
    assert settings == [
        "PRAGMA secure_delete = ON",
        "PRAGMA synchronous = EXTRA",
        "PRAGMA fullfsync = ON",
        "PRAGMA journal_mode = DELETE",
    ]


def test_an_interrupt_at_any_instruction_of_a_commit_loses_no_round(tmp_path):
    """The caller gets the upload, or can ask for it again."""
    node = STORED.new_node("a", tmp_path)
    joined, files = node.join(request_for(1)), ("node_file.py", "database.py", "log.py", "guard.py")

    def protect_interrupted_at(countdown):
        def trace(frame, event, _):
            nonlocal countdown
            if not frame.f_code.co_filename.endswith(files):
                return None
            frame.f_trace_opcodes = True
            countdown -= event == "opcode"
            if countdown < 0:
                raise KeyboardInterrupt
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            return joined.protect(small(1))
        except KeyboardInterrupt:
            assert not joined.spent
            assert node.log() == []
        finally:
            sys.settrace(before)

    instructions = next(count for count in itertools.count() if protect_interrupted_at(count))
    assert instructions > 200
    assert joined.spent
    assert len(node.log()) == 1
