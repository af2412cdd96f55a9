"""NVFlare under terms with a handshake: the sites check each mean, and erase their keys."""

import logging
from functools import partial

import pytest

pytest.importorskip("nvflare")

from integrations.checked_runs import altered_mean, checked_rounds, torch_task, warnings_in
from integrations.nvflare_federation import MODEL, Federation, assert_mean_of, limits
from integrations.sites import NAMES, key_holders, make_ruled_sites
from nvflare.apis.event_type import EventType
from nvflare.app_common.abstract.fl_model import FLModel, ParamsType
from nvflare.app_common.utils.fl_model_utils import FLModelUtils

from secagg import DropoutError
from secagg._parties import model_feed
from secagg.integrations.nvflare import SecaggController


@pytest.fixture
def federation(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    return Federation(tmp_path, partial(make_ruled_sites, handshake=True))


def after_each_round(act):
    """A workflow that calls `act(controller, result)` before it updates its model."""

    class Acting(SecaggController):
        def update_model(self, model, aggr_result):
            act(self, aggr_result)
            return super().update_model(model, aggr_result)

    return Acting


@pytest.mark.parametrize("bits", [16, None])
@pytest.mark.parametrize("kind", [ParamsType.FULL, ParamsType.DIFF])
def test_the_sites_check_each_mean_of_a_torch_model(federation, caplog, kind, bits):
    make_model, train = torch_task()

    def script(site, task):
        model, before = make_model(), FLModelUtils.from_shareable(task).params
        model.load_state_dict(before)
        count, loss = train(model, NAMES.index(site) + 1)
        params = model.state_dict()
        if kind == ParamsType.DIFF:
            params = {name: params[name] - before[name] for name in params}
        meta = {"NUM_STEPS_CURRENT_ROUND": count}
        return FLModelUtils.to_shareable(FLModel(kind, params, metrics={"loss": loss}, meta=meta))

    federation.script = script
    options = {"terms": "terms", "bits": bits, "metrics": ["loss"], "num_rounds": 2}
    model = federation.train(model=make_model().state_dict(), **options)
    assert model.params["1.num_batches_tracked"] == 12
    assert [checked_rounds(caplog, name) for name in NAMES] == 4 * [[0]]
    assert warnings_in(caplog) == []
    assert key_holders(federation.keys) == []


def test_sites_refuse_an_altered_mean_and_the_failed_job_leaves_no_keys(federation, monkeypatch):
    def alter(controller, result):
        result.params = altered_mean(controller._server, MODEL, monkeypatch)

    with pytest.raises(DropoutError, match="site-1: this is not the sum that the nodes sent"):
        federation.train(workflow=after_each_round(alter), terms="terms", num_rounds=2)
    assert key_holders(federation.keys) == []


def test_both_sides_say_that_an_optimizers_model_is_not_checked(federation, caplog):
    def halve(controller, result):
        result.params["w"] = result.params["w"] / 2

    federation.train(workflow=after_each_round(halve), terms="terms", num_rounds=2)
    assert caplog.text.count("the sites cannot check this model") == 1
    assert caplog.text.count("cannot check this round's model") == len(NAMES)


def test_the_sites_of_an_aborted_job_erase_their_keys_by_themselves(federation, caplog):
    workflow = after_each_round(lambda controller, result: controller.abort_signal.trigger(True))
    federation.train(workflow=workflow, terms="terms", num_rounds=2)
    assert key_holders(federation.keys) == NAMES
    for name in NAMES:
        federation.executor.handle_event(EventType.END_RUN, federation.contexts[name].new_context())
    assert key_holders(federation.keys) == []
    assert warnings_in(caplog) == []


def test_a_site_that_comes_back_gets_keys_and_a_dead_one_is_named_at_the_end(federation, caplog):
    def come_and_go(controller, result):
        federation.dead = {"site-1"} if controller.current_round == 2 else set()

    federation.dead = {"site-4"}
    federation.train(workflow=after_each_round(come_and_go), terms="terms", num_rounds=3)
    assert (checked_rounds(caplog, "site-2"), checked_rounds(caplog, "site-4")) == ([0, 1], [1])
    assert key_holders(federation.keys) == ["site-1"]
    (warning,) = warnings_in(caplog)
    assert "'site-1' may still hold this run's keys" in warning


@pytest.mark.parametrize(("timeout", "wait"), [(0, 60), (600, 60), (20, 20)])
def test_the_end_waits_for_at_most_a_minute(federation, timeout, wait):
    federation.train(terms="terms", timeout=timeout)
    assert federation.timeouts[-1] == wait


def test_the_end_does_not_wait_for_the_tasks_of_a_round_that_an_error_cut_short(federation):
    standing = ["train"]

    def fail(controller, result):
        controller.get_num_standing_tasks = lambda: len(standing)
        controller.cancel_all_tasks = standing.clear
        raise MemoryError

    with pytest.raises(MemoryError):
        federation.train(workflow=after_each_round(fail), terms="terms")
    assert (standing, key_holders(federation.keys)) == ([], [])


def test_the_handshake_goes_in_pieces_if_it_must(federation):
    with limits(federation, server=4000, sites=4000):
        assert_mean_of(NAMES, federation.train(terms="terms").params)
    steps = [reply["DXO"]["data"]["secagg"]["step"] for reply in federation.replies]
    assert {b"put", b"get"} <= set(steps[: steps.index(b"protect")])


def test_sites_refuse_a_checked_model_in_another_order(federation, monkeypatch):
    class Reversing(SecaggController):
        def update_model(self, model, aggr_result):
            updated = super().update_model(model, aggr_result)
            updated.params = dict(reversed(updated.params.items()))
            return updated

    monkeypatch.setattr(model_feed, "_have_one_form", lambda *models: True)
    with pytest.raises(DropoutError, match="does not list its model's tensors, in order"):
        federation.train(workflow=Reversing, terms="terms", bits=16, num_rounds=2)
