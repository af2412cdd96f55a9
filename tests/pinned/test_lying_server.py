"""Each way in which a server might depart from the study is refused, before a row is read.

The server here has its real key, so its requests are signed and bound as an honest one's are.
"""

import json
import threading
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from blake3 import blake3
from pinned_sites import (
    NAMES,
    PLAN,
    Consortium,
    Killed,
    on_plan,
    on_tables,
    pinned_task,
    with_task,
)

import secagg
from secagg import DropoutError, Node, Noise, PeerError, Terms
from secagg._link.messages import SiteTask, bound_tickets
from secagg._node.site_folder import SiteFolder
from secagg._protocol.agreement import study_of
from secagg._protocol.identity import Identity, sign
from secagg._protocol.pinned_study import PinnedStudy
from secagg._study.messages import PinnedReply, StateUpdate
from secagg._study.state import StudyState, statement
from secagg._study.state_feed import StateFeed
from secagg._study.training import network, server
from secagg._study.training import site as site_side
from secagg._study.training.course import Course, snapshot_of
from secagg._study.training.plan_source import plan_class
from secagg._values.base import Snapshot
from secagg._values.patch import Patch
from secagg.federation import Experiment, FedAvgM, RemoteSites, StudySite
from secagg.federation._steps import SiteSteps
from secagg.training import TrainingRequest

REFUSED = (DropoutError, PeerError)


@pytest.fixture
def sites(tmp_path):
    return Consortium(tmp_path)


def assert_refused(sites, reason, *, reads, course=None, names=NAMES):
    """`reads` counts the honest requests that came before: each scoring, and each training."""
    with pytest.raises(REFUSED):
        server.run_training(course or Course(sites.terms), sites.source, sites.remote(), sites.out)
    for name in names:
        assert reason in sites.refusals(name)[0]["reason"]
        assert sites.reads(name) == reads
        assert SiteFolder.load(sites.config(name)).failures == 0


def opening_with(monkeypatch, at, **changes):
    """The server changes that request, or the options of its sum, before it signs."""
    honest = network.PinnedNetwork.open

    def lying(self, request, selected, state_ids, **options):
        if f"{'train' if request.train else 'score'} {request.round}" == at:
            request = changes.get("request", lambda same: same)(request)
            state_ids = changes.get("state_ids", state_ids)
            options |= changes.get("options", {})
        return honest(self, request, selected, state_ids, **options)

    monkeypatch.setattr(network.PinnedNetwork, "open", lying)


def with_args(**args):
    return lambda request: replace(request, args=replace(request.args, **args))


@pytest.mark.parametrize("check_model", ["true", "false"])
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (with_args(learning_rate=1e-6), "learning_rate=1e-06"),
        (with_args(num_updates=1), "num_updates=1"),
        (with_args(batch_size=1), "batch_size=1"),
        (with_args(seed=7), "seed=7"),
        (with_args(metrics="mse"), "metrics="),
        (with_args(validate_local=True), "validate_local=True"),
        (lambda request: replace(request, model_args={"wide": 1}), "model_args"),
        (lambda request: replace(request, plan="Other"), "plan"),
        (lambda request: replace(request, source=PLAN), "source"),
        (lambda request: replace(request, upload_update=False), "upload_update"),
        (lambda request: replace(request, round=9), "round"),
    ],
)
def test_other_arguments(tmp_path, monkeypatch, change, reason, check_model):
    sites = Consortium(tmp_path, on_plan(1, f"check_model = {check_model}"))
    opening_with(monkeypatch, "train 1", request=change)
    assert_refused(sites, reason, reads=1)


def test_other_arguments_that_the_message_does_not_show(sites, monkeypatch):
    """The sum is bound to a tiny learning rate, and the message has the study's."""

    def hide(name, step, message):
        if step != "train 1":
            return message
        asked = TrainingRequest.from_bytes(pinned_task(message).request)
        return with_task(message, request=with_args(learning_rate=None)(asked).to_bytes())

    opening_with(monkeypatch, "train 1", request=with_args(learning_rate=1e-6))
    sites.tamper = hide
    assert_refused(sites, "not bound to the study's state and settings", reads=1)


def test_another_schedule(tmp_path, monkeypatch):
    sites = Consortium(tmp_path, on_plan(3, "rate_decay = 0.5\nargs = { learning_rate = 0.2 }"))
    opening_with(monkeypatch, "train 2", request=with_args(learning_rate=0.2))
    assert_refused(sites, "learning_rate=0.2, and the study has 0.1", reads=3)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"scales": {"0.weight": 1e-9}}, "another range"),
        ({"scales": None}, "another range"),
        ({"bits": 8}, "bits=8"),
        ({"max_weight": 40}, "limits the sites' weights"),
        ({"aux_weighted": True}, "weighting"),
        ({"bits": None, "scales": None}, "packing"),
    ],
)
def test_other_ranges(sites, monkeypatch, options, reason):
    opening_with(monkeypatch, "train 2", options=options)
    assert_refused(sites, reason, reads=3)


@pytest.mark.parametrize("check_model", ["true", "false"])
def test_less_noise(tmp_path, monkeypatch, check_model):
    more = f'check_model = {check_model}\nnoise = {{ epsilon = 3, unit = "site" }}'
    sites = Consortium(tmp_path, on_plan(2, more))
    opening_with(monkeypatch, "train 1", options={"noise": Noise(0.01, 1.0)})
    assert_refused(sites, "multiplier=0.01", reads=0)


def test_scores_in_a_study_with_noise(tmp_path, monkeypatch):
    sites = Consortium(tmp_path, on_plan(2, 'noise = { epsilon = 3, unit = "site" }'))
    monkeypatch.setattr(server, "_NoScores", server.Scorer)
    assert_refused(sites, "no scores", reads=0)


def test_an_earlier_state_of_the_sites_own_layers(sites, monkeypatch):
    opening_with(monkeypatch, "train 2", state_ids={})
    assert_refused(sites, "state_id", reads=3)


def test_other_control_variates(tmp_path, monkeypatch):
    def steer(request):
        return replace(request, aux={name: each + 1 for name, each in request.aux.items()})

    sites = Consortium(tmp_path, on_plan(2, 'strategy = "scaffold"'))
    opening_with(monkeypatch, "train 2", request=steer)
    assert_refused(sites, "not bound to the study's state", reads=3)


def test_aux_vars_that_an_unchecked_study_has_no_use_for(tmp_path):
    sites = Consortium(tmp_path, on_plan(1, "check_model = false"))
    course = Course(sites.terms)
    course.training = replace(course.training, strategy=secagg.federation.Scaffold())
    assert_refused(sites, "aux vars", reads=1, course=course)


@pytest.mark.parametrize(
    "change", [{"weighted": False}, {"function": secagg.federation._strategies._weighted_change}]
)
def test_another_later_sum(tmp_path, monkeypatch, change):
    sites = Consortium(tmp_path, on_plan(1, 'check_model = false\nstrategy = "clipped"'))
    honest = SiteSteps.gather
    monkeypatch.setattr(
        SiteSteps,
        "gather",
        lambda self, asked: honest(self, replace(asked, **change) if asked.as_mean else asked),
    )
    assert_refused(sites, "no such sum", reads=2)


def first_model(sites, change):
    course = Course(sites.terms)
    with plan_class(course.training, sites.source) as kind:
        built = course.build(kind)
    change(built.first_model)
    course.build = lambda kind: built
    course.first_model = snapshot_of(built.first_model).digest.hex()
    return course


def test_another_first_model(sites):
    course = first_model(sites, lambda model: model["0.bias"].zero_())
    assert_refused(sites, "not the one that the terms name", reads=0, course=course)


@pytest.mark.parametrize(("units", "is_refused"), [(4, False), (5, True)])
def test_terms_that_name_a_crafted_first_model(sites, units, is_refused):
    """Nobody can tell from a digest, so each site builds its own."""
    course = first_model(sites, lambda model: model["0.bias"].view(torch.int32)[3].add_(units))
    pins = json.loads(study_of(sites.terms).text) | {"first_model": course.first_model}
    sites.agree(Terms(sites.keys, sites.server.public, study=PinnedStudy(json.dumps(pins))))
    course.terms = sites.terms
    if is_refused:
        assert_refused(sites, "not what the plan and the seed give", reads=0, course=course)
    else:
        result = server.run_training(course, sites.source, sites.remote(), sites.out)
        sites.assert_all_hold(result.parameters)


def test_another_model_after_a_true_sum(sites):
    course = Course(sites.terms)
    course.training = replace(course.training, strategy=FedAvgM(learning_rate=2))
    assert_refused(sites, "not the one that follows from what it has sent", reads=2, course=course)


def test_another_scaling_after_a_true_sum(tmp_path, monkeypatch):
    sites, reads = Consortium(tmp_path, on_tables()), []
    course, read = Course(sites.terms), site_side.extract_for
    monkeypatch.setattr(site_side, "extract_for", lambda *given: reads.append(1) or read(*given))
    course.features.scaling_from_sums = lambda sums: course.features.scaling_from_ranges()
    assert_refused(sites, "not the one that follows from", reads=0, course=course)
    assert len(reads) == len(NAMES)  # for the true sum alone


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"tag": "other"}, "'other' in round 0"),
        ({"bits": 16}, "bits=16"),
        ({"clip": 1e6, "max_weight": 1}, "limits the sites' weights"),
        ({"like": {"0": np.zeros(3)}}, "another range, shape"),
        ({"model": b"other"}, "not bound to the study's state"),
    ],
)
def test_another_request_for_the_scaling(tmp_path, monkeypatch, options, reason):
    sites = Consortium(tmp_path, on_tables())
    opening_sums_with(monkeypatch, "prepare", lambda given: given | options)
    monkeypatch.setattr(site_side, "extract_for", pytest.fail)
    assert_refused(sites, reason, reads=0)


def opening_sums_with(monkeypatch, tag, change):
    """The server changes the options of the core's request."""
    honest = secagg.Aggregator.open_round

    def lying(self, round, **options):
        return honest(self, round, **change(options) if options["tag"] == tag else options)

    monkeypatch.setattr(secagg.Aggregator, "open_round", lying)


def test_another_base(sites, monkeypatch):
    opening_sums_with(monkeypatch, "train", lambda given: given | {"base": None})
    assert_refused(sites, "base is not the model", reads=1)


def test_a_tie_between_tensors_that_are_equal(tmp_path, monkeypatch):
    """One would take the other's mean. The server also sends them tied in the first model."""
    twins = PLAN.replace(
        "return nn.Sequential(nn.Linear(20, 16), nn.ReLU(), nn.Linear(16, 2))",
        """model = nn.Sequential(nn.Linear(20, 2), nn.Linear(2, 2))
        nn.init.zeros_(model[0].bias), nn.init.zeros_(model[1].bias)
        return model""",
    )
    sites = Consortium(tmp_path, plan=twins)

    def tied(given):
        return given | {"like": given["like"] | {"1.bias": given["like"]["0.bias"]}}

    def first_state(self, model):
        arrays = model.leaves(copy=False)
        return Course.first_state(self, model.base_for(arrays | {"1.bias": arrays["0.bias"]}))

    course = Course(sites.terms)
    course.first_state = partial(first_state, course)
    opening_sums_with(monkeypatch, "train", tied)
    assert_refused(sites, "'1.bias' another range, shape, weighting or tie", reads=1, course=course)


def test_other_words_for_a_later_sum(tmp_path, monkeypatch):
    sites = Consortium(tmp_path, on_plan(1, 'check_model = false\nstrategy = "clipped"'))
    opening_sums_with(monkeypatch, "sum/clipped/powers", lambda given: given | {"bits": 8})
    assert_refused(sites, "bits=8", reads=2)


def test_model_args_that_only_compare_as_equal(tmp_path, monkeypatch):
    sites = Consortium(tmp_path, on_plan(1, "check_model = false\nmodel_args = { n = 1 }"))
    opening_with(monkeypatch, "train 1", request=partial(replace, model_args={"n": True}))
    assert_refused(sites, "model_args", reads=1)


@pytest.mark.parametrize(
    ("facts", "parts"),
    [
        ({"scales": {"": {"0.weight": 1e-9}}}, {}),
        ({"counted": {"a": f"{'0' * 16}-{'0' * 64}"}}, {}),
        ({}, {"strategy": Snapshot.copy_of({"0.bias": torch.ones(16)})}),
    ],
)
def test_a_first_state_with_more_than_the_first_model(sites, facts, parts):
    course = Course(sites.terms)
    course.first_state = lambda model: StudyState.of(
        0, Course.first_state(course, model).facts | facts, {"model": model, **parts}
    )
    assert_refused(sites, "not the one that the terms name", reads=0, course=course)


@pytest.mark.parametrize(
    ("step", "facts", "reason"),
    [
        (0, {"scaling": None}, "must be scaled first"),
        (0, {"scaling": None, "more": 1}, "none of this study's"),
        (2, {"scaling": {"mean": [0] * 6, "scale": [1] * 6}}, "none of this study's"),
        (1, {"scaling": {"mean": [0] * 6, "scale": [0] * 6}}, "does not fit"),
        (1, {"scaling": {"mean": [0], "scale": [1]}}, "does not fit"),
        (1, {}, "damaged"),
    ],
)
def test_another_state_in_an_unchecked_study(tmp_path, monkeypatch, step, facts, reason):
    sites = Consortium(tmp_path, on_tables(more="check_model = false"))
    course = Course(sites.terms)
    course.preparations, course.shared = 0, lambda state: StudyState.of(step, facts, {})
    monkeypatch.setattr(site_side, "extract_for", pytest.fail)
    assert_refused(sites, reason, reads=0, course=course)


def test_a_sum_that_is_bound_to_no_state(sites, monkeypatch):
    """Sites with other moments or another scaling could then be summed together."""
    monkeypatch.setattr(network.PinnedNetwork, "_bound", lambda self, given: bound_tickets(given))
    assert_refused(sites, "not bound to the study's state", reads=0)


def test_the_server_keeps_no_false_signature(sites):
    feed, key = StateFeed(sites.terms, "training"), Identity.load(sites.folder / "a.key")
    reply = PinnedReply(1, bytes(32), sign(key, statement(sites.terms, "training", bytes(32))))
    feed.note("a", reply)
    with pytest.raises(PeerError, match="has not signed"):
        feed.note("b", reply)
    assert list(feed.signatures(bytes(32))) == ["a"]


def test_the_scaling_sum_a_second_time(tmp_path, monkeypatch):
    sites = Consortium(tmp_path, on_tables())
    monkeypatch.setattr(server.PinnedLoop, "_train", lambda self, number: self._pinned.prepare())
    assert_refused(sites, "no sum of that kind", reads=0)


def patching(sites, change):
    """The server changes the patch of round 1, whichever message carries it."""

    def tamper(name, step, message):
        if step not in ("score 1", "state") or not (update := pinned_task(message).update).patch:
            return message
        return with_task(message, update=replace(update, patch=change(bytes(update.patch))))

    sites.tamper = tamper


def test_a_changed_sum(sites):
    def change(patch):
        altered = bytearray(patch[:-32])
        altered[Patch(patch).listed["0.weight"].start] ^= 1
        return bytes(altered) + blake3(altered).digest()

    patching(sites, change)
    assert_refused(sites, "not the sum", reads=2)
    assert sites.state("a").step == 0


def test_an_old_patch(sites):
    patches = []

    def replay(name, step, message):
        if step not in ("score 1", "score 2", "state") or not pinned_task(message).update.patch:
            return message
        patches.append(pinned_task(message).update)
        return with_task(message, update=patches[0])

    sites.tamper = replay
    assert_refused(sites, "in round 1, and the study is at 'train' in round 2", reads=4)


def test_a_patch_that_is_no_sum(sites):
    def made_up(patch):
        model = sites.model_at("a")
        return secagg.make_patch({n: each * 2 for n, each in model.items()}, base=model)

    patching(sites, made_up)
    assert_refused(sites, "no round's sum", reads=2)


def test_a_patch_without_its_second_sum(sites, monkeypatch):
    """A first round has no ranges, so each large tensor would stay as it was."""

    def run_without(self, collector, tickets, skip=frozenset()):
        if not collector.request_for("a").train:
            return honest(self, collector, tickets, skip)
        for _, reply in self._carry(collector.pending_messages(), tickets):
            collector.add(reply)
        return collector.finish(partial=True)

    honest = network.PinnedNetwork.run
    monkeypatch.setattr(network.PinnedNetwork, "run", run_without)
    assert_refused(sites, "leaves out the second sum", reads=2)


def test_a_patch_without_the_control_variates(tmp_path, monkeypatch):
    sites = Consortium(tmp_path, on_plan(2, 'strategy = "scaffold"'))
    monkeypatch.setattr(secagg.Collector, "patch", network.patch_without_aux)
    assert_refused(sites, "control variates", reads=2)


@pytest.fixture
def halfway(sites):
    """The sites hold the state after round 2. Returns a function that offers `a` another."""
    messages = {}

    def note(name, step, message):
        if step == "train 3":
            messages[name] = message
            raise Killed
        if step == "train 2":
            sites.earlier = sites.state("b").to_bytes()
        return message

    sites.tamper = note
    with pytest.raises(Killed):
        sites.run()

    def offer(state, signer, key, terms=sites.terms, signed=None):
        signature = sign(key, statement(terms, "training", (signed or state).digest))
        update = StateUpdate(whole=state.to_bytes(), signer=signer, signature=signature)
        message = with_task(messages["a"], state=state.digest, update=update)
        secagg.PinnedSite(sites.config("a")).handle(message)
        return sites.state("a")

    return offer


def test_a_forged_state(sites, halfway):
    true = sites.state("a")
    forged = StudyState(true.step + 1, true.facts, true.arrays)
    a, b = (Identity.load(sites.folder / f"{name}.key") for name in "ab")
    other_terms = Terms(sites.keys, sites.server.public, study=sites.study, colluders=1)
    offers = [
        ("server", sites.server),
        ("b", sites.server),
        ("", sites.server),
        ("a", a),
        ("b", b, other_terms),
        ("b", b, sites.terms, true),
    ]
    for offer in offers:
        assert halfway(forged, *offer).digest == true.digest
    reasons = [each["reason"] for each in sites.refusals("a")]
    assert reasons == ["no other site has signed that state under these terms"] * len(offers)
    assert sites.reads("a") == 5
    assert halfway(forged, "b", b).digest == forged.digest  # which a site that lies could do


def test_a_signed_state_that_is_not_later(sites, halfway):
    true, b = sites.state("a"), Identity.load(sites.folder / "b.key")
    beside = StudyState(true.step, true.facts | {"scales": {}}, true.arrays)
    for state in StudyState.from_bytes(sites.earlier), beside:
        assert halfway(state, "b", b).digest == true.digest
        assert "never goes back" in sites.refusals("a")[-1]["reason"]


def test_a_site_that_has_lost_its_state_still_never_goes_back(sites, halfway, tmp_path):
    (state_file,) = (tmp_path / "a-state").glob("study-*/training.bin")
    state_file.write_bytes(b"torn")
    sites.out, sites.tamper = tmp_path / "again", lambda name, step, message: message
    for name in "bc":
        next((tmp_path / f"{name}-state").glob("study-*/training.bin")).unlink()
    assert_refused(sites, "gone on to round 2, and never goes back", reads=5)


def test_each_part_of_a_state_is_in_its_digest():
    def state(step=1, facts=(), **parts):
        parts = {"model": [1.0], **parts}
        arrays = {name: Snapshot.copy_of({"w": np.array(each)}) for name, each in parts.items()}
        return StudyState.of(step, dict(facts), arrays)

    states = [state(), state(2), state(1, {"a": 1}), state(model=[2.0]), state(strategy=[0.0])]
    assert len({each.digest for each in states}) == len(states)
    assert [StudyState.from_bytes(each.to_bytes()).digest for each in states] == [
        each.digest for each in states
    ]


@pytest.mark.parametrize("check_model", ["true", "false"])
def test_one_retry_too_many(tmp_path, check_model):
    """The server takes each round's uploads, and drops them. Accepting again resets nothing."""
    sites = Consortium(tmp_path, on_plan(2, f"retries = 2\ncheck_model = {check_model}"))
    for _ in range(3):
        sites.kill_at("a", "second sum ask")
        with pytest.raises(Killed):
            sites.run()
        for name in NAMES:
            sites.accept(name)
    assert_refused(sites, "3 requests to train in round 1, and the study allows 2", reads=4)


def test_one_scoring_too_many(tmp_path, monkeypatch):
    sites, honest = Consortium(tmp_path, on_plan(1, "retries = 1")), server.Scorer.score

    def score_and_die(self, *given):
        honest(self, *given)
        raise Killed

    monkeypatch.setattr(server.Scorer, "score", score_and_die)
    for _ in range(2):
        with pytest.raises(Killed):
            sites.run()
    monkeypatch.undo()
    assert sites.run().table["scored_nodes"].tolist() == [0, 3]
    assert "2 requests to validate in round 0" in sites.refusals("a")[0]["reason"]
    assert sites.reads("a") == 4


def test_one_scaling_too_many(tmp_path):
    sites = Consortium(tmp_path, on_tables(more="retries = 0"))
    sites.kill_at("a", "score 0")
    with pytest.raises(Killed):
        sites.run()
    assert_refused(sites, "1 requests to prepare in round 0", reads=0)


def test_two_sessions_cannot_use_one_state_at_once(sites):
    replies, site = [], secagg.PinnedSite(sites.config("a"))
    hello = SiteTask("hello", sites.terms.new_session(), {}).to_bytes()
    other = threading.Thread(target=lambda: replies.append(site.handle(hello)))
    with sites.record("a").locked():
        other.start()
        other.join(1)
        assert replies == []
    other.join(60)
    assert len(replies) == 1


def test_a_repeated_message_is_no_retry(tmp_path):
    sites = Consortium(tmp_path, on_plan(2, "retries = 0"))

    def twice(name, step, message):
        secagg.PinnedSite(sites.config(name)).handle(message)
        return message

    sites.tamper = twice
    sites.assert_all_hold(sites.run().parameters)
    assert sites.reads("a") == 5


def test_a_round_after_the_last(sites):
    course = Course(sites.terms)
    course.training = replace(course.training, rounds=4)
    assert_refused(sites, "trains in rounds 1 to 3", reads=7, course=course)


def test_a_request_that_names_no_state(sites):
    def bare(name, step, message):
        if step != "score 0":
            return message
        return replace(
            SiteTask.from_bytes(message), payload=pinned_task(message).request
        ).to_bytes()

    sites.tamper = bare
    assert_refused(sites, "must name the study's state", reads=0)


def test_terms_without_the_study(sites):
    without = Terms(sites.keys, sites.server.public, handshake=True)
    remote = RemoteSites(sites.exchange, identity=sites.server, terms=without)
    refused = pytest.raises(REFUSED, match="the study is left out")
    with plan_class(Course(sites.terms).training, sites.source) as plan, refused:
        Experiment(plan, remote).run(1)
    assert sites.reads("a") == 0


def test_no_other_kind_of_site_serves_terms_with_a_study(sites):
    with plan_class(Course(sites.terms).training, sites.source) as plan:

        def to_study_sites(messages):
            for name, message in messages.items():
                site = StudySite(sites.config(name), sites.data[name], plans=[plan])
                yield name, site.handle(message)

        remote = RemoteSites(to_study_sites, identity=sites.server, terms=sites.terms)
        with pytest.raises(REFUSED, match="computes nothing else"):
            Experiment(plan, remote).run(1)
    assert sites.reads("a") == 0

    def to_sites(messages):
        for name, message in messages.items():
            yield name, secagg.Site(sites.config(name)).handle(message, pytest.fail)

    with pytest.raises(REFUSED, match="computes nothing else"):
        secagg.Server(sites.terms, sites.server, to_sites).round({"w": np.zeros(3)})

    session = sites.terms.new_session()
    nodes = {
        name: Node.create(sites.folder / f"{name}.db", session, Identity.load(key))
        for name, key in ((name, sites.folder / f"{name}.key") for name in NAMES)
    }
    aggregator = secagg.Aggregator(session, sites.server)
    secagg.drive(aggregator.handshake(), lambda asks: [(n, nodes[n].answer(asks[n])) for n in asks])
    with pytest.raises(PeerError, match="computes nothing else"):
        nodes["a"].join(aggregator.open_round(1, like=np.zeros(3)).request)


DRAWING = """
import torch
from secagg.training import TrainingPlan


class Net(TrainingPlan):
    def init_model(self):
        self.draws = {"start": torch.randint(2**60, ()).item()}
        return torch.nn.Linear(1, 1)

    def init_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), lr=0.1)

    def training_data(self, path):
        torch.manual_seed(0)
        self.path, self.own = path, torch.Generator().manual_seed(0)
        return torch.utils.data.TensorDataset(torch.ones(5, 1), torch.zeros(5).long())

    def training_step(self, batch):
        self.draws["global"] = torch.randint(2**60, ()).item()
        self.draws["own"] = torch.randint(2**60, (), generator=self.own).item()
        torch.save(self.draws, self.path.with_suffix(".draws"))
        return self.model(batch[0]).mean()
"""


def test_a_server_cannot_know_a_sites_draws(tmp_path):
    """Even though the process and the plan both set a seed."""
    draws = []
    for run in "one", "two":
        sites = Consortium(tmp_path / run, on_plan(1), plan=DRAWING)
        sites.tamper = lambda name, step, message: torch.manual_seed(0) and message
        sites.run()
        draws.append(torch.load(tmp_path / run / "a.draws"))
    assert [draws[0][name] != draws[1][name] for name in ("start", "global", "own")] == [True] * 3
