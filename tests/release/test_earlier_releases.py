"""Earlier releases, built from git, against this checkout: as its peers, and as its past."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest
from party_process import Party, RefusedError, set_up

pytestmark = pytest.mark.release

COMMITS = {"0.1": "084445a", "0.2": "5b7d3a6"}
TESTS = Path(__file__).parents[1]

every_release = pytest.mark.parametrize("release", COMMITS)
both_directions = pytest.mark.parametrize(("server", "sites"), [("old", "new"), ("new", "old")])
# The server's release, and those of the sites a, b and c.
every_mix = pytest.mark.parametrize(
    ("server", "sites"),
    [
        ("old", "new new new"),
        ("new", "old old old"),
        ("old", "new old new"),
        ("new", "old new old"),
    ],
)


def build(commit, folder):
    archive = subprocess.run(["git", "archive", commit], cwd=TESTS.parent, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout has no history back to {commit}")
    (folder / "source").mkdir()
    subprocess.run(["tar", "x"], cwd=folder / "source", input=archive.stdout, check=True)
    install = ["-m", "pip", "install", "--quiet", "--no-deps", "--target", "built", "./source"]
    subprocess.run([sys.executable, *install], cwd=folder, check=True)
    return folder / "built"


@pytest.fixture(scope="module")
def party_of(tmp_path_factory):
    """Gives a release's party, or for None this checkout's. They are shared, as torch is slow."""
    home, parties = tmp_path_factory.mktemp("flower"), {}

    @cache
    def built(release):
        return build(COMMITS[release], tmp_path_factory.mktemp("release"))

    def launch(options, folders):
        path = os.pathsep.join(map(str, [Path(__file__).parent, *folders]))
        flower = {"FLWR_HOME": str(home), "FLWR_TELEMETRY_ENABLED": "0"}
        return Party(stack, [sys.executable, *options], path, **flower)

    def start(release):
        # A checkout may have the version number of a release, so only paths tell them apart.
        if release is None:
            party = launch([], [])
            assert Path(party("origin")).is_relative_to(TESTS.parent / "secagg")
            return party
        # Without `site`, the editable install of this checkout stays out of the way.
        libraries = [entry for entry in sys.path if entry.endswith("site-packages")]
        party = launch(["-S"], [built(release), *libraries])
        assert Path(party("origin")).is_relative_to(built(release))
        return party

    def running(release):
        if release not in parties or parties[release].process.poll() is not None:
            parties[release] = start(release)
        return parties[release]

    with ExitStack() as stack:
        yield running


@pytest.fixture
def release():
    """The earlier release, unless a test asks for every one."""
    return "0.2"


@pytest.fixture
def releases(party_of, release, tmp_path):
    parties = {"old": party_of(release), "new": party_of(None)}
    for party in parties.values():
        party("enter", str(tmp_path))
    return parties


# Single rounds


@every_release
@both_directions
@pytest.mark.parametrize(
    ("session", "words"),
    [({}, {}), ({"threshold": 0.5}, {}), ({"scheme": "jl"}, {"clip": 4.0, "max_weight": 3})],
    ids=["default", "dropout", "jl"],
)
def test_a_round(releases, server, sites, session, words):
    hub, other = releases[server], releases[sites]
    nodes = {"a": other, "b": other, "c": hub} | ({"d": other} if "threshold" in session else {})
    set_up(hub, nodes, session)
    request = hub("rounds.open_round", 1, words)
    for level, name in enumerate("abc", start=1):
        hub("rounds.add", nodes[name]("rounds.protect", name, request, level))
    while asks := hub("rounds.follow_ups"):
        for name, ask in asks.items():
            hub("rounds.add", nodes[name]("rounds.answer", name, ask))
    hub("rounds.save")
    other("rounds.load")
    expected = pytest.approx([14 / 6, 14, 2], abs=1e-6)
    assert hub("rounds.finish") == other("rounds.finish") == expected


@every_release
def test_a_site_that_upgrades_remembers_its_rounds(releases):
    old, new = releases["old"], releases["new"]
    set_up(new, dict.fromkeys("abc", old), {})
    request = new("rounds.open_round", 1, {})
    old("rounds.protect", "a", request, 1)
    with pytest.raises(RefusedError, match="already protected"):
        new("rounds.protect", "a", request, 1)
    request = new("rounds.open_round", 2, {})
    assert new("rounds.add", new("rounds.protect", "a", request, 1)) == "a"


@pytest.mark.parametrize("release", ["0.1"])
def test_a_site_is_told_when_it_must_upgrade(releases):
    old, new = releases["old"], releases["new"]
    set_up(new, dict.fromkeys("abc", old), {})
    request = new("rounds.open_round", 1, {"bits": 16})
    with pytest.raises(RefusedError, match="upgrade secagg"):
        old("rounds.protect", "a", request, 1)
    assert new("rounds.add", new("rounds.protect", "a", request, 1)) == "a"


def test_release_0_2_is_told_to_upgrade_for_a_handshake(releases):
    old, new = releases["old"], releases["new"]
    set_up(new, dict.fromkeys("abc", new), {"handshake": True})
    with pytest.raises(RefusedError, match="upgrade secagg"):
        old("rounds.load_session")
    with pytest.raises(RefusedError, match="upgrade secagg"):
        old("rounds.protect", "a", "", 1)  # It cannot open the node's file.


def test_a_node_file_with_rules_and_no_handshake_opens_in_release_0_2(releases):
    old, new = releases["old"], releases["new"]
    set_up(new, dict.fromkeys("abc", new), {})
    new("rounds.node_with_rules", "b")
    assert new("rounds.add", new("rounds.protect", "b", new("rounds.open_round", 1, {}), 1)) == "b"
    assert old("rounds.rules", "b") == new("rounds.rules", "b")
    assert new("rounds.add", old("rounds.protect", "b", new("rounds.open_round", 2, {}), 1)) == "b"


@every_release
@both_directions
def test_two_training_rounds(releases, server, sites):
    hub, state_ids = releases[server], {}
    nodes = {"a": releases[sites], "b": releases[sites], "c": hub}
    set_up(hub, nodes, {})
    for number in (1, 2):
        requests = hub("rounds.open_training", number, state_ids)
        replies = [party("rounds.train", name, requests[name]) for name, party in nodes.items()]
        weights, state_ids = hub("rounds.finish_training", replies)
        assert 0 < max(abs(weight - 0.5) for weight in weights) < 0.5


@both_directions
def test_a_sized_round_needs_a_second_sum_and_the_next_does_not(releases, server, sites):
    hub, other = releases[server], releases[sites]
    nodes, levels = {"a": hub, "b": other, "c": other}, {"a": 1, "b": 2, "c": 3}
    set_up(hub, nodes, {})
    scales = None
    for number, asked in [(1, {"a", "b", "c"}), (2, set())]:
        request = hub("rounds.open_sized_round", number, scales)
        for name, party in nodes.items():
            hub("rounds.add", party("rounds.protect_change", name, request, levels[name]))
        asks = hub("rounds.follow_ups")
        assert asks.keys() == asked
        for name, ask in asks.items():
            hub("rounds.add", nodes[name]("rounds.answer_second_sum", name, ask, levels[name]))
        assert hub("rounds.finish") == pytest.approx([14 / 6, 14, 2], abs=1e-3)
        scales = hub("rounds.scales")


@pytest.mark.parametrize("release", ["0.2"])
@both_directions
def test_variances_and_16_bit_floats_in_format_2(releases, server, sites):
    hub, other = releases[server], releases[sites]
    nodes, levels = {"a": hub, "b": other, "c": other}, {"a": 1, "b": 2, "c": 3}
    set_up(hub, nodes, {})
    messages = dict.fromkeys(nodes, hub("rounds.open_fragile_round"))
    for is_request in (True, False):
        for name, message in messages.items():
            reply = nodes[name]("rounds.reply_fragile", name, message, levels[name], is_request)
            hub("rounds.add", reply)
        messages = hub("rounds.follow_ups")
    least_variance, halves = hub("rounds.finish_fragile")
    assert halves == [1.5 + 2 * 2**-10]
    assert (least_variance >= 0) == (server == "new")  # It is the aggregator that sees to it.


# Sites with terms and rules

RULES = ["--validation-ratio", "0.2", "--sums", "clipped"]


def set_up_sites(hub, sites, rules=(), terms=()):
    """Each party uses its own release's command line."""
    hub("command", "identity", "server", "-o", "server.key")
    for name, party in sites.items():
        party("command", "site", name, *rules)
    keys = [*(f"{name}.pub" for name in sites), "--aggregator", "server.pub"]
    fingerprint = hub("command", "terms", *keys, *terms, "-o", "federation.terms").split()[-1]
    for name, party in sites.items():
        options = ["--site", f"{name}.json", "--fingerprint", fingerprint]
        party("command", "accept", "federation.terms", *options)


def test_a_site_of_release_0_2_is_told_to_upgrade_for_terms_with_a_handshake(releases):
    old, new = releases["old"], releases["new"]
    with pytest.raises(RefusedError, match="upgrade secagg"):
        set_up_sites(new, {"a": new, "b": new, "c": old}, terms=["--handshake"])


def test_release_0_2_serves_a_site_that_this_release_has_set_up(releases):
    old, new = releases["old"], releases["new"]
    set_up_sites(new, dict.fromkeys("abc", new), RULES)
    new("study.run", 1, {}, deliver=served_by(dict.fromkeys("abc", new), "study.handle"))
    outcome = new("study.run", 1, {}, deliver=served_by(dict.fromkeys("abc", old), "study.handle"))
    assert outcome["table"]["nodes"] == [0, 3]
    assert audit(old)["releases"] == audit(new)["releases"]


def mixed(releases, sites):
    return {name: releases[each] for name, each in zip("abc", sites.split(), strict=True)}


def served_by(sites, function):
    return lambda name, message: sites[name](function, name, message)


def assert_same_study(outcome, expected):
    """To within the rounding of 16-bit words."""
    assert outcome["model"] == pytest.approx(expected["model"], abs=1e-4)
    for column in ("nodes", "scored_nodes", "scored_rows", "accuracy", "train_loss"):
        values = expected["table"][column]
        assert outcome["table"][column] == pytest.approx(values, abs=1e-4, nan_ok=True), column


@every_mix
def test_a_study_with_later_sums(releases, server, sites):
    hub, nodes, options = releases[server], mixed(releases, sites), {"strategy": "clipped"}
    set_up_sites(hub, nodes, RULES)
    outcome = hub("study.run", 2, options, deliver=served_by(nodes, "study.handle"))
    assert outcome["table"]["nodes"] == [0, 3, 3]
    assert_same_study(outcome, releases["old"]("study.run_alone", "abc", 2, options))


@every_mix
def test_a_sized_study_with_a_server_optimizer(releases, server, sites):
    hub, nodes = releases[server], mixed(releases, sites)
    options = {"strategy": "fedavgm", "bits": 16}
    set_up_sites(hub, nodes, RULES)
    outcome = hub("study.run", 2, options, deliver=served_by(nodes, "study.handle"))
    assert outcome["table"]["nodes"] == [0, 3, 3]
    assert_same_study(outcome, releases["old"]("study.run_alone", "abc", 2, options))


@pytest.mark.parametrize(
    ("server", "sites", "reason"),
    [
        ("new", "new old new", "'b' has release 0.2"),
        ("old", "new new new", "server of release 0.3"),
    ],
)
def test_the_pooled_auc_is_refused_if_a_party_is_old(releases, server, sites, reason):
    hub, nodes, options = releases[server], mixed(releases, sites), {"metrics": ["pooled_roc_auc"]}
    set_up_sites(hub, nodes, [*RULES, "pooled_roc_auc"])
    with pytest.raises(RefusedError, match=reason):
        hub("study.run", 1, options, deliver=served_by(nodes, "study.handle"))


def assert_two_flower_rounds(outcome):
    mean = 14 / 6  # of the sites' numbers 1, 2 and 3, which are also their weights
    assert outcome["change"] == pytest.approx([2 * 0.25 * mean] * 2, abs=1e-3)
    assert outcome["steps"] == 2 * 14
    assert outcome["loss"] == pytest.approx([mean] * 2)
    assert outcome["recall"] == [pytest.approx([mean / 4, 3 / 6])] * 2


@every_mix
def test_sized_flower_rounds_with_metrics(releases, server, sites):
    pytest.importorskip("flwr")
    hub, nodes = releases[server], mixed(releases, sites)
    set_up_sites(hub, nodes)
    sizes = []

    def deliver(name, message):
        sizes.append(len(bytes.fromhex(message)))
        return nodes[name]("flower.handle", name, message)

    assert_two_flower_rounds(hub("flower.run", 2, deliver=deliver))
    # Some party is old, so each of the three sites gets the whole model, to train and to evaluate.
    assert sum(size > 4 * 20_000 for size in sizes) == 3 * 2 * 2


# What release 0.2 has stored


@pytest.mark.parametrize("server", ["old", "new"])
def test_a_flower_site_upgrades_between_its_upload_and_the_second_sum(releases, server, tmp_path):
    pytest.importorskip("flwr")
    nodes = dict.fromkeys("abc", releases["old"])
    set_up_sites(releases[server], nodes)

    def deliver(name, message):
        if any(tmp_path.glob(f"{name}-state/*.update")):
            nodes[name] = releases["new"]
        return nodes[name]("flower.handle", name, message)

    assert_two_flower_rounds(releases[server]("flower.run", 2, deliver=deliver))
    assert set(nodes.values()) == {releases["new"]}


@pytest.mark.parametrize("server", ["old", "new"])
@pytest.mark.parametrize(
    ("step", "options"),
    [("second sum", {"bits": 16}), ("sum", {"strategy": "clipped"})],
    ids=["second sum", "later sum"],
)
def test_a_study_site_upgrades_in_mid_round(releases, server, step, options, tmp_path):
    old, new = releases["old"], releases["new"]
    nodes, left_by_old = dict.fromkeys("abc", old), {}
    set_up_sites(releases[server], nodes, RULES)

    def deliver(name, message):
        if nodes[name] is old and new("study.step_of", message) == step:
            (left_by_old[name],) = tmp_path.glob(f"{name}-state/**/*.kept")
            nodes[name] = new
        return nodes[name]("study.handle", name, message)

    outcome = releases[server]("study.run", 2, options, deliver=deliver)
    assert left_by_old.keys() == nodes.keys()
    assert outcome["table"]["nodes"] == [0, 3, 3]
    assert_same_study(outcome, old("study.run_alone", "abc", 2, options))
    assert not any(path.exists() for path in left_by_old.values())


@pytest.mark.parametrize(
    "agreed", [{"threshold": 2 / 3}, {"terms": "federation.terms"}], ids=["roster", "terms"]
)
def test_a_study_that_the_earlier_release_began_resumes(releases, agreed):
    old, new = releases["old"], releases["new"]
    set_up_sites(old, dict.fromkeys("abcd", old), RULES, ["--threshold", "2/3"])
    options = {"strategy": "fedavgm", "bits": 16}  # The checkpoint holds momentum and scales.
    begun = old(
        "study.run",
        1,
        options | {"out": "run", "threshold": 2 / 3},
        deliver=served_by(dict.fromkeys("abcd", old), "study.handle"),
    )
    steps = []

    def deliver(name, message):
        steps.append(new("study.step_of", message))
        return new("study.handle", name, message)

    resumed = new("study.run", 3, options | {"out": "run"} | agreed, deliver=deliver)
    assert {step for step in steps if step.startswith("train")} == {"train 2", "train 3"}
    assert resumed["table"]["wall_seconds"][:2] == begun["table"]["wall_seconds"]
    assert_same_study(resumed, old("study.run_alone", "abcd", 3, options))


@pytest.mark.parametrize(
    ("release", "strategy"),
    [("0.1", "fedavgm"), ("0.1", "scaffold"), ("0.2", "fedadam"), ("0.2", "scaffold")],
)
def test_an_optimizer_goes_on_from_an_earlier_checkpoint(releases, strategy):
    old, new = releases["old"], releases["new"]
    begun = old("study.run_alone", "abc", 1, {"strategy": strategy, "out": "run"})
    resumed = new("study.run_alone", "abc", 3, {"strategy": strategy, "out": "run"})
    assert resumed["table"]["wall_seconds"][:2] == begun["table"]["wall_seconds"]
    unbroken = old("study.run_alone", "abc", 3, {"strategy": strategy})
    assert resumed["model"] == pytest.approx(unbroken["model"], abs=1e-5)


def audit(party):
    return json.loads(party("command", "audit", "a.json", "--json"))


@pytest.mark.parametrize("has_budget", [False, True], ids=["rules", "budget"])
def test_a_sites_records_are_audited_whole_and_go_on(releases, has_budget):
    old, new = releases["old"], releases["new"]
    budget = ["--epsilon", "20", "--delta", "1e-5", "--unit", "site"] if has_budget else []
    options = {"noise": [4.0, 1.0]} if has_budget else {"strategy": "clipped"}
    set_up_sites(old, dict.fromkeys("abc", old), [*RULES, *budget])
    old("study.run", 2, options, deliver=served_by(dict.fromkeys("abc", old), "study.handle"))
    before = audit(old)
    assert {1, 2} <= {each["round"] for each in before["releases"]}
    assert len(before["ledger"]) == (2 if has_budget else 0)

    upgraded = audit(new)
    assert {key: upgraded[key] for key in before} == before
    assert upgraded["gaps"] == 0

    new("study.run", 1, options, deliver=served_by(dict.fromkeys("abc", new), "study.handle"))
    after = audit(new)
    assert after["gaps"] == 0
    assert len(after["releases"]) > len(before["releases"])
    assert after["releases"][: len(before["releases"])] == before["releases"]
    if has_budget:
        assert after["ledger"][:-1] == before["ledger"]
        assert after["budget"]["spent"] > before["budget"]["spent"] > 0
