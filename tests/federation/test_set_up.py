"""Studies on sites that the command line has set up, and on a transport that retries or loses."""

import pytest
import torch
from digits_plan import Digits, digits, same
from study_sites import DATA, Sites, step_of

from secagg import DropoutError, PeerError, Terms, UsageError
from secagg._cli import main
from secagg._node.site_folder import SiteFolder
from secagg.federation import Experiment, RemoteSites, StudySite
from secagg.training import TrainingArgs


@pytest.fixture
def set_up(tmp_path, monkeypatch):
    def by_the_guide(*rules):
        for name in DATA:
            main(["site", name, *rules])
        main(["identity", "hub", "-o", "hub.key"])
        main(["terms", *(f"{name}.pub" for name in DATA), "--aggregator", "hub.pub", "-o", "terms"])
        agreed = Terms.load("terms").fingerprint
        for name in DATA:
            main(["accept", "terms", "--site", f"{name}.json", "--fingerprint", agreed])

    monkeypatch.chdir(tmp_path)
    return by_the_guide


def exchange(messages):
    for name, message in messages.items():
        yield name, StudySite(f"{name}.json", DATA[name], plans=[Digits]).handle(message)


def by_roster():
    return RemoteSites(exchange, identity="hub.key", roster=[f"{name}.pub" for name in DATA])


def by_terms():
    return RemoteSites(exchange, identity="hub.key", terms="terms")


def test_sites_with_every_default_run_a_study_with_every_default(set_up, caplog):
    set_up()
    assert Experiment(Digits, by_terms()).run(1).table["nodes"][1] == 4
    assert "no rows are held out" in caplog.text


@pytest.mark.parametrize("options", [{}, {"args": TrainingArgs(epochs=2)}], ids=str)
def test_a_study_takes_the_sites_validation_ratio(set_up, options):
    set_up("--validation-ratio", "0.4")
    table = Experiment(Digits, by_roster(), terms="terms", **options).run(1).table
    assert table["scored_rows"][1] == 0.4 * sum(map(len, DATA.values()))


def test_other_terms_are_named_and_nobody_is_told_to_wait(set_up):
    set_up()
    with pytest.raises(DropoutError, match=r"min_nodes is 3, and not 4.*terms=") as raised:
        Experiment(Digits, by_roster()).run(1)
    assert "wait" not in str(raised.value).lower()


def test_terms_stand_for_the_options_in_one_process_too(set_up):
    set_up()
    assert Experiment(Digits, DATA, terms="terms").run(1).table["nodes"][1] == 4
    with pytest.raises(UsageError, match="sets threshold already"):
        Experiment(Digits, by_terms(), threshold=2 / 3)
    with pytest.raises(UsageError, match="exactly those sites"):
        Experiment(Digits, digits(dict.fromkeys("abc", 10)), terms="terms")


def test_a_transport_may_send_every_message_twice(tmp_path):
    def twice(messages):
        list(sites.exchange(messages))
        return sites.exchange(messages)

    sites = Sites(tmp_path)
    remote, local = (
        Experiment(Digits, each, strategy="clipped").run(2) for each in (sites.remote(twice), DATA)
    )
    assert same(remote.parameters, local.parameters)
    assert [len([*(tmp_path / name).glob("*.db")]) for name in DATA] == [1, 1, 1, 1]


@pytest.mark.parametrize("step", ["validate 0", "train 1"])
def test_one_lost_reply_costs_a_round_at_most(tmp_path, step):
    def losing(messages):
        for name, reply in sites.exchange(messages):
            if name == "a" and sites.seen[-1][1] == step and not lost:
                lost.append(reply)
            else:
                yield name, reply

    sites, lost = Sites(tmp_path), []
    assert Experiment(Digits, sites.remote(losing)).run(2).table["nodes"][2] == 4
    assert lost


def test_a_site_that_lost_its_state_stops_the_study_with_the_reason(tmp_path):
    def study():
        return Experiment(Digits, sites.remote(), min_nodes=4, out=tmp_path / "run")

    sites = Sites(tmp_path, min_nodes=4)
    study().run(1)
    for state in (tmp_path / "a/training").glob("*.state"):
        state.unlink()
    sites.seen.clear()
    with pytest.raises(PeerError, match=r"a: .*has no state"):
        study().run(8, resume=True)
    assert ("b", "train 3") not in sites.seen


def test_a_study_that_makes_no_progress_stops_with_the_reasons(tmp_path):
    sites = Sites(tmp_path, min_nodes=4)
    sites.lost = lambda name, step: name == "b" and step.startswith("train")
    with pytest.raises(PeerError, match=r"(?s)3 rounds in a row.*b: no reply in time"):
        Experiment(Digits, sites.remote(), min_nodes=4).run(50)


def test_two_studies_at_the_same_sites_do_not_disturb_each_other(tmp_path):
    def interrupted(messages):
        yield from sites.exchange(messages)
        if step_of(messages["a"]) == "train 1":  # Its later sums are still to come.
            Experiment(Digits, sites.remote()).run(1)

    sites = Sites(tmp_path)
    remote, local = (
        Experiment(Digits, each, strategy="clipped").run(1)
        for each in (sites.remote(interrupted), DATA)
    )
    assert same(remote.parameters, local.parameters)


def test_a_site_without_a_score_costs_the_round_its_score_and_is_named_at_the_start(tmp_path):
    class Overflowing(Digits):
        def testing_step(self, batch):
            is_due = self.model_args["at_once"] or self.model.head.bias.abs().sum() > 0
            return {"accuracy": torch.inf if is_due and len(batch[0]) < 7 else 0.5}

        def init_model(self):
            model = super().init_model()
            torch.nn.init.zeros_(model.head.bias)
            return model

    sites = Sites(tmp_path, plans=[Overflowing])
    table = Experiment(Overflowing, sites.remote(), model_args={"at_once": False}).run(1).table
    assert (table["nodes"][1], table["scored_nodes"].tolist()) == (4, [4, 0])
    assert SiteFolder.load(tmp_path / "b.json").failures == 1
    assert "too large" in (tmp_path / "b/last-failure.txt").read_text()
    with pytest.raises(UsageError, match="untrained model has no score"):
        Experiment(Overflowing, sites.remote(), model_args={"at_once": True}).run(1)
