"""Rounds between the first release, built from git, and this one, in both directions."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.release

COMMIT = "084445a"
TESTS = Path(__file__).parents[1]


class RefusedError(Exception):
    pass


class Party:
    def __init__(self, folder, options, path):
        self.process = subprocess.Popen(
            [sys.executable, *options, Path(__file__).with_name("party.py")],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def __call__(self, *call):
        print(json.dumps(call), file=self.process.stdin, flush=True)
        outcome = json.loads(self.process.stdout.readline())
        if "error" in outcome:
            raise RefusedError(outcome["error"])
        return outcome["value"]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "archive", COMMIT], cwd=TESTS.parent, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout has no history back to {COMMIT}")
    (folder / "source").mkdir()
    subprocess.run(["tar", "x"], cwd=folder / "source", input=archive.stdout, check=True)
    install = ["-m", "pip", "install", "--quiet", "--no-deps", "--target", "built", "./source"]
    subprocess.run([sys.executable, *install], cwd=folder, check=True)
    return folder / "built"


@pytest.fixture
def releases(built, tmp_path):
    # Without `site`, the editable install of this checkout stays out of the way.
    libraries = [entry for entry in sys.path if entry.endswith("site-packages")]
    old, new = Party(tmp_path, ["-S"], [built, TESTS, *libraries]), Party(tmp_path, [], [TESTS])
    try:
        assert old("version") == "0.1.0" != new("version")
        yield {"old": old, "new": new}
    finally:
        for party in (old, new):
            party.process.communicate()


def set_up(hub, nodes, options):
    for name, party in {"hub": hub, **nodes}.items():
        party("identity", name)
    hub("session", list(nodes), options)
    for name, party in nodes.items():
        party("node", name)


@pytest.mark.parametrize(("server", "sites"), [("old", "new"), ("new", "old")])
@pytest.mark.parametrize(
    ("session", "words"),
    [({}, {}), ({"threshold": 0.5}, {}), ({"scheme": "jl"}, {"clip": 4.0, "max_weight": 3})],
    ids=["default", "dropout", "jl"],
)
def test_a_round(releases, server, sites, session, words):
    hub, other = releases[server], releases[sites]
    nodes = {"a": other, "b": other, "c": hub} | ({"d": other} if "threshold" in session else {})
    set_up(hub, nodes, session)
    request = hub("open_round", 1, words)
    for level, name in enumerate("abc", start=1):
        hub("add", nodes[name]("protect", name, request, level))
    while asks := hub("follow_ups"):
        for name, ask in asks.items():
            hub("add", nodes[name]("answer", name, ask))
    hub("save")
    other("load")
    assert hub("finish") == other("finish") == pytest.approx([14 / 6, 14, 2], abs=1e-6)


def test_a_site_upgrades_between_rounds_and_is_told_when_it_must(releases):
    old, new = releases["old"], releases["new"]
    set_up(new, dict.fromkeys("abc", old), {})
    request = new("open_round", 1, {})
    old("protect", "a", request, 1)
    with pytest.raises(RefusedError, match="already protected"):
        new("protect", "a", request, 1)
    request = new("open_round", 2, {"bits": 16})
    with pytest.raises(RefusedError, match="upgrade secagg"):
        old("protect", "b", request, 1)
    assert new("add", new("protect", "a", request, 1)) == "a"


@pytest.mark.parametrize(("server", "sites"), [("old", "new"), ("new", "old")])
def test_two_training_rounds(releases, server, sites):
    hub, state_ids = releases[server], {}
    nodes = {"a": releases[sites], "b": releases[sites], "c": hub}
    set_up(hub, nodes, {})
    for number in (1, 2):
        requests = hub("open_training", number, state_ids)
        replies = [party("train", name, requests[name]) for name, party in nodes.items()]
        weights, state_ids = hub("finish_training", replies)
        assert 0 < max(abs(weight - 0.5) for weight in weights) < 0.5
