"""Parties on Windows, as wine plays it, with parties on Linux. `run` sets up the former."""

import os
import runpy
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pandas as pd
import pytest
from party_process import Party, RefusedError, set_up

pytestmark = pytest.mark.wine

HERE = Path(__file__).parent
EXAMPLE = HERE.parents[1] / "examples" / "statistics"
MEAN = pytest.approx([14 / 6, 14, 2], abs=1e-6)  # of party_rounds.py, at levels 1, 2 and 3

both_directions = pytest.mark.parametrize(
    ("server", "sites"), [("linux", "windows"), ("windows", "linux")]
)


def python(system):
    return [sys.executable] if system == "linux" else ["wine", os.environ["WINDOWS_PYTHON"]]


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts a party on a system. All work in one folder."""
    monkeypatch.chdir(tmp_path)

    def start(system):
        party = Party(stack, python(system), str(HERE))
        assert ("\\" in party("origin")) == (system == "windows")
        return party

    with ExitStack() as stack:
        yield start


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


# Single rounds


@both_directions
@pytest.mark.parametrize(
    "session", [{"threshold": 0.5}, {"scheme": "jl"}, {"scheme": "lattice"}], ids=str
)
def test_a_sized_round(start, server, sites, session):
    hub, other = start(server), start(sites)
    nodes = {"a": other, "b": other, "c": hub} | ({"lost": other} if "threshold" in session else {})
    set_up(hub, nodes, session)
    request, levels = hub("rounds.open_sized_round", 1, None), {"a": 1, "b": 2, "c": 3}
    for name, level in levels.items():
        hub("rounds.add", nodes[name]("rounds.protect_change", name, request, level))
    while asks := hub("rounds.follow_ups"):
        for name, ask in asks.items():
            hub("rounds.add", nodes[name]("rounds.answer_second_sum", name, ask, levels[name]))
    hub("rounds.save")
    other("rounds.load")
    assert hub("rounds.finish") == pytest.approx([14 / 6, 14, 2], abs=1e-2)


@pytest.fixture
def open_round(start):
    """A round at a Linux aggregator that lacks only the upload of "a", a node on Windows."""
    hub = start("linux")
    set_up(hub, {"a": start("windows"), "b": hub, "c": hub}, {})
    request = hub("rounds.open_round", 1, {})
    for level, name in (2, "b"), (3, "c"):
        hub("rounds.add", hub("rounds.protect", name, request, level))
    return hub, request


def kill_while_protecting(node, request, moment):
    node("faults.at_commit", "die", moment)
    with pytest.raises(EOFError):
        node("rounds.protect", "a", request, 1)


def test_a_node_that_is_killed_before_its_commit_can_answer_the_round(start, open_round):
    hub, request = open_round
    kill_while_protecting(start("windows"), request, "before")
    assert Path("a.db-journal").stat().st_size
    hub("rounds.add", start("windows")("rounds.protect", "a", request, 1))
    assert hub("rounds.finish") == MEAN


def test_a_node_that_is_killed_after_its_commit_never_answers_the_round(start, open_round):
    hub, request = open_round
    kill_while_protecting(start("windows"), request, "after")
    node = start("windows")
    with pytest.raises(RefusedError, match="already protected"):
        node("rounds.protect", "a", request, 1)
    assert hub("rounds.add", node("rounds.protect", "a", hub("rounds.open_round", 2, {}), 1)) == "a"


def test_of_two_processes_that_race_for_a_round_one_gets_an_upload(start, open_round):
    hub, request = open_round
    first, second = start("windows"), start("windows")
    first("faults.at_commit", "stall", "before")
    with ThreadPoolExecutor() as pool:
        upload = pool.submit(first, "rounds.protect", "a", request, 1)
        wait_for(Path("stalled").exists)
        with pytest.raises(RefusedError, match="already protected"):
            second("rounds.protect", "a", request, 7)
    hub("rounds.add", upload.result())
    assert hub("rounds.finish") == MEAN


# Sites and a server


def agree(hub, sites, *options, data=False):
    """Each site makes its key and accepts the terms on its own system."""
    for name, party in sites.items():
        party("command", "site", name)
    hub("command", "identity", "hub", "-o", "hub.key")
    keys = [f"{name}.pub" for name in sites]
    hub("command", "terms", *keys, "--aggregator", "hub.pub", *options, "-o", "terms")
    fingerprint = hub("command", "inspect", "terms").split("fingerprint: ")[1].split()[0]
    for name, party in sites.items():
        accept = ["accept", "terms", "--site", f"{name}.json", "--fingerprint", fingerprint]
        party("command", *accept, *(["--data", f"{name}.csv"] if data else []))


def seen(name):
    return Path(f"{name}.seen").read_text().split()


@both_directions
def test_checked_rounds_give_every_site_the_servers_bits(start, server, sites):
    hub, party = start(server), start(sites)
    agree(hub, dict.fromkeys("abc", party), "--handshake")
    digests, changes = hub("loop.run", 3, deliver=lambda *sent: party("loop.handle", *sent))
    assert seen("a") == seen("b") == seen("c") == digests
    assert changes == pytest.approx(dict.fromkeys(["w", "half", "bias"], 0.21), abs=1e-3)


def test_a_message_that_reaches_two_processes_of_a_site_is_trained_on_once(start):
    hub, first, second = start("linux"), start("windows"), start("windows")
    agree(hub, dict.fromkeys("abc", first))

    def deliver(name, message):
        Path("stalled").unlink(missing_ok=True)
        with ThreadPoolExecutor() as pool:
            reply = pool.submit(first, "loop.handle", name, message, "stall")
            wait_for(lambda: reply.done() or Path("stalled").exists())
            if Path("stalled").exists():
                assert second("loop.handle", name, message) == reply.result()
        return reply.result()

    digests, _ = hub("loop.run", 1, deliver=deliver)
    assert seen("a") == seen("b") == seen("c") == digests


def test_a_site_that_is_killed_while_it_trains_holds_no_lock(start):
    hub, doomed, heir = start("linux"), start("windows"), start("windows")
    agree(hub, dict.fromkeys("abc", heir))

    def deliver(name, message):
        if doomed.process.poll() is None:
            try:
                return doomed("loop.handle", name, message, "die")
            except EOFError:
                doomed.process.wait()
        return heir("loop.handle", name, message)

    digests, _ = hub("loop.run", 1, deliver=deliver)
    assert sorted(map(seen, "abc")) == [digests, digests, digests * 2]


# A study


@pytest.mark.parametrize("server", ["linux", "windows"])
def test_statistics_through_a_folder_match_a_rehearsal(start, server):
    systems = {"north": "windows", "south": "windows", "east": "linux", "west": "linux"}
    parties = {system: start(system) for system in ("linux", "windows")}
    runpy.run_path(EXAMPLE / "make_data.py", run_name="__main__")
    Path("study.toml").write_bytes((EXAMPLE / "study.toml").read_bytes())
    sites = {name: parties[system] for name, system in systems.items()}
    agree(parties[server], sites, "--study", "study.toml", data=True)

    with ExitStack() as stack:
        processes = []
        for name, system in systems.items():
            serve = [*python(system), "-m", "secagg", "serve", f"{name}.json", "--folder", "shared"]
            processes.append(stack.enter_context(subprocess.Popen(serve)))
            stack.callback(processes[-1].kill)
        run = ["run", "terms", "--identity", "hub.key", "--folder", "shared", "--out", "real"]
        parties[server]("command", *run, "--timeout", "300")
        assert [process.wait(60) for process in processes] == [0] * len(systems)

    data = [f"{name}.csv" for name in systems]
    parties["linux"]("command", "run", "study.toml", *data, "--out", "rehearsed")
    tables = sorted(path.name for path in Path("rehearsed").glob("*.csv"))
    assert len(tables) >= 4
    for name in tables:
        real, rehearsed = (pd.read_csv(Path(run, name)) for run in ("real", "rehearsed"))
        pd.testing.assert_frame_equal(real, rehearsed, rtol=1e-9)
    assert "Hazard ratio" in Path("real/report.html").read_text("utf-8")
