"""Experiments over `RemoteSites`, against sites that pin terms and have rules."""

import logging
import runpy
import sys
import time
from dataclasses import replace
from pathlib import Path

import nibabel
import pytest
import torch
from digits_plan import Digits, Personal, digits, same
from hypothesis import given, settings
from hypothesis import strategies as st
from study_sites import DATA, RULES, Sites, step_of

from secagg import DropoutError, Identity, PeerError, UsageError
from secagg._link.messages import HELLO, WORK, Hello, SiteTask, payload_of
from secagg.federation import STRATEGIES, Experiment, Fastest, FixedGroups, RemoteSites, StudySite
from secagg.training import TrainingArgs, TrainingReply

EXAMPLE = Path(__file__).parents[2] / "examples/study"


def close(one, other, tolerance=1e-6):
    torch.testing.assert_close(one.parameters, other.parameters, rtol=0, atol=tolerance)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_strategy_gives_the_model_of_one_process(tmp_path, strategy):
    remote, local = (
        Experiment(Personal, sites, strategy=strategy, model_args={"batch_norm": True}).run(2)
        for sites in (Sites(tmp_path).remote(), DATA)
    )
    assert remote.table["nodes"].tolist() == [0, 4, 4]
    assert same(remote.parameters, local.parameters)
    assert remote.table["accuracy"].tolist() == local.table["accuracy"].tolist()


@pytest.mark.parametrize("strategy", ["scaffold", "clipped"])
def test_a_site_that_vanishes_is_a_dropout_and_may_come_back(tmp_path, strategy):
    def without_b(context):
        return list("acd" if context.round == 2 else "abcd")

    sites = Sites(tmp_path, threshold=2 / 3)
    sites.lost = lambda name, step: (name, step) == ("b", "train 2")
    options = {"strategy": strategy, "threshold": 2 / 3}
    remote = Experiment(Personal, sites.remote(), **options).run(3)
    assert remote.table["nodes"].tolist() == [0, 4, 3, 4]
    assert remote.table["scored_nodes"].tolist() == [4, 4, 3, 4]
    close(remote, Experiment(Personal, DATA, selection=without_b, **options).run(3))


@pytest.mark.parametrize(("strategy", "step"), [("fedavgm", "train 1"), ("clipped", "sum")])
def test_a_round_that_cannot_finish_is_skipped(tmp_path, caplog, strategy, step):
    sites = Sites(tmp_path)
    sites.lost = lambda name, _: name == "b" and ("b", step) in sites.seen
    result = Experiment(Digits, sites.remote(), strategy=strategy).run(2)
    assert result.table["nodes"].tolist() == [0, 0, 3]
    assert "round 1 is skipped" in caplog.text
    assert "b: no reply in time" in caplog.text


def test_a_site_that_keeps_failing_is_asked_ever_more_rarely(tmp_path):
    sites = Sites(tmp_path)
    sites.lost = lambda name, step: name == "b" and step.startswith("train")
    result = Experiment(Digits, sites.remote()).run(7)
    assert result.table["nodes"].tolist() == [0, 0, 0, 3, 0, 3, 3, 3]


@pytest.mark.parametrize("fatal", [("c", "train 2"), ("b", "validate 2")])
def test_a_killed_server_resumes_to_the_same_model(tmp_path, fatal):
    def kill(*event):
        if event == fatal:
            raise KeyboardInterrupt

    def experiment():
        return Experiment(Personal, sites.remote(), strategy="scaffold", out=tmp_path / "run")

    sites = Sites(tmp_path)
    sites.lost = kill
    with pytest.raises(KeyboardInterrupt):
        experiment().run(3)
    sites.lost = lambda *event: False
    resumed = experiment().run(3, resume=True)
    assert same(
        resumed.parameters, Experiment(Personal, DATA, strategy="scaffold").run(3).parameters
    )


def test_addresses_are_not_names_and_may_change(tmp_path, caplog):
    def exchange(messages):
        for address, message in messages.items():
            name, step = book[address], step_of(message)
            greeted.extend([address] * (step == "hello"))
            yield address, "no such app" if name is None else sites.site(name).handle(message)
        yield 404, b"from nobody"
        if step == "validate 1":
            book[70] = book.pop(7)

    sites, greeted = Sites(tmp_path), []
    book = {7: "a", 8: "b", 9: "c", 10: "d", 11: None}
    result = Experiment(Digits, sites.remote(exchange, addresses=lambda: [*book])).run(2)
    assert result.table["nodes"].tolist() == [0, 4, 4]
    assert [greeted.count(address) for address in (7, 70, 8)] == [1, 1, 1]
    assert "site 11 is left out: no such app" in caplog.text


def test_one_dropout_takes_its_group_out(tmp_path):
    data = digits(dict.fromkeys("abcdef", 20))
    terms = {"groups": [["a", "b"], ["c", "d"], ["e", "f"]], "threshold": 0.5}
    sites = Sites(tmp_path, data, **terms)
    sites.lost = lambda name, step: (name, step) == ("f", "train 2")
    result = Experiment(Personal, sites.remote(), strategy="scaffold", **terms).run(3)
    assert result.table["nodes"].tolist() == [0, 6, 4, 6]
    with pytest.raises(UsageError, match="rest of its group"):
        Experiment(Digits, data, selection=FixedGroups([list("abc")]), **terms).run(1)


def test_the_fastest_sites_are_chosen_among_those_that_are_there(tmp_path):
    def fastest(context):
        return Fastest(3)(replace(context, seconds=dict(zip("abcd", range(4), strict=True))))

    sites = Sites(tmp_path).remote(addresses=lambda: "bcd")
    assert Experiment(Digits, sites, selection=fastest).run(1).table["nodes"][1] == 3


def test_times_are_real(tmp_path):
    class Slow(Digits):
        def training_data(self, data):
            time.sleep(0.3 * (data is DATA["a"]))
            return data

    def fastest(context):
        seconds.update(context.seconds)
        return Fastest(3)(context)

    seconds, start = {}, time.perf_counter()
    result = Experiment(Slow, Sites(tmp_path, plans=[Slow]).remote(), selection=fastest).run(2)
    row = result.table.loc[1]
    assert 0.6 <= seconds["a"] <= row["compute_time"] < row["round_time"]
    assert result.table["time"][2] < time.perf_counter() - start
    assert result.table[["download_time", "upload_time"]].isna().all(axis=None)
    bars = result.plot().axes[1].patches
    assert sum(bar.get_height() for bar in bars) == pytest.approx(result.table["time"][2])


def own_score(update):
    return {"score": torch.tensor(update.metrics["local/accuracy"])}


def model_by_score(update):
    share = update.metrics["local/accuracy"] / update.received["score"].item()
    return {name: share * each for name, each in update.parameters.items()}


def by_score(round):
    round.train(upload_update=False, validate=True)
    score = round.mean(own_score, like={"score": torch.zeros(())})
    return round.mean(model_by_score, send=score)


def test_a_users_named_functions_run_where_the_site_has_and_allows_them(tmp_path):
    sites = Sites(tmp_path, functions=[own_score])
    with pytest.raises(UsageError, match=r"site 'a' do not allow .* add .own_score. to .sums"):
        Experiment(Digits, sites.remote(), strategy=by_score).run(1)
    for name in DATA:
        sites.configure(name, sums=["own_score", "model_by_score"])
    with pytest.raises(UsageError, match=r"lacks .* 'model_by_score'"):
        Experiment(Digits, sites.remote(), strategy=by_score).run(1)
    assert not sites.trained()
    sites.functions = [own_score, model_by_score]
    remote, local = (
        Experiment(Digits, s, strategy=by_score).run(2) for s in (sites.remote(), DATA)
    )
    assert same(remote.parameters, local.parameters)
    assert not same(local.parameters, Experiment(Digits, DATA).run(2).parameters)


def test_a_closure_is_refused_before_any_message(tmp_path):
    def strategy(round):
        def scaled(update):
            return {name: round.number * each for name, each in update.parameters.items()}

        round.train(upload_update=False)
        return round.mean(scaled, tag="model")

    sites = Sites(tmp_path)
    with pytest.raises(UsageError, match=r"closure .* StudySite\(functions="):
        Experiment(Digits, sites.remote(), strategy=strategy).run(1)
    assert not sites.seen


def test_the_rehearsal_leaves_no_trace(tmp_path):
    class Counting:
        calls = 0

        def __call__(self, round):
            self.calls += 1
            round.state["calls"] = round.state.get("calls", torch.tensor(0)) + 1
            round.history.store(f"call {len(round.history.search(tags='mine'))}", 0, tags="mine")
            assert self.calls == round.state["calls"] == len(round.history.search(tags="mine")) == 1
            return round.train().parameters

    strategy = Counting()
    Experiment(Digits, Sites(tmp_path).remote(), strategy=strategy).run(1)
    assert strategy.calls == 1


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"min_nodes": 2}, DropoutError, "terms"),
        ({"args": TrainingArgs(validation_ratio=0.3)}, PeerError, "validation_ratio"),
        ({"scheme": "plain"}, UsageError, "in the clear"),
        ({"dropout": 0.1}, UsageError, "real times"),
        ({"device": "meta"}, UsageError, "StudySite"),
    ],
)
def test_a_mistake_in_the_set_up_is_named_before_any_training(tmp_path, options, error, message):
    sites = Sites(tmp_path)
    with pytest.raises(error, match=message):
        Experiment(Digits, sites.remote(), **options).run(1)
    assert not sites.trained()


def test_refusals_end_the_study_only_if_too_few_sites_remain(tmp_path):
    sites = Sites(tmp_path)
    sites.configure("a", sums=[])
    result = Experiment(Digits, sites.remote(), strategy="scaffold").run(3)
    assert result.table["nodes"].tolist() == [0, 0, 3, 3]
    sites.configure("b", sums=[])
    with pytest.raises(PeerError, match=r"(?s)too many sites refuse.*scaffold"):
        Experiment(Digits, sites.remote(), strategy="scaffold").run(5)


def test_a_sites_failure_tells_the_server_nothing_of_its_data(tmp_path, caplog):
    class Failing(Digits):
        def training_data(self, data):
            self.fails = data is DATA["b"]
            return data

        def training_step(self, batch):
            if self.fails:
                raise ValueError("patient 17")
            return super().training_step(batch)

    sites = Sites(tmp_path, plans=[Failing], threshold=2 / 3)
    with caplog.at_level(logging.INFO):
        result = Experiment(Failing, sites.remote(), threshold=2 / 3).run(1)
    assert result.table["nodes"][1] == 3
    told = [each.getMessage() for each in caplog.records if each.name != "secagg.training"]
    assert any("from b" in line for line in told)
    assert not any("patient" in line for line in told)
    assert "patient 17" in (tmp_path / "b/last-failure.txt").read_text()


def recorded(sites, wanted):
    """Run a round, and return the first message of that step that site "a" was sent."""

    def exchange(messages):
        found.extend(m for n, m in messages.items() if n == "a" and step_of(m) == wanted)
        return sites.exchange(messages)

    found = []
    Experiment(Digits, sites.remote(exchange)).run(1)
    return SiteTask.from_bytes(found[0])


def test_a_request_cannot_be_replayed_under_a_new_ticket_or_without_protection(tmp_path):
    def reply_to(task):
        return TrainingReply.from_bytes(payload_of(site.handle(task.to_bytes())))

    sites = Sites(tmp_path)
    task, site = recorded(sites, "train 1"), sites.site("a")
    assert not reply_to(task).ok
    ticket = Hello.from_reply(site.handle(SiteTask(HELLO, task.session, {}).to_bytes())).ticket
    again = reply_to(SiteTask(WORK, task.session, {**task.tickets, "a": ticket}, task.payload))
    assert (again.ok, again.upload) == (False, b"")
    with pytest.raises(PeerError, match="requires secure aggregation"):
        reply_to(SiteTask(WORK, None, task.tickets, task.payload))


def test_damaged_messages_get_a_reply_and_damaged_replies_a_peer_error(tmp_path):
    sites = Sites(tmp_path)
    hello, site = recorded(sites, "hello").to_bytes(), sites.site("a")
    greeting = site.handle(hello)
    assert Hello.from_reply(greeting).sums == tuple(RULES["sums"])

    @settings(max_examples=40)
    @given(st.integers(0, len(hello) - 1), st.binary(max_size=2))
    def check(place, junk):
        with pytest.raises(PeerError):
            Hello.from_reply(site.handle(hello[:place] + junk[: len(hello) - 1 - place]))
        with pytest.raises(PeerError):
            Hello.from_reply(greeting[: place % (len(greeting) - 2)] + junk)

    check()
    with pytest.raises(PeerError, match="must be bytes"):
        payload_of(site.handle("text"))


def test_abort_stops_the_running_task(tmp_path):
    class Stopped(Digits):
        def training_step(self, batch):
            steps.append(site.abort())
            return super().training_step(batch)

    sites, steps = Sites(tmp_path, plans=[Stopped]), []

    def exchange(messages):
        nonlocal site
        for name, message in messages.items():
            yield name, (site := sites.site(name)).handle(message)

    site, args = None, TrainingArgs(num_updates=9, validation_ratio=0.2)
    assert Experiment(Stopped, sites.remote(exchange), args=args).run(1).table["nodes"][1] == 0
    assert len(steps) == len(DATA)


def test_bad_arguments_are_named(tmp_path):
    config = Sites(tmp_path).folder / "a.json"
    with pytest.raises(UsageError, match="def, at a module's top"):
        StudySite(config, DATA["a"], plans=[Digits], functions=[lambda update: {}])
    with pytest.raises(UsageError, match="subclass of TrainingPlan"):
        StudySite(config, DATA["a"], plans=[Digits()])
    with pytest.raises(UsageError, match="roster must list"):
        RemoteSites(dict, identity=Identity.generate("server"), roster="a.pub")


def test_the_example_learns_and_writes_nifti(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLE)
    monkeypatch.setattr(sys, "argv", ["study.py", str(tmp_path)])
    example = runpy.run_path(str(EXAMPLE / "study.py"), run_name="__main__")
    assert "segmentations" in capsys.readouterr().out
    (path,) = tmp_path.glob("predictions*/subject2.nii.gz")
    found, truth = nibabel.load(path).get_fdata() > 0, example["scans"]("new", 2)[1][1].numpy() > 0
    assert 2 * (found & truth).sum() / (found.sum() + truth.sum()) > 0.8
