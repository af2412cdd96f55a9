"""Real sites under a study of statistics: what they refuse, and how a run goes on after a crash."""

import logging
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from pinned_sites import COLUMNS, NAMES, Consortium, Killed, clinic_lines, pinned_task, with_task

import secagg
from secagg import DropoutError, PeerError, StorageError, Terms, UsageError
from secagg._link.link import Link
from secagg._node.site_folder import SiteFolder
from secagg._protocol.identity import Identity, sign
from secagg._study.agreed import AgreedStudy
from secagg._study.consent import Acceptance
from secagg._study.messages import StateUpdate
from secagg._study.state import statement
from secagg._study.statistics import analyses, server
from secagg._study.statistics.chain import Chain
from secagg._study.statistics.questions import Question
from secagg._study.words import study_in_words

REFUSED = (DropoutError, PeerError)
MODEL = (
    '[analyses.line]\nkind = "glm"\nfamily = "gaussian"\noutcome = "pressure"\nterms = ["age"]\n'
)
STUDY = f'title = "Test"\n{COLUMNS}{MODEL}'
SUMS = 5  # the counts, the scaling, and three of Newton's
FIVE = tuple("abcde")


@pytest.fixture
def sites(tmp_path):
    return Consortium(tmp_path, STUDY)


def sums_sent(sites, name):
    releases = SiteFolder.load(sites.config(name)).log()
    return [each.round for each in releases if each.kind == "upload"]


def assert_refused(sites, reason, chain=None, *, sums, name="a"):
    chain = chain or AgreedStudy(sites.terms).analyses.chain()
    with pytest.raises(REFUSED):
        server.run_chain(chain, sites.terms, sites.remote(), sites.out)
    assert reason in sites.refusals(name)[0]["reason"]
    assert sums_sent(sites, name) == list(range(sums))


class ChangedChain(Chain):
    """A server's, whose question at one step is `change` of the true one."""

    def __init__(self, sites, step, change):
        super().__init__("analyses", AgreedStudy(sites.terms).analyses.steps)
        self._step, self._change = step, change

    def next(self, state):
        if state.step != self._step:
            return super().next(state)
        return self._change(lambda: Chain.next(self, state))


@pytest.mark.parametrize("terms", [{}, {"threshold": 2 / 3}, {"scheme": "jl"}])
def test_real_sites_give_the_pooled_fit_and_erase_their_keys(tmp_path, terms):
    sites = Consortium(tmp_path, STUDY, names=FIVE, **terms)
    table = sites.result()["line"]
    rows = [pd.read_csv(path)[["age", "pressure"]] for path in sites.data.values()]
    within = pd.concat(each - each.mean() for each in rows)
    assert table["estimate"][0] == pytest.approx(np.polyfit(*within.to_numpy().T, 1)[0], rel=1e-12)
    assert sites.seen[-1] == ("e", "end")
    assert sums_sent(sites, "a") == list(range(SUMS))
    exchanges = len(sites.seen)
    pd.testing.assert_frame_equal(sites.result()["line"], table)
    assert len(sites.seen) == exchanges


def test_other_coefficients_are_refused(sites):
    def change(true):
        return replace(true(), given=np.nextafter(true().given, 9))

    assert_refused(sites, "not bound to the study's state", ChangedChain(sites, 3, change), sums=3)


def test_a_sum_of_another_shape_is_refused(sites):
    chain = ChangedChain(sites, 1, lambda true: replace(true(), size=true().size + 1))
    assert_refused(sites, "another range, shape", chain, sums=1)


def test_a_sum_after_the_last_is_refused(sites):
    chain = ChangedChain(sites, SUMS, lambda true: Question(3, None))
    assert_refused(sites, "no further sum", chain, sums=SUMS)


def test_the_sites_themselves_refuse_values_after_small_counts(tmp_path):
    sites = Consortium(tmp_path, "min_cell = 100\n" + STUDY.replace('["age"]', '["ward"]'))
    chain = ChangedChain(sites, 1, lambda true: Question(6, None))
    assert_refused(sites, "fewer than 100 rows where 'ward'", chain, sums=1)


def test_counts_that_the_server_has_raised_are_refused(sites, monkeypatch):
    chain = AgreedStudy(sites.terms).analyses.chain()
    after = chain.after
    monkeypatch.setattr(
        chain, "after", lambda state, sums: after(state, {"totals": sums["totals"] * 2})
    )
    assert_refused(sites, "not the one that follows", chain, sums=1)


def test_an_earlier_steps_true_sum_cannot_pass_for_this_ones(sites, monkeypatch):
    honest, sums = server._RosterLink.exact_sum, []

    def replaying(link, round, *given, **options):
        sums.append(honest(link, round, *given, **options))
        return sums[2] if round == 3 else sums[-1]

    monkeypatch.setattr(server._RosterLink, "exact_sum", replaying)
    assert_refused(sites, "in round 2, and the study is at 'analyses' in round 3", sums=4)


def test_a_patch_that_is_no_sum_is_refused(sites):
    def tamper(name, step, message):
        if step != "analyses" or not pinned_task(message).update.patch:
            return message
        patch = secagg.make_patch({"totals": np.ones(4)}, base={"totals": np.zeros(4)})
        return with_task(message, update=StateUpdate(patch=patch))

    sites.tamper = tamper
    assert_refused(sites, "no round's sum", sums=1)


@pytest.mark.parametrize(("signer", "stage"), [("server", "analyses"), ("b", "training")])
def test_a_state_needs_a_sites_signature_for_that_very_stage(sites, signer, stage):
    chain = AgreedStudy(sites.terms).analyses.chain()
    state = chain.after(chain.first, {"totals": np.array([900.0, 0, 3, 900])})
    key = sites.server if signer == "server" else Identity.load(sites.folder / "b.key")
    signature = sign(key, statement(sites.terms, stage, state.digest))
    update = StateUpdate(whole=state.to_bytes(), signer=signer, signature=signature)
    sites.tamper = lambda name, step, message: (
        with_task(message, state=state.digest, update=update) if step == "analyses" else message
    )
    assert_refused(sites, "no other site has signed", sums=0)


def test_a_request_without_one_site_is_refused_whatever_the_threshold(tmp_path, monkeypatch):
    sites = Consortium(tmp_path, STUDY, names=FIVE, threshold=2 / 3)
    monkeypatch.setattr(server._RosterLink, "_cohort_for_sums", lambda self: list("abcd"))
    assert_refused(sites, "the request leaves some out", sums=0)


def test_a_sum_is_not_finished_without_a_site_that_is_said_to_have_dropped_out(
    tmp_path, monkeypatch
):
    sites = Consortium(tmp_path, STUDY, names=FIVE, threshold=2 / 3)
    monkeypatch.setattr(server._RosterLink, "_carry", Link._carry)
    sites.tamper = lambda name, step, message: (
        None if (name, step) == ("e", "analyses") else message
    )
    assert_refused(sites, "survivor list", sums=1)
    assert not (sites.out / "states/analyses/progress.bin").exists()


def test_an_honest_server_stops_for_a_missing_site_and_goes_on_when_it_is_back(tmp_path):
    sites = Consortium(tmp_path, STUDY, names=FIVE, threshold=2 / 3)
    for at in "hello", "analyses":
        sites.tamper = lambda name, step, message, at=at: (
            None if (name, step) == ("e", at) else message
        )
        with pytest.raises(DropoutError, match="run the study again") as caught:
            sites.result()
        assert caught.value.pending == ("e",)
    assert sites.refusals("a") == []
    sites.tamper = lambda name, step, message: message
    assert sites.result()["line"].attrs["sites"] == 5


@pytest.mark.parametrize("stage", ["training", "calibration", "../other"])
def test_a_stage_that_the_study_lacks_is_refused(sites, stage):
    sites.tamper = lambda name, step, message: (
        with_task(message, stage=stage) if step == "analyses" else message
    )
    assert_refused(sites, "the study ", sums=0)


def kill_at_sum(sites, name, number):
    def tamper(to, step, message):
        if sites.seen.count((name, "analyses")) == number:
            sites.tamper = lambda name, step, message: message
            raise Killed
        return message

    sites.tamper = tamper
    with pytest.raises(Killed):
        sites.result()


@pytest.mark.parametrize(
    ("killed_before", "sent"), [("a", [0, 1, 2, 2, 3, 4]), ("b", [0, 1, 2, 3, 4])]
)
def test_a_restart_reuses_every_sum_that_a_site_has_checked(sites, tmp_path, killed_before, sent):
    kill_at_sum(sites, killed_before, 4)
    table = sites.result()["line"]
    assert sorted(sums_sent(sites, "c")) == sent
    pd.testing.assert_frame_equal(table, Consortium(tmp_path / "other", STUDY).result()["line"])


def test_a_site_that_has_lost_its_state_catches_up(sites):
    kill_at_sum(sites, "c", 4)
    next(sites.folder.glob("b-state/study-*/analyses.bin")).write_bytes(b"torn")
    assert len(sites.result()["line"]) == 1


def test_other_data_in_the_middle_are_refused_even_if_accepted(sites):
    kill_at_sum(sites, "c", 3)
    before = sites.data["a"].read_text()
    sites.data["a"].write_text("\n".join(clinic_lines(0, 59)))
    sites.accept("a")
    with pytest.raises(REFUSED, match="began the analyses with other data"):
        sites.result()
    sites.data["a"].write_text(before)
    sites.accept("a")
    assert sites.result()["line"].attrs["rows"] == 210


def test_another_reading_of_the_same_file_is_other_data(sites):
    kill_at_sum(sites, "c", 3)
    site, study = SiteFolder.load(sites.config("a")), AgreedStudy(sites.terms)
    Acceptance(site, study, sites.data["a"], {"decimal": ","}, None).accept()
    with pytest.raises(REFUSED, match="began the analyses with other data"):
        sites.result()


def test_a_running_site_forgets_its_rows_when_it_accepts_others(sites):
    running = {name: secagg.PinnedSite(sites.config(name)) for name in NAMES}

    def rows(out):
        remote = secagg.RemoteSites(
            lambda messages: [
                (name, running[name].handle(each)) for name, each in messages.items()
            ],
            identity=sites.server,
            terms=sites.terms,
        )
        return sites.study.run(remote, out=sites.folder / out)["line"].attrs["rows"]

    assert rows("first") == 210
    sites.data["a"].write_text("\n".join(clinic_lines(0, 50)))
    (sites.folder / "study.toml").write_text(STUDY.replace("Test", "Again"))
    sites.study = secagg.Study.load(sites.folder / "study.toml")
    sites.agree(Terms(sites.keys, sites.server.public, study=sites.study))
    assert rows("second") == 200


def test_a_folder_is_for_one_study(sites, tmp_path):
    sites.result()
    other = Consortium(tmp_path / "other", STUDY)
    with pytest.raises(StorageError, match="a run under other terms"):
        other.study.run(other.remote(), out=sites.out)
    other.out.mkdir()
    (other.out / "line.csv").write_text("mine")
    with pytest.raises(StorageError, match=r"line\.csv exists already"):
        other.result()
    assert other.seen == []


def test_a_site_with_a_budget_refuses_statistics(tmp_path, sites):
    budget = {"epsilon": 3, "delta": 1e-5, "unit": "row", "ledger": "ledger.db"}
    with pytest.raises(UsageError, match="has a privacy budget"):
        Consortium(tmp_path / "private", STUDY, rules={"budget": budget})
    SiteFolder.load(sites.config("a")).configure(budget=budget)
    assert_refused(sites, "releases nothing without noise", sums=0)


def test_two_sites_or_inexact_sums_are_refused(sites):
    for keys, options in (sites.keys[:2], {"min_nodes": 2}), (sites.keys, {"scheme": "lattice"}):
        with pytest.raises(UsageError, match="three sites or more, and exact sums"):
            AgreedStudy(Terms(keys, sites.server.public, study=sites.study, **options))


def test_a_table_is_read_once_for_all_sums(sites, monkeypatch, caplog):
    read, reads = analyses.read_extract, []
    monkeypatch.setattr(analyses, "read_extract", lambda *given: reads.append(1) or read(*given))
    with caplog.at_level(logging.INFO, "secagg"):
        sites.study.run(sites.data)
    assert len(reads) == len(NAMES)
    assert {"sum 5 of the analyses", "sum 5 of the analyses is done"} <= set(caplog.messages)


def test_accept_says_what_min_cell_does_not_cover(tmp_path):
    curves = '[analyses.c]\nkind = "survival"\ntime = "age"\nevent = "ill"\nevery = 5\n'
    words = study_in_words(
        AgreedStudy(Consortium(tmp_path, f"min_cell = 2\n{STUDY}{curves}").terms)
    )
    assert "min_cell covers only each group's totals" in " ".join(words)
    assert "rows: only those that have all of age, pressure, ill" in words
    assert words[-1].startswith("caution: min_cell is under the usual 5")
