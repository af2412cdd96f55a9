"""The filters, the executor and the recipe, on NVFlare's own classes, in one process."""

import json
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest

pytest.importorskip("nvflare")

from integrations.sites import NAMES, assert_is_weighted_mean, configure, make_sites
from nvflare.apis.filter import Filter
from nvflare.apis.fl_constant import FilterKey, FLContextKey, ReturnCode
from nvflare.apis.fl_context import FLContextManager
from nvflare.apis.shareable import Shareable
from nvflare.apis.signal import Signal
from nvflare.apis.utils.task_utils import apply_filters
from nvflare.apis.workspace import Workspace
from nvflare.app_common.abstract.fl_model import FLModel, ParamsType
from nvflare.app_common.filters import PercentilePrivacy
from nvflare.app_common.utils.fl_model_utils import FLModelUtils
from nvflare.job_config.script_runner import FrameworkType
from nvflare.private.fed.app.fl_conf import create_privacy_manager
from nvflare.private.privacy_manager import Scope

from secagg import DropoutError, PeerError, SparseGraph, UsageError
from secagg.integrations.nvflare import (
    SecaggController,
    SecaggExecutor,
    SecaggInputFilter,
    SecaggOutputFilter,
    SecaggRecipe,
)

PARTS = "secagg.integrations.nvflare"
MODEL = {"w": np.linspace(-1, 1, 40, dtype=np.float32), "steps": np.array(5)}
WEIGHTS = dict(zip(NAMES, [10, 20, 30, 45], strict=True))
PRIVACY = {
    "scopes": [
        {
            "name": "secure",
            "task_data_filters": [{"path": f"{PARTS}.SecaggInputFilter", "direction": "in"}],
            "task_result_filters": [{"path": f"{PARTS}.SecaggOutputFilter", "direction": "out"}],
        }
    ],
    "default_scope": "secure",
}


def update(site):
    return {name: value * WEIGHTS[site] for name, value in MODEL.items()}


def script(site, task, params_type=ParamsType.FULL):
    assert "secagg" not in FLModelUtils.from_shareable(task).meta
    meta = {"NUM_STEPS_CURRENT_ROUND": WEIGHTS[site], "note": "private"}
    metrics = {"accuracy": 1 / WEIGHTS[site], "private": 0.5}
    return FLModelUtils.to_shareable(FLModel(params_type, update(site), metrics=metrics, meta=meta))


class Federation:
    """Runs a task on a site as NVFlare's runner does: site's filters, job's filters, executor."""

    def __init__(self, root):
        for name in ("startup", "local"):
            (root / name).mkdir()
        self.keys = root / "local/secagg"
        make_sites(self.keys, threshold="2/3")
        (root / "local/privacy.json").write_text(json.dumps(PRIVACY))
        workspace = Workspace(str(root), "site")
        self.scope = create_privacy_manager(workspace, names_only=False).default_scope
        engine = SimpleNamespace(get_workspace=lambda: workspace)
        self.contexts = {name: FLContextManager(engine, name, "job") for name in [*NAMES, "server"]}
        self.script, self.job_filters, self.replies = script, True, []

    def run(self, site, task_name, task):
        context = self.contexts[site].new_context()
        context.set_prop(FLContextKey.TASK_NAME, task_name, private=True, sticky=False)
        context.set_prop(FLContextKey.SCOPE_OBJECT, self.scope, private=True, sticky=False)

        def filtered(chain, direction, part: Filter, data):
            job = {f"train{FilterKey.DELIMITER}{direction}": [part]} if self.job_filters else {}
            return apply_filters(chain, data, context, job, task_name, direction)

        task = filtered(Scope.TASK_DATA_FILTERS_NAME, FilterKey.IN, SecaggInputFilter(), task)
        if task_name == "secagg" and self.job_filters:
            reply = SecaggExecutor().execute(task_name, task, context, Signal())
        else:
            reply = self.script(site, task)
        reply = filtered(Scope.TASK_RESULT_FILTERS_NAME, FilterKey.OUT, SecaggOutputFilter(), reply)
        self.replies.append(reply)
        return reply

    def train(self, alter=lambda task: None, **options):
        """Run the controller for a round, with calls in place of NVFlare's task queue."""
        controller = SecaggController(num_rounds=1, model=dict(MODEL), **options)
        controller.fl_ctx = self.contexts["server"].new_context()
        controller.abort_signal = Signal()
        saved = []

        def broadcast(*, task_name, data, targets, callback, **unused):
            for site in targets:
                task = FLModelUtils.to_shareable(data)
                if task_name == "train":
                    alter(task)
                try:
                    reply = FLModelUtils.from_shareable(self.run(site, task_name, task))
                except (PeerError, UsageError):
                    continue
                reply.meta["client_name"] = site
                callback(reply)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                "nvflare.app_common.workflows.base_model_controller"
                ".BaseModelController.broadcast_model",
                staticmethod(broadcast),
            )
            controller.sample_clients = lambda count=None: NAMES
            controller.get_num_standing_tasks = lambda: 0
            controller.fire_event = lambda *event: None
            controller.save_model = saved.append
            controller.run()
        return saved[0]


@pytest.fixture
def federation(tmp_path):
    return Federation(tmp_path)


def assert_mean_of(sites, params):
    assert_is_weighted_mean(params, [update(s) for s in sites], [WEIGHTS[s] for s in sites])


@pytest.mark.parametrize("privacy_json", [True, False])
def test_only_means_leave_the_sites(federation, privacy_json):
    if not privacy_json:
        federation.scope = None
    model = federation.train(metrics=["accuracy"])
    assert_mean_of(NAMES, model.params)
    assert model.metrics == {"accuracy": pytest.approx(4 / sum(WEIGHTS.values()))}
    assert len(federation.replies) == 2 * len(NAMES)
    for reply in federation.replies[len(NAMES) :]:
        assert reply["DXO"]["meta"] == {}
        assert reply["DXO"]["data"].keys() == {"secagg"}
        assert reply["DXO"]["data"]["secagg"].keys() == {"version", "step", "upload"}


def test_differences_are_added_to_the_model(federation):
    federation.script = lambda site, task: script(site, task, ParamsType.DIFF)
    params = federation.train().params
    mean = np.average([update(site)["w"] for site in NAMES], 0, list(WEIGHTS.values()))
    np.testing.assert_allclose(params["w"], MODEL["w"] + mean, rtol=1e-6)


def test_differences_and_weights_are_not_mixed(federation):
    kinds = {"site-1": ParamsType.DIFF}
    federation.script = lambda site, task: script(site, task, kinds.get(site, ParamsType.FULL))
    with pytest.raises(PeerError, match="one transfer type"):
        federation.train()


def test_why_a_result_failed_stays_out_of_the_logs_that_nvflare_streams(federation, caplog):
    def diverged(site, task):
        return FLModelUtils.to_shareable(FLModel(params=MODEL | {"w": MODEL["w"] * np.nan}))

    federation.script = diverged
    with pytest.raises(DropoutError, match="site-1: the site failed"):
        federation.train()
    assert "'w'" in (federation.keys / "site-1-state/last-failure.txt").read_text()
    assert "'w'" not in caplog.text


def test_a_refusing_site_gives_its_reason_or_is_survived(federation):
    configure(federation.keys, "site-4", threshold="3/4", min_nodes=4)
    with pytest.raises(DropoutError, match="site-4: the server asks for min_nodes=3"):
        federation.train()
    assert_mean_of(NAMES[:3], federation.train(threshold=Fraction(2, 3)).params)


@pytest.mark.parametrize(
    "alter",
    [
        lambda task: task["DXO"].update(data=update("site-1")),
        lambda task: task["DXO"]["meta"].update(lr=0),
        lambda task: task.set_header("current_round", 9),
    ],
    ids=["model", "meta", "round"],
)
def test_a_site_that_is_told_something_else_does_not_train(federation, alter):
    federation.script = lambda site, task: pytest.fail("it trained")
    with pytest.raises(DropoutError, match=r"site-1: .*model"):
        federation.train(alter)


@pytest.mark.parametrize("task_name", ["train", "validate", "submit_model", "secagg", "other"])
def test_privacy_json_guards_a_job_without_filters(federation, task_name):
    federation.job_filters = False
    with pytest.raises(PeerError, match="requires secure aggregation"):
        federation.run("site-1", task_name, FLModelUtils.to_shareable(FLModel(params=MODEL)))


def test_a_site_may_allow_a_plain_task(federation):
    configure(federation.keys, "site-1", allow_plain=["statistics"])
    federation.script = lambda site, task: Shareable({"count": 3})
    assert federation.run("site-1", "statistics", Shareable())["count"] == 3


def test_the_output_filter_alone_fails_closed(federation):
    context = federation.contexts["site-1"].new_context()
    context.set_prop(FLContextKey.TASK_NAME, "train")
    result = FLModelUtils.to_shareable(FLModel(params=MODEL))
    with pytest.raises(PeerError, match="requires secure aggregation"):
        SecaggOutputFilter().process(result, context)
    result.set_return_code(ReturnCode.EXECUTION_EXCEPTION)
    stripped = SecaggOutputFilter().process(result, context)
    assert stripped.get_return_code() == ReturnCode.EXECUTION_EXCEPTION
    assert "DXO" not in stripped


def recipe(**options):
    return SecaggRecipe(
        model=[1.0, 2.0],
        framework=FrameworkType.NUMPY,
        train_script="train.py",
        min_clients=3,
        **options,
    )


def test_the_job_routes_only_guarded_tasks_and_masks_last(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()
    job = recipe(threshold=Fraction(2, 3), sparse=SparseGraph(corrupt=0.1, dropping=0.2))
    job.add_client_output_filter(PercentilePrivacy(), tasks=["train"])
    job.export(str(tmp_path))

    app = tmp_path / "fedavg/app"
    client = json.loads((app / "config/config_fed_client.json").read_text())
    assert [executor["tasks"] for executor in client["executors"]] == [["train"], ["secagg"]]
    (inputs,), (outputs,) = client["task_data_filters"], client["task_result_filters"]
    assert inputs["tasks"] == outputs["tasks"] == ["train"]
    assert inputs["filters"] == [{"path": f"{PARTS}.SecaggInputFilter", "args": {}}]
    assert outputs["filters"][1:] == [{"path": f"{PARTS}.SecaggOutputFilter", "args": {}}]
    (workflow,) = json.loads((app / "config/config_fed_server.json").read_text())["workflows"]
    assert workflow["args"]["threshold"] == "2/3"
    assert workflow["args"]["sparse"] == {"corrupt": 0.1, "dropping": 0.2}
    assert [path.name for path in (app / "custom").iterdir()] == ["train.py"]


@pytest.mark.parametrize(
    "option",
    [
        {"aggregation_weights": {"a": 2.0}},
        {"exclude_vars": "w"},
        {"stop_cond": "loss < 1"},
        {"key_metric_mode": "least"},
    ],
)
def test_an_option_that_cannot_work_is_refused(option):
    with pytest.raises(UsageError, match=next(iter(option))):
        recipe(**option)
