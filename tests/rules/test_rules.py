"""Each rule, at the one place that enforces it."""

import json
import os
import signal
from dataclasses import asdict, replace

import numpy as np
import pytest
from hard import children
from rules.federation import KEYS, Federation, session_of, update_of

from secagg import Budget, Node, Noise, PeerError, RangeError, Rules, StorageError, UsageError
from secagg._node.accounting import Cost, epsilon_of
from secagg._node.node import admit
from secagg._node.task import Task, bound_after, request_id
from secagg._protocol.request import Request
from secagg._values.layout import Layout

LARGE = np.zeros(5000, np.float32)
NOISE = Noise(multiplier=8, clip_norm=1)


@pytest.mark.parametrize(
    "fields",
    [
        {"terms": "abc"},
        {"clip": 1},
        {"clip": 0, "max_weight": 1},
        {"max_weight": 1.5},
        {"validation_ratio": 2},
        {"sums": "scaffold"},
        {"sums": [""]},
        {"max_failures": 0},
        {"budget": 3},
    ],
    ids=str,
)
def test_a_bad_field_is_named(fields):
    with pytest.raises(UsageError, match=next(iter(fields))):
        Rules(**fields)


def test_the_file_keeps_the_rules(tmp_path):
    budget = Budget(3, 1e-5, tmp_path / "ledger")
    fields = {"clip": 2, "max_weight": 9, "validation_ratio": 0.2, "sums": ["x"], "budget": budget}
    parties = Federation(tmp_path, rules=fields)
    assert Node.open(parties.path("a")).rules == parties.rules
    assert Node.open(Federation(tmp_path).path("a")).rules is None


@pytest.mark.parametrize(
    ("asked", "refused"),
    [
        ({}, None),
        ({"clip": 2, "max_weight": 9}, None),
        ({"clip": 1, "max_weight": 9}, "clip=1"),
        ({"clip": 4, "max_weight": 9}, "clip=4"),
        ({"max_weight": 8}, "max_weight=8"),
    ],
)
def test_only_the_nodes_own_ranges_are_accepted(tmp_path, asked, refused):
    parties = Federation(tmp_path, rules={"clip": 2, "max_weight": 9})
    request = parties.open(like=LARGE, **asked).request
    if refused:
        with pytest.raises(PeerError, match=refused):
            parties["a"].join(request)
    else:
        assert parties["a"].join(request).protect(LARGE)


def test_an_unweighted_mean_of_the_model_is_refused(tmp_path):
    def unweighted(parties):
        request = Request.parse(parties.open().request, parties.session)
        declared = [each._replace(weighted=False) for each in request.layout.declared.values()]
        return replace(request, layout=Layout(declared, None, 3)).signed_by(KEYS["hub"])

    lax, strict = Federation(tmp_path), Federation(tmp_path, rules={})
    assert not lax["a"].join(unweighted(lax)).encoding["values"].weighted
    with pytest.raises(PeerError, match="without weights"):
        strict["a"].join(unweighted(strict))


def test_negligible_noise_is_no_way_to_an_unweighted_mean(tmp_path):
    faint = Noise(multiplier=1e-6, clip_norm=100)
    allowing, strict = (Federation(tmp_path, rules=each) for each in ({"sums": ["noise"]}, {}))
    plain_mean = np.mean([update_of(name) for name in "abc"], axis=0)
    np.testing.assert_allclose(allowing.run(noise=faint).mean, plain_mean, atol=1e-3)
    with pytest.raises(PeerError, match="only under a budget"):
        strict.run(noise=faint)


def test_a_plain_mean_of_aux_vars_must_be_a_metric_or_named(tmp_path):
    parties = Federation(tmp_path, rules={"sums": ["scaffold"]})
    pair = np.zeros(2)
    allowed = {"loss": 0.0, "metrics": {"dice": pair}, "optimizer": {"scaffold": {"w": pair}}}
    assert parties["a"].join(parties.open(aux_like=allowed).request)
    assert parties["a"].join(parties.open(aux_like={"w": pair}, aux_weighted=True).request)
    for name in ("w", "scaffolding", "metrics2"):
        with pytest.raises(PeerError, match="plain mean"):
            parties["a"].join(parties.open(aux_like={name: pair}).request)


@pytest.mark.parametrize(
    ("allowed", "other", "reason"),
    [
        (Task(validation_ratio=0.2), Task(validation_ratio=0.2001), "validation_ratio"),
        (Task(), Task(validation_ratio=0), "validation_ratio"),
        (Task(sums=["clipped/mean"]), Task(sums=["scaffold"]), "do not name"),
        (Task(sums=["clipped"]), Task(sums=["clipped2"]), "do not name"),
        (
            Task(states={"a": "1", "b": "1", "c": "2", "d": "2"}),
            Task(states={"a": "1", "b": None, "c": "1", "d": "1"}),
            "different states",
        ),
    ],
)
def test_a_task_against_the_rules_is_refused(tmp_path, allowed, other, reason):
    options = {"groups": [["a", "b"], ["c", "d"]]}
    rules = {"validation_ratio": 0.2, "sums": ["clipped"]}
    lax, strict = (Federation(tmp_path, "abcd", each, **options) for each in (None, rules))
    assert admit(lax["a"], lax.open().request, other)
    assert admit(strict["a"], strict.open().request, allowed)
    with pytest.raises(PeerError, match=reason):
        admit(strict["a"], strict.open().request, other)


def test_a_whole_roster_is_one_group(tmp_path):
    parties = Federation(tmp_path, rules={})
    with pytest.raises(PeerError, match="different states"):
        admit(parties["a"], parties.open().request, Task(states={"a": "1", "b": "1"}))


def trained(parties, uploading, answering=None):
    collector = parties.open()
    for name in uploading:
        collector.add(parties.upload(name, collector))
    parties.finish(collector, answering and {name: parties[name] for name in answering})
    return request_id(collector.request)


def later(parties, after, cohort, tag="later"):
    return parties.open(tag=tag, cohort=list(cohort), model=bound_after(None, after))


def join_later(node, collector, after, name="clipped", **task):
    return admit(node, collector.request, Task(later_sum=name, after=after, **task)).joined


def test_a_later_sum_is_bound_to_its_training_request_without_rules_too(tmp_path):
    parties = Federation(tmp_path)
    own, other = trained(parties, "abc"), request_id(parties.open().request)
    assert join_later(parties["a"], later(parties, own, "abc"), own)
    with pytest.raises(PeerError, match="not bound to the request that trained"):
        join_later(parties["a"], later(parties, other, "abc"), own)


def test_a_later_sum_is_named_joined_once_and_follows_an_upload(tmp_path):
    parties = Federation(tmp_path, rules={"sums": ["clipped"]})
    node, after = parties["a"], trained(parties, "abc")
    with pytest.raises(PeerError, match="do not name"):
        join_later(node, later(parties, after, "abc"), after, "other")
    unknown = request_id(parties.open(2).request)
    with pytest.raises(PeerError, match="did not train"):
        join_later(node, later(parties, unknown, "abc"), unknown)

    first, racing = (join_later(node, later(parties, after, "abc", tag), after) for tag in "12")
    first.protect(update_of("a"))
    with pytest.raises(UsageError, match="already"):
        racing.protect(update_of("a"))
    with pytest.raises(PeerError, match="already joined"):
        join_later(node, later(parties, after, "abc", "3"), after)


def test_a_later_sum_covers_exactly_the_nodes_that_counted(tmp_path):
    parties = Federation(tmp_path, "abcde", {"sums": ["clipped"]}, threshold=0.5)
    after = trained(parties, "abcd", answering="abc")
    for cohort in ("abc", "abcde"):
        with pytest.raises(PeerError, match="exactly the nodes that counted"):
            join_later(parties["a"], later(parties, after, cohort), after)

    collector = later(parties, after, "abcd")
    for name in "abcd":  # d signed no list, and commits to this one
        collector.add(join_later(parties[name], collector, after).protect(update_of(name)))
    with pytest.raises(PeerError, match="exactly the nodes that counted"):
        join_later(parties["d"], later(parties, after, "bcd", "2"), after, "clipped/2")
    with pytest.raises(PeerError, match="every node that counted"):
        parties["a"].answer(parties.signature_ask(collector, "a", "abc"))
    assert parties.finish(collector).nodes == tuple("abcd")


def test_failures_spend_rounds_and_stop_the_node_across_sessions(tmp_path):
    first, second = (Federation(tmp_path, rules={"max_failures": 2}) for _ in range(2))
    assert first.run().nodes == tuple("abc")
    step = admit(first["a"], first.open(2).request, Task())
    step.permit.begin()
    step.permit.fail()
    assert (step.joined.spent, first["a"].failures, first["b"].failures) == (True, 1, 0)

    joined = second["a"].join(second.open().request)
    with pytest.raises(RangeError):
        joined.protect(np.array([np.nan, 0]))
    assert joined.spent
    for parties in (first, second):
        with pytest.raises(PeerError, match="has stopped"):
            parties["a"].join(parties.open(3).request)
    second["a"].reset_failures()
    assert first.run(3).nodes == tuple("abc")


def test_a_step_that_kills_the_process_counts_and_one_that_uploads_does_not(tmp_path):
    parties = Federation(tmp_path, rules={"max_failures": 2})

    def start(number):
        step = admit(parties["a"], parties.open(number).request, Task())
        step.permit.begin()
        return step

    def die():
        start(1)
        os.kill(os.getpid(), signal.SIGKILL)

    assert children.wait(children.start(die)) == -signal.SIGKILL
    waiting, running = admit(parties["a"], parties.open(3).request, Task()), start(2)
    with pytest.raises(PeerError, match="has stopped"):
        waiting.permit.begin()
    running.joined.protect(update_of("a"))
    assert parties["a"].failures == 1


def test_without_rules_a_failure_spends_and_counts_nothing(tmp_path):
    parties = Federation(tmp_path)
    step = admit(parties["a"], parties.open().request, Task())
    step.permit.begin()
    step.permit.fail()
    assert step.joined.protect(update_of("a"))
    assert parties["a"].failures == 0


@pytest.fixture
def budget(tmp_path):
    return Budget(epsilon=1.3, delta=1e-5, ledger=tmp_path / "ledger")


def test_a_budget_needs_pinned_terms(budget):
    with pytest.raises(UsageError, match="needs terms"):
        Rules(budget=budget)


def test_a_budget_is_debited_before_each_upload_and_outlives_sessions(tmp_path, budget):
    parties = Federation(tmp_path, rules={"budget": budget})
    first, racing = (parties["a"].join(parties.open(n, noise=NOISE).request) for n in (1, 2))
    assert budget.spent == 0
    first.protect(update_of("a"))
    assert budget.spent == pytest.approx(epsilon_of([Cost("update", 8)], 1e-5), rel=1e-3)
    assert parties["a"].log()[0].epsilon == budget.spent
    with pytest.raises(PeerError, match="past its budget"):
        racing.protect(update_of("a"))
    assert not racing.spent

    again = Federation(tmp_path, rules={"budget": budget})
    with pytest.raises(PeerError, match="past its budget"):
        again["a"].join(again.open(noise=NOISE).request)
    budget.ledger.unlink()
    with pytest.raises(StorageError, match="gone"):
        Node.open(again.path("a")).join(again.open(noise=NOISE).request)


@pytest.mark.parametrize(
    ("noise", "task", "reason"),
    [
        (None, Task(), "nothing without noise"),
        (None, Task(clips_rows=True), "nothing without noise"),
        (None, Task(local_noise=True, metrics=True), "no metrics"),
        (replace(NOISE, max_rows=9), Task(), "does not clip each row"),
        (replace(NOISE, max_rows=9), Task(local_noise=True), "does not clip each row"),
        (replace(NOISE, max_rows=9), Task(clips_rows=True, metrics=True), "no metrics"),
    ],
)
def test_a_budget_refuses_what_noise_does_not_cover(tmp_path, budget, noise, task, reason):
    parties = Federation(tmp_path, rules={"budget": budget})
    with pytest.raises(PeerError, match=reason):
        admit(parties["a"], parties.open(noise=noise).request, task)


def test_a_secret_sample_is_credited_to_joint_steps_only(tmp_path, budget):
    parties = Federation(tmp_path, "abcd", {"budget": budget}, colluders=1)
    task = Task(clips_rows=True, sample_rate=0.1)
    for number, noise in enumerate((NOISE, replace(NOISE, max_rows=9))):
        request = parties.open(number, noise=noise).request
        admit(parties["a"], request, task).joined.protect(update_of("a"))
    costs = [(each.cost.form, each.cost.sample_rate, each.cost.shares) for each in budget.entries()]
    assert costs == [("update", 1, 3), ("joint", 0.1, 3)]


def test_local_noise_must_be_charged_and_then_covers_later_sums(tmp_path, budget):
    parties = Federation(tmp_path, rules={"budget": budget, "sums": ["clipped"]})
    node = parties["a"]
    step = admit(node, parties.open().request, Task(local_noise=True))
    with pytest.raises(UsageError, match="no noise"):
        step.joined.protect(update_of("a"))
    step.permit.charge(Cost("local", 30))
    step.joined.protect(update_of("a"))
    join_later(
        node,
        later(parties, step.permit.request_id, "abc"),
        step.permit.request_id,
        local_noise=True,
    ).protect(np.ones(2))
    assert len(budget.entries()) == 1

    noisy = admit(node, parties.open(2, noise=NOISE).request, Task())
    noisy.joined.protect(update_of("a"))
    with pytest.raises(PeerError, match="nothing without noise"):
        join_later(
            node,
            later(parties, noisy.permit.request_id, "abc", "2"),
            noisy.permit.request_id,
            local_noise=True,
        )


def test_the_log_holds_all_that_left_once(tmp_path):
    parties = Federation(tmp_path, "abcd", {}, threshold=0.5)
    like = {"w": LARGE, "bias": np.zeros(2)}
    values, node, sizes = {**like, "w": LARGE + 1}, parties["a"], []
    collector = parties.open(7, like=like, tag="train", bits=16)
    for name in "abc":
        upload = admit(parties[name], collector.request, Task(plan="Net")).joined.protect(values)
        collector.add(upload)
    sizes.append(len(upload))
    while asks := collector.follow_ups():
        for name in asks:
            reply = parties[name].answer(asks[name], values=values)
            if len(sizes) < 3:
                parties[name].answer(asks[name])
            collector.add(reply)
        sizes.append(len(reply))
    admit(node, parties.open(8).request, Task()).permit.fail()

    log = node.log()
    assert [(e.kind, e.round, "".join(e.cohort), e.tensors, e.bytes) for e in log] == [
        ("upload", 7, "abcd", ("w", "bias"), sizes[0]),
        ("signature", 7, "abc", (), sizes[1]),
        ("shares", 7, "abc", (), sizes[2]),
        ("second sum", 7, "abc", ("w",), sizes[3]),
        ("failure", 8, "abcd", (), 0),
    ]
    first = json.loads(json.dumps(asdict(log[0])))
    assert (first["plan"], first["tag"]) == ("Net", "train")
    assert first["session"] == parties.session.fingerprint


def test_rules_without_terms_hold_in_the_session_that_the_operator_chose(tmp_path):
    node = Node.create(tmp_path / "a", session_of("abc"), KEYS["a"], rules=Rules())
    assert node.rules == Rules()
    with pytest.raises(UsageError, match="rules must be"):
        Node.create(tmp_path / "b", session_of("abc"), KEYS["a"], rules={})
