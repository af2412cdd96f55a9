"""Honest studies: every site works out the server's bits, whoever is killed or away."""

import logging
import math
import shutil

import pytest
import torch
from pinned_sites import NAMES, PLAN, Consortium, Killed, on_plan, on_tables, pinned_task

from secagg import DropoutError, PeerError, PinnedSite, StorageError, Study, Terms, UsageError
from secagg._node.site_folder import SiteFolder
from secagg._study.training import server
from secagg._study.training.course import Course
from secagg.federation import RemoteSites

STRATEGIES = [
    '"fedavg"',
    '"fedavgm"',
    '"fedavgm"\nstrategy_args = { nesterov = true, learning_rate = 0.7 }',
    '"fedadam"',
    '"fedyogi"',
    '"scaffold"',
]
# Frozen, tied, 16-bit, integer and infinite tensors, statistics, and a layer that stays at home.
ODD_PLAN = (
    PLAN.replace("persistent = ()", 'persistent = ("5",)').replace(
        "return nn.Sequential(nn.Linear(20, 16), nn.ReLU(), nn.Linear(16, 2))",
        """model = nn.Sequential(
            nn.Linear(20, 20), nn.BatchNorm1d(20), nn.Linear(20, 20), nn.Linear(20, 20),
            Narrow(20, 20, dtype=torch.bfloat16), nn.Linear(20, 2),
        )
        model[0].requires_grad_(False)
        model[3].weight = model[2].weight
        model.register_buffer("mask", torch.full((3, 3), -torch.inf).triu(1))
        return model""",
    )
    + """

class Narrow(nn.Linear):
    def forward(self, rows):
        return super().forward(rows.bfloat16()).float()
"""
)
FIVE = tuple("abcde")


def updates_sent(sites):
    """Has the sites note each `(name, step, "patch" or "whole")` that brings a state."""
    sent, inner = [], sites.tamper

    def note(name, step, message):
        if step.startswith(("state", "train", "score")):
            update = pinned_task(message).update
            if update.patch or update.whole:
                sent.append((name, step, "patch" if update.patch else "whole"))
        return inner(name, step, message)

    sites.tamper = note
    return sent


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("plan", [PLAN, ODD_PLAN], ids=["plain", "odd"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_sites_derive_each_model_from_its_sum(tmp_path, strategy, plan):
    sites = Consortium(tmp_path, on_plan(3, f"strategy = {strategy}"), plan=plan)
    sent = updates_sent(sites)
    result = sites.run()
    sites.assert_all_hold(result.parameters)
    assert [(step, how) for name, step, how in sent if name == "a"] == [
        ("state", "whole"),
        *((f"score {round}", "patch") for round in (1, 2, 3)),
    ]
    assert result.table["nodes"].tolist() == [0, 3, 3, 3]
    assert sites.refusals("a") == []


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("more", "terms"),
    [
        ("bits = 8", {}),
        ("bits = 32", {}),
        ("", {"scheme": "jl"}),
        ('strategy = "fedadam"\nnoise = { epsilon = 50, unit = "site" }', {}),
        ('args = { metrics = ["pooled_roc_auc", "f1"], fedprox_mu = 0.1, epochs = 2 }', {}),
    ],
)
def test_other_words_and_schemes_are_followed_too(tmp_path, more, terms):
    sites = Consortium(tmp_path, on_plan(2, more), **terms)
    sites.assert_all_hold(sites.run().parameters)


@pytest.mark.parametrize("text", [on_plan, on_tables])
@pytest.mark.parametrize(
    ("more", "terms"),
    [
        ('strategy = "clipped"', {}),
        ('strategy = "regsimagg"', {}),
        ('strategy = "scaffold"', {}),
        ("", {"scheme": "lattice"}),
        ("noise = { epsilon = 3 }", {}),
    ],
)
def test_a_study_with_an_unchecked_model_runs_and_resumes(tmp_path, text, more, terms):
    sites = Consortium(tmp_path, text(3, f"check_model = false\n{more}"), **terms)
    sites.kill_at("b", "train 3" if "noise" in more else "score 2")
    with pytest.raises(Killed):
        sites.run()
    assert sites.run().table["nodes"].tolist() == [0, 3, 3, 3]
    assert sites.seen.count(("a", "train 2")) == 1
    assert sites.refusals("a") == []


def test_lattice_masks_need_the_sites_to_waive_the_check(tmp_path):
    with pytest.raises(UsageError, match="check_model = false"):
        Consortium(tmp_path, scheme="lattice")


@pytest.mark.parametrize(
    ("at", "trained_again"),
    [
        (("b", "hello"), None),
        (("b", "seal ask"), None),
        (("b", "prepare"), None),
        (("a", "score 0"), None),
        (("b", "score 0"), None),
        (("b", "train 1"), 1),
        (("c", "second sum ask"), 1),
        (("a", "score 1"), 1),  # No site has the patch, and none can check it in a new session.
        (("b", "score 1"), None),
        (("a", "train 2"), None),
        (("c", "score 2"), None),
    ],
)
def test_a_killed_server_goes_on(tmp_path, at, trained_again):
    sites = Consortium(tmp_path, on_tables(2, 'strategy = "scaffold"'), plan=PLAN)
    if at[1] == "second sum ask":  # The table's model has no tensor that large.
        sites = Consortium(tmp_path / "plan", on_plan(2, 'strategy = "scaffold"'))
    sites.kill_at(*at)
    with pytest.raises(Killed):
        sites.run()
    result = sites.run()
    sites.assert_all_hold(result.parameters)
    assert result.table["nodes"].tolist() == [0, 3, 3]
    assert result.table["train_loss"][1:].notna().all()
    uploads = [
        each.round
        for each in SiteFolder.load(sites.config("a")).log()
        if each.kind == "upload" and each.tag == "train"
    ]
    assert uploads == sorted([1, 2, *([trained_again] if trained_again else [])])
    assert sites.refusals("a") == []


def test_a_pending_state_outlasts_a_restart_in_which_its_holder_is_silent(tmp_path):
    sites = Consortium(tmp_path)
    sites.kill_at("b", "score 1")
    with pytest.raises(Killed):
        sites.run()
    sites.tamper = lambda name, step, message: None if (name, step) == ("a", "state") else message
    with pytest.raises(DropoutError):
        sites.run()
    sites.tamper = lambda name, step, message: message
    sites.assert_all_hold(sites.run().parameters)
    assert sites.seen.count(("b", "train 1")) == 1


def test_the_server_may_keep_an_earlier_try(tmp_path):
    sites, held_back = Consortium(tmp_path, on_plan(3, 'strategy = "scaffold"')), {}

    def hold_back(name, step, message):
        if step == "score 2":
            held_back[name] = message
            if name == "c":
                raise Killed
        return None if step == "score 2" else message

    sites.tamper = hold_back
    with pytest.raises(Killed):
        sites.run()
    shutil.copytree(sites.out, tmp_path / "first try")
    sites.kill_at("a", "score 2")
    with pytest.raises(Killed):
        sites.run()
    for name, message in held_back.items():
        PinnedSite(sites.config(name)).handle(message)
    sites.out = tmp_path / "first try"
    sites.assert_all_hold(sites.run().parameters)
    assert (sites.seen.count(("a", "train 2")), sites.refusals("a")) == (2, [])
    assert len(list((tmp_path / "a-state" / "training").glob("*.state"))) == 2


def test_a_round_is_saved_before_its_patch_is_sent(tmp_path):
    sites = Consortium(tmp_path)

    def check(name, step, message):
        if step.startswith("score"):
            assert (
                sites.out / "states/training" / f"{pinned_task(message).state.hex()}.state"
            ).exists()
        return message

    sites.tamper = check
    sites.run()
    assert ("a", "score 3") in sites.seen


@pytest.mark.parametrize("strategy", ['"fedavg"', '"fedadam"', '"scaffold"'])
def test_a_site_that_misses_three_rounds_and_a_restart_catches_up(tmp_path, strategy):
    sites = Consortium(tmp_path, on_plan(7, f"strategy = {strategy}"), names=FIVE, threshold=2 / 3)

    def away(name, step, message):
        if (name, step) == ("a", "train 5"):
            raise Killed
        return None if name == "e" and ("a", "train 2") in sites.seen else message

    sites.tamper = away
    with pytest.raises(Killed):
        sites.run()
    assert sites.state("e").step == 1
    own_state = sites.state("e").facts["counted"]["e"]
    assert sites.state("a").facts["counted"]["e"] == own_state

    sites.tamper = lambda name, step, message: message
    sent = updates_sent(sites)
    result = sites.run()
    assert result.table["nodes"].tolist() == [0, 5, 4, 4, 4, 5, 5, 5]
    assert [(name, step) for name, step, how in sent if how == "whole"] == [("e", "state")]
    sites.assert_all_hold(result.parameters)
    assert sites.refusals("e") == []


def test_a_site_that_is_back_only_at_the_end_gets_the_last_state(tmp_path):
    sites = Consortium(tmp_path, on_plan(4), names=FIVE, threshold=2 / 3)

    def away(name, step, message):
        is_away = ("a", "train 1") in sites.seen and ("a", "score 4") not in sites.seen
        return None if name == "e" and is_away else message

    sites.tamper = away
    result = sites.run()
    assert result.table["nodes"].tolist() == [0, 4, 4, 4, 4]
    sites.assert_all_hold(result.parameters)


def test_a_sites_own_state_moves_on_only_if_it_counted(tmp_path):
    """It trains in round 2, and its upload is lost."""
    sites = Consortium(tmp_path, on_plan(4, 'strategy = "scaffold"'), names=FIVE, threshold=2 / 3)
    exchange, counted = sites.exchange, []

    def lose_the_reply(messages):
        for name, reply in exchange(messages):
            if name == "a" and sites.seen[-1][1].startswith("score"):
                counted.append(sites.state("a").facts["counted"].get("e"))
            if sites.seen[-1] != ("e", "train 2"):
                yield name, reply

    sites.exchange = lose_the_reply
    result = sites.run()
    assert result.table["nodes"].tolist() == [0, 5, 4, 5, 5]
    assert counted[1] == counted[2] != counted[3]
    sites.assert_all_hold(result.parameters)


def test_a_site_on_a_retry_that_was_not_kept_comes_back_a_round_later(tmp_path, caplog):
    sites = Consortium(tmp_path, on_plan(5, 'strategy = "scaffold"'), names=FIVE, threshold=2 / 3)
    sites.kill_at("b", "score 1")  # Only `a` has taken the patch.
    with pytest.raises(Killed):
        sites.run()
    sites.seen.clear()
    sites.tamper = lambda name, step, message: (
        None if name == "a" and ("b", "train 1") not in sites.seen else message
    )
    result = sites.run()
    assert result.table["nodes"].tolist()[1] == 4
    assert result.table["nodes"].tolist()[-1] == 5
    sites.assert_all_hold(result.parameters)


def test_a_site_whose_state_is_torn_gets_it_whole_in_the_same_round(tmp_path):
    sites = Consortium(tmp_path)

    def tear(name, step, message):
        if (name, step) == ("b", "train 2") and sites.seen.count((name, step)) == 1:
            next((tmp_path / "b-state").glob("study-*/training.bin")).write_bytes(b"torn")
        return message

    sites.tamper = tear
    result = sites.run()
    assert result.table["nodes"].tolist() == [0, 3, 3, 3]
    sites.assert_all_hold(result.parameters)


def test_a_round_that_is_lost_to_silence_is_tried_once_more(tmp_path):
    sites = Consortium(tmp_path)
    sites.tamper = lambda name, step, message: None if (name, step) == ("c", "train 2") else message
    with pytest.raises(DropoutError, match="c: no reply in time"):
        sites.run()
    assert sites.seen.count(("a", "train 2")) == 2
    assert (sites.out / "last.safetensors").exists()
    sites.tamper = lambda name, step, message: message
    sites.assert_all_hold(sites.run().parameters)


def test_silence_that_a_runtime_reports_in_its_own_words_is_tried_again_too(tmp_path):
    sites = Consortium(tmp_path)
    deliver = sites.exchange

    def exchange(messages):
        for name, reply in deliver(messages):
            is_lost = sites.seen[-1] == ("c", "train 2") and sites.seen.count(sites.seen[-1]) == 1
            yield name, "Error: Node Unavailable" if is_lost else reply

    sites.exchange = exchange
    sites.assert_all_hold(sites.run().parameters)
    assert sites.seen.count(("a", "train 2")) == 2


def test_a_failure_stops_the_server_at_once_and_is_no_refusal(tmp_path):
    failing = PLAN.replace(
        "        return nn.functional",
        "        assert len(batch[0]) != 8, 'private'\n        return nn.functional",
    )
    sites = Consortium(tmp_path, plan=failing)  # Only `b` has a last batch of 8 rows.
    with pytest.raises(DropoutError, match="b: it stopped: the site failed") as caught:
        sites.run()
    assert "private" not in str(caught.value)
    assert str(caught.value).endswith("Mend that, and run the study again")
    assert "private" in (tmp_path / "b-state" / "last-failure.txt").read_text()
    assert sites.seen.count(("a", "train 1")) == 1
    assert sites.refusals("b") == []


def test_changed_data_stop_the_site_until_it_accepts_them(tmp_path):
    sites = Consortium(tmp_path, on_tables(3))

    def drop_a_patient(name, step, message):
        if (name, step) == ("b", "train 2"):
            lines = sites.data["b"].read_text().splitlines(keepends=True)
            sites.data["b"].write_text("".join(lines[:-1]))
        return message

    sites.tamper = drop_a_patient
    with pytest.raises(PeerError, match="data have changed"):
        sites.run()
    log = SiteFolder.load(sites.config("b")).log()
    assert max(each.round for each in log) == 1
    sites.tamper = lambda name, step, message: message
    with pytest.raises(DropoutError, match="data have changed"):
        sites.run()
    sites.accept("b")
    sites.assert_all_hold(sites.run().parameters)


def test_data_that_change_while_they_are_read_are_not_sent(tmp_path):
    changing = PLAN.replace(
        "        rows = torch.load(path)\n",
        "        rows = torch.load(path)\n        torch.save(rows[:-1], path)\n",
    )
    sites, messages = Consortium(tmp_path, plan=changing), {}
    accepted = sites.data["a"].read_bytes()

    def keep_and_die(name, step, message):
        if (name, step) == ("b", "score 0"):
            raise Killed
        messages[name] = message
        return message

    sites.tamper = keep_and_die
    with pytest.raises(Killed):
        sites.run()
    sites.data["a"].write_bytes(accepted)
    PinnedSite(sites.config("a")).handle(messages["a"])
    changed, repeated = (each["reason"] for each in sites.refusals("a"))
    assert "data have changed" in changed
    assert "never sends a second" in repeated
    assert sites.reads("a") == 1
    assert sites.refusals("a")[0]["request"] == "scoring in round 0"


def test_a_copy_of_the_same_data_is_no_change(tmp_path):
    sites = Consortium(tmp_path)
    shutil.copy(sites.data["a"], tmp_path / "copy").replace(sites.data["a"])
    sites.assert_all_hold(sites.run().parameters)


def test_a_site_runs_the_plan_that_it_accepted(tmp_path):
    sites = Consortium(tmp_path)
    next((tmp_path / "a-state").glob("study-*/plan.py")).write_text(PLAN + "\nraise SystemExit")
    with pytest.raises(DropoutError, match="see its own log"):
        sites.run()
    assert sites.reads("a") == 0


def test_a_finished_study_gives_its_result_again_and_no_new_run(tmp_path):
    sites = Consortium(tmp_path)
    first, sent = sites.run(), len(sites.seen)
    assert sites.run().table.equals(first.table)
    assert len(sites.seen) == sent
    sites.out = tmp_path / "another"
    with pytest.raises(DropoutError, match="reached step 3 of this study in another run"):
        sites.run()


def test_the_best_model_survives_a_restart(tmp_path):
    sites = Consortium(
        tmp_path, on_plan(3, 'strategy = "fedavgm"\nstrategy_args = { learning_rate = 1e-9 }')
    )
    sites.kill_at("a", "train 3")
    with pytest.raises(Killed):
        sites.run()
    result = sites.run()
    assert result.best_round == 0
    with server.plan_class(Course(sites.terms).training, sites.source) as kind:
        first = Course(sites.terms).build(kind).first_model
    assert all(torch.equal(first[name], each) for name, each in result.best_parameters.items())


def test_a_run_folder_serves_one_study_and_shows_damage(tmp_path):
    sites = Consortium(tmp_path / "one", on_plan(1))
    sites.run()
    others = Consortium(tmp_path / "other", on_plan(1))
    others.out = sites.out
    with pytest.raises(StorageError, match="under other terms"):
        others.run()
    for path in (sites.out / "states/training").glob("*.state"):
        content = bytearray(path.read_bytes())
        content[-100] ^= 1
        path.write_bytes(content)
    with pytest.raises(StorageError, match="damaged"):
        sites.run()


def test_remote_sites_must_have_pinned_this_study(tmp_path):
    sites = Consortium(tmp_path)
    with pytest.raises(UsageError, match="needs a folder"):
        sites.study.run(sites.remote())
    bare = RemoteSites(
        sites.exchange, identity=sites.server, terms=Terms(sites.keys, sites.server.public)
    )
    with pytest.raises(UsageError, match="hold no study"):
        sites.study.run(bare, out=sites.out)
    (tmp_path / "other.toml").write_text(on_plan(4))
    with pytest.raises(UsageError, match="pin another study"):
        Study.load(tmp_path / "other.toml").run(sites.remote(), out=sites.out)
    assert sites.seen == []


@pytest.mark.parametrize("unit", ["row", "site"])
def test_noise_spends_its_epsilon_and_a_budget_of_that_much_suffices(tmp_path, unit):
    more = (
        f'check_model = {str(unit == "site").lower()}\nnoise = {{ epsilon = 3, unit = "{unit}" }}'
    )
    budget = {"budget": {"epsilon": 3, "delta": 1e-5, "unit": unit}}
    sites = Consortium(tmp_path, on_tables(5, more), rules=budget)
    result = sites.run()
    assert 2.9 < result.epsilon <= 3
    assert math.isnan(result.score)
    site = SiteFolder.load(sites.config("a"))
    assert site.rules.budget.spent == pytest.approx(result.epsilon, rel=1e-3)
    assert {(each.tag, each.epsilon is not None) for each in site.log()} == {("train", True)}


@pytest.mark.parametrize("delta", [1e-3, 1e-9])
def test_the_reported_epsilon_is_the_studys_own_with_its_retries(tmp_path, delta):
    text = on_plan(2, f'noise = {{ epsilon = 3, delta = {delta}, unit = "site" }}')
    assert 2.9 < Consortium(tmp_path / "whole", text).run().epsilon <= 3
    sites = Consortium(tmp_path / "retried", text)
    sites.kill_at("c", "train 2")
    with pytest.raises(Killed):
        sites.run()
    assert 3.5 < sites.run().epsilon < 4


def test_a_try_that_is_lost_before_any_site_is_asked_to_train_spends_nothing(tmp_path):
    sites, lost = Consortium(tmp_path, on_plan(2, 'noise = { epsilon = 3, unit = "site" }')), []

    def lose_one_handshake(name, step, message):
        if name != "c" or step in ("hello", "state") or lost:
            return message
        lost.append(step)
        return None

    sites.tamper = lose_one_handshake
    assert 2.9 < sites.run().epsilon <= 3
    assert "offer" in lost[0]


def test_a_budget_stops_a_server_that_would_spend_more_by_retries(tmp_path):
    more = 'noise = { epsilon = 3, unit = "site" }'
    budget = {"budget": {"epsilon": 3, "delta": 1e-5, "unit": "site"}}
    sites = Consortium(tmp_path, on_plan(2, more), rules=budget)
    sites.kill_at("c", "train 1")
    with pytest.raises(Killed):
        sites.run()
    with pytest.raises(PeerError, match="past its budget"):
        sites.run()
    assert SiteFolder.load(sites.config("a")).rules.budget.spent <= 3


def test_progress_is_logged_on_both_sides(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "secagg"):
        Consortium(tmp_path, on_plan(1)).run()
    said = {(each.name, each.getMessage().partition(";")[0]) for each in caplog.records}
    assert said >= {
        ("secagg.site", "training in round 1 of 1"),
        ("secagg.site", "the model of round 1 is checked"),
        ("secagg.study", f"round 1 of 1 is done, by {len(NAMES)} of 3 sites"),
    }
    assert [each for each in caplog.records if each.levelno > logging.INFO] == []
