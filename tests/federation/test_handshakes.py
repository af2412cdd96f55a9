"""A study runs its handshakes by itself, and its sites erase their keys when it ends."""

import time

import cryptography
import pytest
from digits_plan import Digits, same
from study_sites import DATA, Sites, step_of

from secagg import PeerError
from secagg._node.node_file import NodeFile
from secagg._node.site_folder import SiteFolder
from secagg.federation import Experiment, _network, _simulation
from secagg.training._site.round import NodeRound

DAY = 86400


def node_files(sites, name):
    return list(
        map(NodeFile.open, SiteFolder.load(sites.folder / f"{name}.json").runs.node_files())
    )


def holders(sites):
    """The sites that hold any key of a handshake."""
    return "".join(n for n in DATA if any(f._read(f._read_keys) for f in node_files(sites, n)))


def steps(sites, name="a"):
    return [step for to, step in sites.seen if to == name]


def after_handshakes(sites):
    """The requests that came right after a handshake."""
    pairs = zip(steps(sites), steps(sites)[1:], strict=False)
    return [step for before, step in pairs if before == "handshake" != step]


def test_one_handshake_serves_a_run_and_its_later_sums_and_a_resume_gets_another(tmp_path):
    def exchange(messages):
        held.append(holders(sites))
        return sites.exchange(messages)

    sites, held = Sites(tmp_path, handshake=True), []
    experiment = Experiment(Digits, sites.remote(exchange), strategy="clipped", out=tmp_path / "o")
    assert experiment.run(1).table["nodes"].tolist() == [0, 4]
    assert steps(sites)[:6] == ["hello", *["handshake"] * 3, "validate 0", "train 1"]
    assert (steps(sites)[-1], held[-1], holders(sites)) == ("end", "abcd", "")
    assert experiment.run(2, resume=True).table["nodes"].tolist() == [0, 4, 4]
    assert (after_handshakes(sites), holders(sites)) == (["validate 0", "train 2"], "")


def test_without_a_handshake_in_the_terms_none_of_its_messages_is_sent(tmp_path):
    sites = Sites(tmp_path)
    Experiment(Digits, sites.remote()).run(0)
    assert steps(sites) == ["hello", "validate 0"]


@pytest.mark.parametrize("missed", ["hello", pytest.param("handshake", marks=pytest.mark.long)])
def test_a_late_site_brings_a_new_handshake(tmp_path, missed):
    sites = Sites(tmp_path, handshake=True)
    sites.lost = lambda name, step: (name, step) == ("d", missed) and len(steps(sites)) < 5
    table = Experiment(Digits, sites.remote()).run(1).table
    assert table["scored_nodes"].tolist() == [3, 4]
    assert after_handshakes(sites) == ["validate 0", "train 1"]


@pytest.mark.long
def test_a_site_that_has_lost_its_keys_gets_new_ones(tmp_path):
    def exchange(messages):
        if "b" in messages and step_of(messages["b"]) == "train 1":
            node_files(sites, "b")[0].erase_keys()
        return sites.exchange(messages)

    sites = Sites(tmp_path, handshake=True)
    remote = sites.remote(exchange)
    assert Experiment(Digits, remote).run(2).table["nodes"].tolist() == [0, 0, 4]
    assert after_handshakes(sites) == ["validate 0", "train 2"]


@pytest.mark.long
def test_keys_are_renewed_before_any_site_erases_them_but_never_within_a_round(
    tmp_path, monkeypatch
):
    def exchange(messages):
        if step_of(messages["a"]) == "train 1":
            monkeypatch.setattr(time, "time", lambda: start + 1.1 * DAY)
        return sites.exchange(messages)

    sites, start = Sites(tmp_path, handshake=True), time.time()
    sites.configure("b", max_key_days=2)
    table = Experiment(Digits, sites.remote(exchange), strategy="clipped").run(1).table
    assert table["nodes"].tolist() == [0, 4]
    assert after_handshakes(sites) == ["validate 0", "validate 1"]


@pytest.mark.parametrize(
    "stop", [KeyboardInterrupt, pytest.param(RuntimeError, marks=pytest.mark.long)]
)
def test_a_run_that_stops_leaves_no_key_and_no_update(tmp_path, stop):
    def stopping(round):
        round.train()
        if sites.trained():  # and so this is no rehearsal
            assert len(list(tmp_path.rglob("*.kept"))) == len(DATA)
            sites.configure("c", terms="0" * 64)  # This site no longer accepts the run's terms.
            raise stop

    sites = Sites(tmp_path, handshake=True)
    with pytest.raises(stop):
        Experiment(Digits, sites.remote(), strategy=stopping).run(1)
    assert (holders(sites), list(tmp_path.rglob("*.kept"))) == ("", [])


@pytest.mark.long
def test_a_simulation_that_stops_leaves_no_update_in_its_folder(tmp_path):
    def stopping(round):
        round.train()
        assert len(list(tmp_path.rglob("*.kept"))) == len(DATA)
        raise KeyboardInterrupt

    terms = Sites(tmp_path, handshake=True).terms
    with pytest.raises(KeyboardInterrupt):
        Experiment(Digits, DATA, terms=terms, strategy=stopping, out=tmp_path / "out").run(1)
    assert list(tmp_path.rglob("*.kept")) == []


def test_a_transport_that_breaks_at_the_end_costs_no_result(tmp_path, caplog):
    def exchange(messages):
        for name, reply in sites.exchange(messages):
            yield name, reply
            if sites.seen[-1] == ("b", "end"):
                raise ConnectionError

    sites = Sites(tmp_path, handshake=True)
    assert Experiment(Digits, sites.remote(exchange)).run(0).table["scored_nodes"].tolist() == [4]
    assert holders(sites) == "cd"
    assert "secagg: 'c', 'd' may still hold this run's keys" in caplog.text


def test_an_old_cryptography_stops_the_run_with_the_way_out(tmp_path, monkeypatch):
    sites = Sites(tmp_path, handshake=True)
    monkeypatch.setattr(cryptography, "__version__", "44.0.0")
    with pytest.raises(PeerError, match=r"(?s)too many sites refuse.*a: .* pip install"):
        Experiment(Digits, sites.remote()).run(1)


def test_the_table_counts_the_bytes_of_the_handshake(tmp_path):
    def exchange(messages):
        sent.extend(
            len(each) for each in messages.values() if step_of(each) not in ("hello", "end")
        )
        return sites.exchange(messages)

    sites, sent = Sites(tmp_path, handshake=True), []
    table = Experiment(Digits, sites.remote(exchange)).run(0).table
    assert (len(sent), sum(sent)) == (4 * len(DATA), table["download_bytes"][0])


@pytest.mark.long
def test_simulated_sessions_and_resumes_add_no_handshake_to_the_costs(tmp_path, monkeypatch):
    terms = Sites(tmp_path, handshake=True).terms
    unbroken = Experiment(Digits, DATA, terms=terms).run(2)
    monkeypatch.setattr(_simulation, "ROUNDS_PER_SESSION", 2)
    experiment = Experiment(Digits, DATA, terms=terms, out=tmp_path / "out")
    experiment.run(0)
    resumed = experiment.run(2, resume=True)
    assert same(resumed.parameters, unbroken.parameters)
    costs = ["time", "download_bytes", "upload_bytes"]
    assert resumed.table[costs].equals(unbroken.table[costs])


def test_a_plain_run_under_such_terms_needs_no_handshake(tmp_path, monkeypatch):
    terms = Sites(tmp_path, handshake=True).terms
    monkeypatch.setattr(cryptography, "__version__", "44.0.0")
    table = Experiment(Digits, DATA, terms=terms, scheme="plain").run(1).table
    assert table["nodes"].tolist() == [0, 4]


@pytest.mark.long
def test_a_site_that_came_back_under_a_new_address_erases_both_its_files(tmp_path):
    sites, names = Sites(tmp_path, handshake=True, threshold=0.5), {name: name for name in DATA}

    def exchange(messages):
        for address, message in messages.items():
            if address in names:
                yield address, sites.site(names[address]).handle(message)
        if "a" in names and "second sum" in map(step_of, messages.values()):
            names["a again"] = names.pop("a")

    remote = sites.remote(exchange, addresses=lambda: list(names))
    Experiment(Digits, remote, bits=16).run(2, progress=False)
    assert (len(node_files(sites, "a")), holders(sites)) == (2, "")
    assert list(tmp_path.rglob("*.kept")) == []


def test_a_site_that_is_still_training_when_the_run_ends_keeps_no_update(tmp_path, monkeypatch):
    sites, send = Sites(tmp_path, handshake=True), NodeRound._send

    def after_the_end(self):
        if self._request.train:
            self._own.gate.secagg.erase_keys()
        send(self)

    monkeypatch.setattr(NodeRound, "_send", after_the_end)
    monkeypatch.setattr(_network.Network, "_end_session", lambda self: None)  # It came before.
    Experiment(Digits, sites.remote(), bits=16).run(1, progress=False)
    assert "train 1" in steps(sites)
    assert list(tmp_path.rglob("*.kept")) == []
