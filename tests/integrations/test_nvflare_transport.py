"""What NVFlare does between the parties: dead sites, return codes, aborts and its size limit."""

import sys
from functools import partial

import numpy as np
import pytest

pytest.importorskip("nvflare")

from integrations.nvflare_federation import Federation, assert_mean_of, limits, serialised
from integrations.sites import NAMES, make_ruled_sites, make_sites
from nvflare.apis.fl_constant import ReturnCode
from nvflare.apis.shareable import make_reply
from nvflare.app_common.abstract.fl_model import FLModel
from nvflare.app_common.utils.fl_model_utils import FLModelUtils
from nvflare.fuel.utils import fobs

from secagg import DropoutError, Noise, UsageError
from secagg.integrations.nvflare import SecaggController

BUDGET = {"budget": {"epsilon": 1000, "delta": 1e-5, "unit": "site"}}
WIDE = {"w": np.linspace(-1, 1, 30_000, dtype=np.float32)}


@pytest.fixture
def federation(tmp_path):
    """Without a threshold."""
    return Federation(tmp_path, make_sites)


def trainings(federation, site):
    return federation.tasks.count((site, "train"))


def at_site_4(federation, happen, when=lambda: True):
    """In place of site-4's tasks, while `when` holds."""
    run = federation.run
    federation.run = lambda site, *task: (
        happen() if site == "site-4" and when() else run(site, *task)
    )


def time_out():
    raise TimeoutError


def die(federation):
    federation.dead.add("site-4")
    raise TimeoutError


def die_in_step(federation, number):
    def is_time():
        return federation.tasks.count(("site-4", "secagg")) == number

    at_site_4(federation, partial(die, federation), is_time)


def add_one(site, task):
    params = FLModelUtils.from_shareable(task).params
    return FLModelUtils.to_shareable(FLModel(params={k: each + 1 for k, each in params.items()}))


def test_a_site_that_is_dead_at_the_start_is_sent_nothing_and_joins_when_it_is_back(federation):
    class Reviving(SecaggController):
        def update_model(self, model, aggr_result):
            counts.append(aggr_result.meta["nr_aggregated"])
            federation.dead.clear()
            return super().update_model(model, aggr_result)

    counts, federation.dead = [], {"site-4"}
    roster = [f"{name}.pub" for name in NAMES]
    assert_mean_of(NAMES, federation.train(workflow=Reviving, roster=roster, num_rounds=2).params)
    assert counts == [3, 4]
    assert [name for site, name in federation.tasks if site == "site-4"] == ["secagg", "train"]


def test_a_site_that_dies_before_it_has_greeted_is_not_on_the_default_roster(tmp_path):
    federation = Federation(tmp_path, partial(make_sites, roster=None))
    die_in_step(federation, 1)
    assert_mean_of(NAMES[:3], federation.train().params)


def test_such_a_site_is_named_if_the_others_are_too_few_for_a_roster(tmp_path):
    federation = Federation(tmp_path, partial(make_sites, roster=None), names=NAMES[1:])
    die_in_step(federation, 1)
    with pytest.raises(DropoutError, match=r"site-4 sent no key: .*no longer connected"):
        federation.train()


def test_dead_sites_are_never_sampled(federation):
    federation.dead = {"site-4"}
    roster = [f"{name}.pub" for name in NAMES]
    assert_mean_of(NAMES[:3], federation.train(roster=roster, num_clients=3, num_rounds=4).params)


def test_with_a_threshold_a_round_outlives_a_site_that_dies_in_it(tmp_path):
    federation = Federation(tmp_path, partial(make_sites, threshold="2/3"))
    at_site_4(federation, partial(die, federation), lambda: trainings(federation, "site-4"))
    assert_mean_of(NAMES[:3], federation.train(threshold="2/3").params)


def test_without_one_the_round_is_not_run_again_and_the_error_gives_the_way_out(federation):
    at_site_4(federation, partial(die, federation), lambda: trainings(federation, "site-4"))
    with pytest.raises(DropoutError, match=r"(?s)site-4: .*no longer connected.*threshold"):
        federation.train()
    assert trainings(federation, "site-1") == 1


def test_a_site_that_dies_before_a_second_sum_is_named(federation):
    federation.script = add_one
    die_in_step(federation, 2)
    with pytest.raises(DropoutError, match=r"site-4: .*no longer connected"):
        federation.train(bits=16, model=dict(WIDE))


@pytest.mark.parametrize(
    ("happen", "reason"),
    [
        (partial(make_reply, ReturnCode.EXECUTION_EXCEPTION), "returned EXECUTION_EXCEPTION"),
        (partial(make_reply, ReturnCode.TASK_DATA_FILTER_ERROR), "returned TASK_DATA_FILTER_ERROR"),
        (time_out, "no reply in time"),
    ],
)
def test_nvflares_reason_for_a_lost_task_is_given(federation, happen, reason):
    at_site_4(federation, happen, lambda: federation.tasks[-1][1] == "train")
    with pytest.raises(DropoutError, match=f"site-4: .*{reason}"):
        federation.train(train_timeout=0.5)
    assert trainings(federation, "site-1") == 1


def test_nvflares_reason_for_a_lost_greeting_is_given(federation):
    at_site_4(federation, partial(make_reply, ReturnCode.EXECUTION_RESULT_ERROR))
    with pytest.raises(DropoutError, match=r"site-4 .*returned EXECUTION_RESULT_ERROR"):
        federation.train()


@pytest.mark.parametrize("timeout", [-1, None, float("inf")])
def test_a_timeout_that_nvflare_cannot_take_is_refused_before_the_job(timeout):
    with pytest.raises(UsageError, match="train_timeout"):
        SecaggController(train_timeout=timeout)


@pytest.mark.parametrize("timeout", [0, sys.maxsize])
def test_a_job_may_wait_without_a_limit(federation, timeout):
    assert_mean_of(NAMES, federation.train(timeout=timeout, train_timeout=timeout).params)


def test_an_aborted_job_ends_without_an_error_or_a_further_task(federation):
    controller = SecaggController(num_rounds=2, model=dict(WIDE))
    controller.save_model = lambda model: controller.abort_signal.trigger(True)
    federation.script = add_one
    federation.control(controller)
    assert trainings(federation, "site-1") == 1


def test_a_task_that_the_server_has_given_up_costs_nothing_but_a_repeat_is_answered(tmp_path):
    federation, tasks = Federation(tmp_path, partial(make_ruled_sites, settings=BUDGET)), []
    federation.script, federation.given_up = add_one, {"site-4"}

    def keep(task):
        tasks.append(serialised(task))

    with pytest.raises(DropoutError, match=r"site-4: .*stopped waiting"):
        federation.train(keep, terms="terms", noise=Noise(1.0, 1.0), model=dict(WIDE))
    assert [site.rules.budget.spent > 0 for site in federation.sites] == [True, True, True, False]
    assert federation.sites[3].failures == 0

    first = federation.replies[len(NAMES)]
    federation.given_up = {"site-1"}
    assert federation.run("site-1", "train", fobs.loads(tasks[0]))["DXO"] == first["DXO"]


@pytest.mark.parametrize(("server", "sites"), [(40_000, 2**32), (2**32, 40_000)])
def test_uploads_second_sums_patches_and_whole_models_fit_the_limit(federation, server, sites):
    federation.script = add_one
    with limits(federation, server=server, sites=sites):
        model = federation.train(bits=16, model=dict(WIDE), num_rounds=2)
    np.testing.assert_allclose(model.params["w"], WIDE["w"] + 2, atol=1e-3)
    assert trainings(federation, "site-1") == 2


def test_messages_that_fit_take_no_further_task(federation):
    with limits(federation, server=40_000, sites=40_000):
        assert_mean_of(NAMES, federation.train().params)
    assert len(federation.tasks) == 2 * len(NAMES)


def test_nor_is_a_round_run_again_once_part_of_the_dead_sites_upload_has_come(federation):
    federation.script = add_one
    die_in_step(federation, 3)  # after the greeting and one piece
    reason = r"site-4: its reply came only in part: .*no longer connected"
    with limits(federation, server=100_000, sites=2**32), pytest.raises(DropoutError, match=reason):
        federation.train(model=dict(WIDE))
    assert trainings(federation, "site-1") == 1


class Study:
    """The smallest study, on sites with a threshold."""

    def __init__(self, folder):
        pytest.importorskip("torch")
        from digits_plan import Digits, digits

        from secagg.federation import Experiment, StudySite
        from secagg.integrations.nvflare.study import StudyController, StudyExecutor

        class Clinic(StudyExecutor):
            def open_site(self, config, fl_ctx):
                return StudySite(config, digits({"a": 20})["a"], plans=[Digits])

        class Hub(StudyController):
            def run_study(self, sites, folder):
                Experiment(Digits, sites).run(1)

        ruled = partial(make_ruled_sites, settings={"validation_ratio": 0.2}, threshold=2 / 3)
        self.federation, self.hub = Federation(folder, ruled), Hub(terms="terms")
        self.federation.executor = Clinic()

    def run(self):
        self.federation.control(self.hub)


def test_a_studys_messages_fit_the_limit(tmp_path, caplog):
    study = Study(tmp_path)
    with limits(study.federation, server=6000, sites=6000):
        study.run()
    steps = [reply["DXO"]["data"]["secagg"]["step"] for reply in study.federation.replies]
    assert {b"put", b"get"} <= set(steps)
    assert "skipped" not in caplog.text
    assert "no reply" not in caplog.text


def test_a_study_gives_nvflares_reasons_and_runs_no_abandoned_task(tmp_path):
    study = Study(tmp_path)
    federation, study.federation.given_up = study.federation, {"site-3"}
    crash = partial(make_reply, ReturnCode.EXECUTION_EXCEPTION)
    at_site_4(federation, crash, lambda: federation.tasks.count(("site-4", "secagg")) > 1)
    reasons = r"(?s)site-3: [^\n]*stopped waiting.*site-4: NVFlare returned EXECUTION_EXCEPTION"
    with pytest.raises(DropoutError, match=reasons):
        study.run()
    assert federation.sites[2].failures == 0


def test_a_study_outlives_a_site_that_dies(tmp_path, caplog):
    study = Study(tmp_path)
    die_in_step(study.federation, 2)
    study.run()
    assert "site-4 counts: the runtime reports that it is no longer connected" in caplog.text
    assert "skipped" not in caplog.text
    assert study.federation.tasks.count(("site-4", "secagg")) == 2
