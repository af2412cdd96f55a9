"""Selection, hyper-parameters and the history."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from digits_plan import Digits, digits

from secagg import UsageError
from secagg.federation import (
    Constant,
    Decaying,
    Experiment,
    Fastest,
    FixedBatches,
    FixedGroups,
    History,
    Hyperparameters,
    NodeProfile,
    RoundContext,
    SlidingWindow,
)

DATA = digits(dict.fromkeys("abcde", 40))
CONTEXT = RoundContext(1, tuple("abcdefg"), History(1), {}, 0)


def cohorts(selection, rounds, **fields):
    return [frozenset(selection(replace(CONTEXT, round=r + 1, **fields))) for r in range(rounds)]


def test_a_window_covers_everyone_in_a_pass_and_repeats_only_when_it_must():
    chosen = cohorts(SlidingWindow(3 / 7), 70)
    assert {len(cohort) for cohort in chosen} == {3}
    assert frozenset.union(*chosen[:3]) == set(CONTEXT.nodes)
    assert len(set(chosen[:35])) == len(set(chosen[35:])) == 35
    assert chosen != cohorts(SlidingWindow(3 / 7), 70, seed=1)
    assert set(cohorts(SlidingWindow(1), 3)) == {frozenset(CONTEXT.nodes)}


@pytest.mark.parametrize("groups", [3, [list("abc"), list("defg")]])
def test_fixed_groups_take_turns_and_never_overlap(groups):
    one, other, *again = cohorts(FixedGroups(groups), 4)
    assert again == [one, other]
    assert sorted([*one, *other]) == list(CONTEXT.nodes)
    with pytest.raises(UsageError, match="overlap"):
        FixedGroups([list("abc"), list("cde")])


def test_the_fastest_nodes_of_the_last_round_train():
    def strategy(round):
        seen.append("".join(round.cohort))
        return round.train().parameters

    seen, pace = [], dict(zip("abcde", (9, 1, 2, 8, 3), strict=True))
    profiles = {name: NodeProfile(seconds_per_sample=each) for name, each in pace.items()}
    Experiment(Digits, DATA, strategy=strategy, selection=Fastest(3), profiles=profiles).run(3)
    assert seen == ["abcde", "bce", "bce"]


@pytest.mark.parametrize("scheme", ["lom", "plain"])
@pytest.mark.parametrize(
    ("selection", "message"),
    [
        (SlidingWindow(0.4), "min_nodes is 3"),
        (lambda context: ["a", "a", "b"], "min_nodes is 3"),
        (lambda context: ["a", "b", "z"], "'z', which is not a node"),
        (lambda context: None, "list of node names"),
    ],
)
def test_a_bad_cohort_is_refused(scheme, selection, message):
    with pytest.raises(UsageError, match=message):
        Experiment(Digits, DATA, selection=selection, scheme=scheme).run(1)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (Constant(learning_rate=0.5, epochs=2), [0.5] * 4),
        (FixedBatches(learning_rate=0.25, batches=3), [0.25] * 6),
        (Decaying(learning_rate=1, epochs=2, rate_decay=0.5, epoch_decay=0.5), [1, 1, 0.5]),
    ],
)
def test_hyperparameters_reach_the_optimizer(schedule, rates):
    class Watched(Digits):
        def init_optimizer(self):
            self.optimizer = super().init_optimizer()
            return self.optimizer

        def training_data(self, data):
            self.watched = data is DATA["a"]
            return data

        def training_step(self, batch):
            if self.watched:
                seen.append(self.optimizer.param_groups[0]["lr"])
            return super().training_step(batch)

    seen = []
    Experiment(Watched, DATA, hyperparameters=schedule).run(2)
    assert seen == rates


@pytest.mark.parametrize("length", [{}, {"epochs": 1, "batches": 1}])
def test_exactly_one_of_epochs_and_batches(length):
    with pytest.raises(UsageError, match="exactly one"):
        Hyperparameters(learning_rate=0.1, **length)


def test_the_history_holds_the_last_rounds_of_aggregates_and_no_update():
    def schedule(context):
        context.history.store("mine", np.arange(2) * context.round, tags=["x", "y"])
        histories.append(context.history.search())
        accuracies.append(context.history.retrieve("accuracy"))
        return Hyperparameters(learning_rate=0.1, epochs=1)

    histories, accuracies = [], []
    result = Experiment(Digits, DATA, hyperparameters=schedule, history_rounds=2).run(5)
    assert accuracies == result.table["accuracy"][:5].tolist()
    assert {entry.round for entry in histories[-1] if "model" in entry.tags} == {3, 4}
    assert [entry.value[1] for entry in histories[-1] if entry.name == "mine"] == [3, 4, 5]
    assert {entry.name for entry in histories[-1] if entry.origin in DATA} == {"seconds"}


def test_an_unlimited_history_and_past_cohorts_survive_a_resume(tmp_path):
    def selection(context):
        contexts.append(context)
        return np.delete(context.nodes, context.round - 1).tolist()

    contexts = []
    for rounds in (2, 5):
        options = {"selection": selection, "history_rounds": None, "scheme": "plain"}
        Experiment(Digits, DATA, out=tmp_path, **options).run(rounds, resume=True)
    cohorts = {round: "".join(cohort) for round, cohort in contexts[-1].cohorts.items()}
    assert cohorts == {1: "bcde", 2: "acde", 3: "abde", 4: "abce"}
    assert [each.round for each in contexts[-1].history.search(name="head.bias")] == [*range(6)]


def test_search_and_retrieve():
    history, value = History(5), torch.ones(2)
    history.store("v", value, tags=["a", "b"])
    history.store("v", 2, tags=["a", "c"])
    history.store("v", 3, origin="me")
    value.zero_()
    history.retrieve("v", tags="b").zero_()
    assert history.retrieve("v", tags="b").tolist() == [1, 1]
    assert (history.retrieve("v", origin="me"), history.retrieve("w")) == (3.0, None)
    assert [len(history.search(**q)) for q in ({}, {"tags": "a"}, {"round": 1})] == [3, 2, 0]
    with pytest.raises(UsageError, match="tell them apart"):
        history.retrieve("v")
    with pytest.raises(UsageError, match="not str"):
        history.store("v", "text")
