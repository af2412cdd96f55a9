"""A site's guards against a server that lies, which both adapters share."""

import json
import shutil

import numpy as np
import pytest
from integrations.sites import NAMES, configure, make_sites

from secagg import (
    DropoutError,
    Identity,
    PeerError,
    PublicIdentity,
    Session,
    SparseGraph,
    StorageError,
    UsageError,
    jl,
)
from secagg._codec.parcel import checked, parcel
from secagg._node.site_folder import SiteFolder
from secagg._parties.coordinator import Coordinator, RoundOptions
from secagg._parties.site_steps import Arrival, reply_to
from secagg._parties.steps import HELLO, Shown

VALUES = {"w": np.ones(5000, np.float32)}
SHOWN = Shown(in_order=b"task", unordered=b"task")


def site(folder, name="site-1"):
    return SiteFolder.load(folder / f"{name}.json")


def exchange_with(folder):
    return lambda messages: [
        (name, reply_to(site(folder, name), m)) for name, m in messages.items()
    ]


def start(folder, names=NAMES, *, roster=None, clip=None, max_weight=None, **options):
    rounds = RoundOptions(clip=clip, max_weight=max_weight)
    server = Coordinator(folder / "server.key", rounds, roster=roster, **options)
    server.greet(1, names, exchange_with(folder))
    return server


def open_round(server, names=NAMES):
    return server.open_round(1, names, pytest.fail, tag="train", model=VALUES, shown=SHOWN)


def join(folder, request, name="site-1"):
    return Arrival(site(folder, name), request).join(SHOWN, VALUES)


def upload(folder, request, name="site-1"):
    return join(folder, request, name).protect(VALUES, 2, {})


@pytest.mark.parametrize(
    ("policy", "options"),
    [
        ({}, {}),
        ({}, {"min_nodes": 4}),
        ({"threshold": "2/3"}, {}),
        ({"threshold": "2/3"}, {"threshold": 2 / 3}),
        ({"threshold": 0.5}, {"threshold": 0.7}),
        ({"clip": 8, "max_weight": 100}, {"clip": 8, "max_weight": 100}),
        ({"clip": 8, "max_weight": 100}, {}),
    ],
)
def test_a_policy_as_strong_as_the_sites_is_accepted(tmp_path, policy, options):
    make_sites(tmp_path, **policy)
    opened = open_round(start(tmp_path, **options))
    uploads = [(name, upload(tmp_path, opened.request, name)) for name in NAMES]
    result = opened.finish(uploads, exchange_with(tmp_path), pytest.fail).result
    assert result.total_weight == 8
    np.testing.assert_array_equal(result.mean["w"], VALUES["w"])


@pytest.mark.parametrize(
    ("policy", "options", "setting"),
    [
        ({}, {"min_nodes": 2}, "min_nodes"),
        ({"min_nodes": 4}, {}, "min_nodes"),
        ({}, {"threshold": 2 / 3}, "threshold"),
        ({"threshold": "2/3"}, {"threshold": 0.5}, "threshold"),
        ({"scheme": "jl"}, {}, "scheme"),
        ({}, {"clip": 8, "max_weight": 100}, "max_weight"),
        ({"clip": 8, "max_weight": 100}, {"clip": 8, "max_weight": 50}, "max_weight"),
        ({"clip": 8, "max_weight": 100}, {"clip": 1, "max_weight": 100}, "clip"),
    ],
)
def test_a_weaker_policy_is_refused(tmp_path, policy, options, setting):
    make_sites(tmp_path, **policy)
    with pytest.raises(PeerError, match=f"asks for {setting}="):
        upload(tmp_path, open_round(start(tmp_path, **options)).request)


def with_session(folder, request, **policy):
    publics = [PublicIdentity.load(folder / f"{name}.pub") for name in NAMES]
    session = Session(publics, Identity.load(folder / "server.key").public, **policy)
    return request | {"session": session.to_bytes()}


@pytest.mark.parametrize("own", [None, {"corrupt": 0.2, "dropping": 0.1}])
def test_a_sparse_graph_needs_the_sites_consent(tmp_path, own):
    make_sites(tmp_path, threshold="2/3", sparse=own)
    request = open_round(start(tmp_path)).request
    sparse = SparseGraph(corrupt=0.05, dropping=0.1)
    with pytest.raises(PeerError, match="asks for sparse="):
        upload(tmp_path, with_session(tmp_path, request, threshold=2 / 3, sparse=sparse))


def test_a_modulus_of_the_servers_choosing_is_refused(tmp_path):
    make_sites(tmp_path, scheme="jl")
    request = open_round(start(tmp_path, scheme="jl")).request
    with pytest.raises(PeerError, match="modulus"):
        upload(
            tmp_path, with_session(tmp_path, request, scheme="jl", modulus=jl.generate_modulus())
        )


def test_another_roster_is_refused(tmp_path):
    roster = make_sites(tmp_path)
    with pytest.raises(PeerError, match=f"trusts {roster}"):
        upload(tmp_path, open_round(start(tmp_path, NAMES[:3])).request)


def test_the_first_roster_is_kept_and_logged(tmp_path, caplog):
    roster = make_sites(tmp_path, roster=None)
    upload(tmp_path, open_round(start(tmp_path)).request)
    assert "trusts and keeps the first" in caplog.text
    assert roster in caplog.text
    upload(tmp_path, open_round(start(tmp_path)).request)
    with pytest.raises(PeerError, match=f"trusts {roster}"):
        upload(tmp_path, open_round(start(tmp_path, NAMES[:3])).request)
    (tmp_path / "site-1-state/roster.json").write_text("")
    with pytest.raises(StorageError, match="damaged"):
        upload(tmp_path, open_round(start(tmp_path, NAMES[:3])).request)


def test_a_request_gets_one_upload(tmp_path):
    make_sites(tmp_path)
    request = open_round(start(tmp_path)).request
    first, second = (join(tmp_path, request) for _ in range(2))
    reply = first.protect(VALUES, 1, {})
    assert second.protect({"w": 2 * VALUES["w"]}, 1, {}) == reply
    assert join(tmp_path, request) == reply
    shutil.rmtree(tmp_path / "site-1-state/secagg-outbox")
    with pytest.raises(PeerError, match="never sends a second"):
        upload(tmp_path, request)


@pytest.mark.parametrize("lost", ["file", "folder"])
def test_a_replay_is_refused_after_the_site_lost_its_files(tmp_path, lost):
    make_sites(tmp_path)
    request = open_round(start(tmp_path)).request
    upload(tmp_path, request)
    if lost == "file":
        next((tmp_path / "site-1-state").glob("*.db")).unlink()
    else:
        shutil.rmtree(tmp_path / "site-1-state")
    with pytest.raises(PeerError, match="no file for this run"):
        upload(tmp_path, request)


def test_a_replay_is_refused_with_a_new_ticket(tmp_path):
    make_sites(tmp_path)
    request = open_round(start(tmp_path)).request
    upload(tmp_path, request)
    ticket = reply_to(site(tmp_path), parcel(HELLO))["ticket"].decode()
    tickets = json.loads(request["tickets"]) | {"site-1": ticket}
    with pytest.raises(PeerError, match="model"):
        upload(tmp_path, request | {"tickets": json.dumps(tickets).encode()})


def test_a_ticket_serves_one_session(tmp_path):
    make_sites(tmp_path)
    request = open_round(start(tmp_path)).request
    upload(tmp_path, request)
    with pytest.raises(PeerError, match="changed the session"):
        upload(tmp_path, with_session(tmp_path, request))


@pytest.mark.parametrize(
    "damage",
    [
        {"tickets": b'{"site-1": "../site-1"}'},
        {"tickets": b'{"site-1": 5}'},
        {"tickets": b"[]"},
        {"metrics": b"\xff"},
        {"metrics": b"[" * 100_000},
        {"request": b""},
        {"session": b"nonsense"},
        {"version": b"4"},
        {"version": b"2", "metric_length": b"99999999999"},
        {"request": "text"},
    ],
    ids=lambda damage: next(iter(damage)),
)
def test_a_damaged_message_is_the_peers_error(tmp_path, damage):
    make_sites(tmp_path)
    request = open_round(start(tmp_path)).request
    with pytest.raises(PeerError):
        upload(tmp_path, checked(request | damage))


@pytest.mark.parametrize(
    "setting",
    [
        {"treshold": "2/3"},
        {"threshold": "1/3"},
        {"threshold": "1/0"},
        {"roster": ""},
        {"min_nodes": 1},
        {"min_nodes": "3"},
        {"scheme": "none"},
        {"sparse": {"corrupted": 0.1}},
        {"clip": 8},
        {"allow_plain": ["train"]},
        {"allow_plain": ["train.other"]},
        {"allow_plain": "evaluate"},
        {"state": None},
        {"version": 3},
    ],
    ids=str,
)
def test_a_bad_setting_is_named(tmp_path, setting):
    make_sites(tmp_path)
    configure(tmp_path, "site-1", **setting)
    with pytest.raises(UsageError, match=rf"site-1\.json.*{next(iter(setting))}"):
        site(tmp_path)


def test_the_first_roster_waits_for_every_site(tmp_path):
    make_sites(tmp_path)
    server = start(tmp_path, [])
    with pytest.raises(DropoutError, match="site-4 sent no key"):
        server.greet(1, NAMES, lambda messages: exchange_with(tmp_path)(messages)[:3])


def test_a_listed_roster_runs_without_absent_sites_and_outsiders(tmp_path):
    make_sites(tmp_path)
    Identity.generate("site-4").save(tmp_path / "site-4.key", overwrite=True)
    opened = open_round(start(tmp_path, roster=[tmp_path / f"{name}.pub" for name in NAMES]))
    uploads = [(name, upload(tmp_path, opened.request, name)) for name in opened.cohort]
    assert (
        list(opened.finish(uploads, exchange_with(tmp_path), pytest.fail).result.nodes) == NAMES[:3]
    )
