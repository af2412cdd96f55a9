"""A site's configuration, tickets and run files."""

import json
import shutil

import numpy as np
import pytest
from rules.federation import KEYS

from secagg import (
    Aggregator,
    Identity,
    Node,
    PeerError,
    PublicIdentity,
    Rules,
    StorageError,
    Terms,
    UsageError,
)
from secagg._node.site_folder import SiteFolder
from secagg._node.task import Task
from secagg._parties.responder import Responder

BUDGET = {"epsilon": 3, "delta": 1e-5}


def terms_for(site, **options):
    return Terms([site.public, KEYS["b"].public, KEYS["c"].public], KEYS["hub"].public, **options)


def join(site, ticket, session, number=1, **options):
    collector = Aggregator(session, KEYS["hub"]).open_round(number, like=np.zeros(2), **options)
    return Responder(site.node(ticket, session)).admit(collector.request, Task())


@pytest.fixture
def path(tmp_path):
    return tmp_path / "north.json"


@pytest.fixture
def site(path):
    created = SiteFolder.create(path, "north")
    return created.accept(terms_for(created))


def test_a_new_site_joins_nothing_until_it_accepts_terms(path):
    site = SiteFolder.create(path, "north", validation_ratio=0.2, budget=BUDGET)
    terms = terms_for(site)
    assert PublicIdentity.load(path.with_suffix(".pub")) == site.public
    assert path.with_suffix(".key").stat().st_mode & 0o777 == 0o600
    with pytest.raises(PeerError, match="no terms yet"):
        site.node(site.ticket_for(), terms.new_session())
    with pytest.raises(UsageError, match="not on the roster"):
        site.accept(terms_for(KEYS["a"]))
    site.accept(terms)
    site = SiteFolder.load(path)
    rules = site.node(site.ticket_for(), terms.new_session()).rules
    assert (rules.terms, rules.validation_ratio) == (terms.fingerprint, 0.2)
    assert rules.budget.ledger == site.state / "privacy.ledger"
    with pytest.raises(PeerError, match="min_nodes is 2, and not 3"):
        site.node(site.ticket_for(), terms_for(site, min_nodes=2).new_session())


def test_setting_up_overwrites_nothing_and_leaves_no_half(path):
    path.write_text("mine")
    with pytest.raises(StorageError, match="exists already"):
        SiteFolder.create(path, "north")
    assert [each.read_text() for each in path.parent.iterdir()] == ["mine"]


def test_a_name_never_becomes_a_path(path):
    assert SiteFolder.create(path, "../St. Mary's").config.identity == path.with_suffix(".key")


@pytest.mark.parametrize(
    "setting",
    [
        {"terms": "abc"},
        {"sums": "scaffold"},
        {"validation_ratio": "0.2"},
        {"max_failures": 0},
        {"budget": {"epsilon": 3}},
        {"budget": {**BUDGET, "unit": "patient"}},
        {"budget": {**BUDGET, "folder": "x"}},
        {"budget": BUDGET, "allow_plain": ["query"]},
        {"threshold": "2/3"},
        {"sum": []},
        {"version": 3},
        {"version": 1},
    ],
    ids=str,
)
def test_a_bad_setting_is_named_and_not_written(site, path, setting):
    before = path.read_text()
    with pytest.raises(UsageError, match=rf"north\.json.*{next(iter(setting))}"):
        site.configure(**setting)
    assert path.read_text() == before


def test_a_version_1_file_keeps_its_policy_until_it_accepts_terms(path):
    KEYS["a"].save(path.with_suffix(".key"))
    path.write_text(json.dumps({"identity": "north.key", "state": "state", "threshold": "2/3"}))
    site = SiteFolder.load(path)
    assert site.rules is None
    terms = terms_for(site, threshold=0.5)
    with pytest.raises(PeerError, match="asks for threshold"):
        site.node(site.ticket_for(), terms.new_session())
    site = site.accept(terms)
    assert site.node(site.ticket_for(), terms.new_session()).rules == Rules(terms=terms.fingerprint)
    assert sorted(json.loads(path.read_text())) == ["identity", "state", "terms", "version"]


def test_keys_and_state_are_their_owners_alone(tmp_path):
    site = SiteFolder.create(tmp_path / "a.json", "a")
    terms = terms_for(site)
    node_file = site.accept(terms).create_node(terms.new_session())
    modes = [path.stat().st_mode & 0o777 for path in (site.config.identity, node_file, site.state)]
    assert modes == [0o600, 0o600, 0o700]


def test_a_run_file_holds_no_private_key(site, tmp_path):
    session = terms_for(site).new_session()
    join(site, site.ticket_for(), session).joined.protect(np.ones(2))
    by_hand = site.create_node(session)
    secret = site.config.identity.read_bytes()[-96:-32]
    assert len(files := list(site.state.glob("*.db"))) == 2
    assert not any(part in f.read_bytes() for f in files for part in (secret[:32], secret[32:]))

    assert Node.open(by_hand).name == site.open_node(session).name == "north"
    moved = shutil.move(site.config.identity, tmp_path / "moved.key")
    with pytest.raises(StorageError, match=r"north\.key"):
        Node.open(by_hand)
    assert Node.open(by_hand, Identity.load(moved)).name == "north"
    with pytest.raises(UsageError, match="another identity"):
        Node.open(by_hand, Identity.generate("north"))


def test_a_ticket_makes_one_file_for_one_session(site):
    terms, ticket = terms_for(site), site.ticket_for()
    session = terms.new_session()
    join(site, ticket, session).joined.protect(np.ones(2))
    with pytest.raises(PeerError, match="never sends a second"):
        join(site, ticket, session)
    with pytest.raises(PeerError, match="changed the session"):
        site.node(ticket, terms.new_session())
    (site.state / f"{ticket}.db").unlink()
    for unknown in (ticket, "0" * 32, "../north", None):
        with pytest.raises(PeerError, match="no file for this run"):
            site.node(unknown, session)


def test_changed_rules_hold_at_once_in_a_run(site):
    session, ticket = terms_for(site).new_session(), site.ticket_for()
    join(site, ticket, session)
    site = site.configure(budget=BUDGET)
    with pytest.raises(PeerError, match="without noise"):
        join(site, ticket, session)
    with pytest.raises(PeerError, match="min_nodes is 3, and not 2"):
        site.accept(terms_for(site, min_nodes=2)).node(ticket)
    with pytest.raises(PeerError, match="no terms yet"):
        site.configure(terms=None).node(ticket)


def test_a_lost_ledger_is_not_made_again(site, path):
    site.configure(budget=BUDGET).rules.budget.ledger.unlink()
    with pytest.raises(StorageError, match="would forget"):
        SiteFolder.load(path)


def test_the_log_and_the_failures_span_runs_and_keys(site):
    tickets = [site.ticket_for() for _ in range(2)]
    join(site, tickets[0], terms_for(site).new_session()).joined.protect(np.ones(2))
    join(site, tickets[1], terms_for(site).new_session()).permit.fail()
    renewed = site.configure(budget=BUDGET | {"ledger": "north-state/ledger.db"}).rekey()
    assert renewed.public != site.public
    assert (renewed.rules.terms, renewed.failures) == (None, 1)
    assert sorted(each.kind for each in renewed.log()) == ["failure", "upload"]
    with pytest.raises(PeerError, match="changed its key"):
        renewed.node(tickets[0])
    renewed.reset_failures()
    assert site.failures == 0


def test_a_throwaway_site_keeps_its_key_and_takes_any_session(tmp_path):
    site = SiteFolder.throwaway(tmp_path / "one", "one")
    assert SiteFolder.throwaway(tmp_path / "one", "one").public == site.public
    session = terms_for(site, min_nodes=2, threshold=0.5).new_session()
    assert join(site, site.ticket_for(), session, max_weight=5).joined.protect(np.ones(2))
    with pytest.raises(UsageError, match="belongs to"):
        SiteFolder.throwaway(tmp_path / "one", "two")
