"""The filters, the executor and the recipe, on NVFlare's own classes, in one process."""

import json
from fractions import Fraction
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

pytest.importorskip("nvflare")

from integrations.nvflare_federation import (
    MODEL,
    PARTS,
    WEIGHTS,
    Federation,
    assert_mean_of,
    script,
    update,
)
from integrations.sites import (
    NAMES,
    configure,
    make_ruled_sites,
)
from nvflare.apis.dxo import DXO, DataKind
from nvflare.apis.fl_constant import FLContextKey, ReturnCode
from nvflare.apis.shareable import Shareable, make_reply
from nvflare.app_common.abstract.fl_model import FLModel, ParamsType
from nvflare.app_common.filters import ExcludeVars, PercentilePrivacy
from nvflare.app_common.np.np_model_locator import NPModelLocator
from nvflare.app_common.utils.fl_model_utils import FLModelUtils
from nvflare.job_config.script_runner import FrameworkType
from nvflare.recipe import utils

from secagg import DropoutError, Noise, PeerError, SparseGraph, UsageError
from secagg.integrations.nvflare import (
    SecaggOutputFilter,
    SecaggRecipe,
)


@pytest.fixture
def federation(tmp_path):
    return Federation(tmp_path)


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


@pytest.mark.parametrize(
    "reply",
    [
        DXO(DataKind.WEIGHTS, MODEL).to_shareable(),
        DXO(DataKind.WEIGHT_DIFF, MODEL).to_shareable(),
        DXO(DataKind.COLLECTION, {"model": DXO(DataKind.WEIGHTS, MODEL)}).to_shareable(),
        Shareable({"results": [FLModel(params=MODEL)]}),
    ],
)
def test_an_allowed_task_lets_no_weights_out(federation, reply):
    configure(federation.keys, "site-1", allow_plain=["validate"])
    federation.script = lambda site, task: FLModelUtils.to_shareable(FLModel(metrics={"loss": 1}))
    assert federation.run("site-1", "validate", Shareable())["DXO"]["data"] == {"loss": 1}
    federation.script = lambda site, task: reply
    with pytest.raises(PeerError, match="never with a model's weights"):
        federation.run("site-1", "validate", Shareable())


def replying(params, kind=ParamsType.FULL, **metrics):
    """A script from a function that takes the model as it came, and the site's weight."""

    def run(site, task):
        reply = params(FLModelUtils.from_shareable(task).params, WEIGHTS[site])
        meta = {"NUM_STEPS_CURRENT_ROUND": WEIGHTS[site]}
        return FLModelUtils.to_shareable(FLModel(kind, reply, metrics=metrics, meta=meta))

    return run


@pytest.mark.parametrize(("kind", "before"), [(ParamsType.FULL, 0), (ParamsType.DIFF, MODEL["w"])])
def test_a_partial_float16_reply_with_odd_metrics_counts(federation, kind, before):
    federation.script = replying(lambda *_: {"w": np.ones(40, np.float16)}, kind, auc=np.nan, a=2)
    model = federation.train(metrics=["auc", "mistyped", "a"])
    np.testing.assert_array_equal(model.params["w"], before + np.ones(40, np.float32), strict=True)
    assert model.params["steps"] == MODEL["steps"]
    np.testing.assert_equal(model.metrics, {"auc": np.nan, "a": 2})


def test_a_server_filter_that_changes_the_task_is_named_before_training(federation):
    federation.server_filter = SimpleNamespace(process=lambda task, context: task)
    assert_mean_of(NAMES, federation.train().params)
    federation.server_filter = ExcludeVars(["steps"])
    federation.script = lambda site, task: pytest.fail("it trained")
    with pytest.raises(UsageError, match="a task filter on the server changed the task"):
        federation.train()


LARGE = {"w": np.linspace(-1, 1, 5000, dtype=np.float32)}
MEAN_STEP = np.average([*WEIGHTS.values()], weights=[*WEIGHTS.values()]) / 100


def stepped_in_place(params, weight):
    params["w"] += np.float32(weight / 100)
    return params


@pytest.mark.parametrize(
    ("scheme", "script"),
    [
        ("lom", replying(stepped_in_place)),
        ("lom", replying(lambda _, weight: {"w": np.full(5000, weight / 100)}, ParamsType.DIFF)),
        ("lattice", replying(stepped_in_place)),
    ],
    ids=["weights", "differences", "lattice"],
)
def test_sized_rounds_need_one_second_sum_and_none_after_a_resume(tmp_path, scheme, script):
    federation = Federation(tmp_path, lambda folder: make_ruled_sites(folder, scheme=scheme))
    federation.script = script
    model = federation.train(terms="terms", bits=16, model=dict(LARGE), num_rounds=2)
    resumed = FLModel(params=model.params, meta=json.loads(json.dumps(model.meta)))
    model = federation.train(terms="terms", bits=16, model=resumed)
    np.testing.assert_allclose(model.params["w"], LARGE["w"] + 3 * MEAN_STEP, atol=1e-3)
    steps = [name for site, name in federation.tasks if site == "site-1"]
    assert steps == ["secagg", "train", "secagg", "train", "secagg", "train"]


def test_a_bfloat16_torch_model_goes_through_a_second_sum(tmp_path):
    torch = pytest.importorskip("torch")
    federation = Federation(tmp_path, make_ruled_sites)
    federation.script = replying(lambda params, weight: {"w": params["w"].float() + 1})
    model = federation.train(terms="terms", bits=16, model={"w": torch.ones(999).bfloat16()})
    assert torch.equal(model.params["w"], torch.full((999,), 2).bfloat16())


def test_tensors_that_are_tied_on_the_server_travel_once(tmp_path):
    federation = Federation(tmp_path, make_ruled_sites)
    federation.script = replying(lambda params, _: {name: params[name] + 1 for name in params})
    model = federation.train(terms="terms", bits=16, model={"in": LARGE["w"], "out": LARGE["w"]})
    for name in ("in", "out"):
        np.testing.assert_allclose(model.params[name], LARGE["w"] + 1, atol=1e-3)
    assert len(federation.replies[-1]["DXO"]["data"]["secagg"]["answer"]) < 3 * LARGE["w"].size


def site_4_breaks(site, task):
    if site == "site-4":
        return make_reply(ReturnCode.EXECUTION_EXCEPTION)
    return replying(stepped_in_place)(site, task)


def test_a_failed_script_counts_under_rules(tmp_path):
    federation = Federation(tmp_path, make_ruled_sites)
    federation.script = site_4_breaks
    with pytest.raises(DropoutError, match=r"(?s)site-4: the site failed.*last-failure\.txt"):
        federation.train(terms="terms")
    assert [site.failures for site in federation.sites] == [0, 0, 0, 1]


def test_under_a_budget_a_failed_script_sends_only_noise(tmp_path):
    budget = {"budget": {"epsilon": 1000, "delta": 1e-5, "unit": "site"}}
    federation = Federation(tmp_path, lambda folder: make_ruled_sites(folder, budget))
    federation.script = site_4_breaks
    model = federation.train(terms="terms", noise=Noise(0.04, 1.0), model=dict(LARGE))
    total = 4 * (model.params["w"] - LARGE["w"])
    assert total.mean() == pytest.approx(3 / 5000**0.5, abs=0.004)  # 7 standard errors
    assert total.std() == pytest.approx(0.04, rel=0.1)
    assert model.meta["nr_aggregated"] == 4
    assert federation.sites[3].rules.budget.spent > 0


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
        {"terms": "terms", "threshold": "2/3"},
        {"noise": Noise(1, 1), "metrics": ["loss"]},
    ],
)
def test_an_option_that_cannot_work_is_refused(option):
    with pytest.raises(UsageError, match=next(iter(option))):
        recipe(**option)


@pytest.fixture
def torch_recipe(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()
    model = {"class_path": "torch.nn.Linear", "args": {"in_features": 2, "out_features": 1}}
    return partial(SecaggRecipe, model=model, train_script="train.py", min_clients=3)


def test_the_job_carries_its_options_and_a_model_locator(tmp_path, torch_recipe):
    options = {"groups": [("a", "b"), ("c", "d")], "noise": Noise(1.5, 2.0)}
    torch_recipe(model_locator=NPModelLocator(), **options).export(str(tmp_path))
    server = json.loads((tmp_path / "fedavg/app/config/config_fed_server.json").read_text())
    assert any(each["path"].endswith(".NPModelLocator") for each in server["components"])
    arguments = server["workflows"][0]["args"]
    assert arguments["groups"] == [["a", "b"], ["c", "d"]]
    assert Noise(**arguments["noise"]) == options["noise"]


@pytest.mark.parametrize(
    "add", [utils.add_cross_site_evaluation, utils.add_final_global_evaluation]
)
def test_evaluation_site_by_site_is_refused_before_the_job_starts(tmp_path, torch_recipe, add):
    job = torch_recipe()
    add(job)
    with pytest.raises(UsageError, match="each site's own model or scores"):
        job.export(str(tmp_path))


def test_options_for_plain_tensors_are_refused_or_said_to_do_nothing():
    with pytest.raises(UsageError, match="tensor streaming"):
        recipe().enable_tensor_streaming()
    with pytest.warns(UserWarning, match="enable_tensor_disk_offload has no effect"):
        recipe(enable_tensor_disk_offload=True)


@pytest.mark.parametrize("version", [2, 3])
def test_a_script_sees_params_only_in_an_order_that_all_sites_share(tmp_path, monkeypatch, version):
    def turn_for_one(task):
        if federation.tasks[-1][0] == "site-2":
            task["DXO"]["data"] = dict(reversed(task["DXO"]["data"].items()))

    def noting(site, task):
        orders.add(tuple(FLModelUtils.from_shareable(task).params))
        return script(site, task)

    monkeypatch.setattr("secagg._parties.coordinator.NEWEST", version)
    federation, orders = Federation(tmp_path, make_ruled_sites), set()
    federation.script = noting
    if version == 3:
        with pytest.raises(DropoutError, match=r"site-2: .*not the one that the request names"):
            federation.train(turn_for_one, terms="terms")
    else:
        assert_mean_of(NAMES, federation.train(turn_for_one, terms="terms").params)
    assert len(orders) == 1


def test_a_study_logs_nothing_of_the_rows_where_nvflare_could_stream_it(tmp_path, caplog):
    from digits_plan import Digits, digits

    from secagg.federation import Experiment, StudySite
    from secagg.integrations.nvflare.study import StudyController, StudyExecutor

    class Failing(Digits):
        def training_step(self, batch):
            raise ValueError("patient 4711")

    class Clinic(StudyExecutor):
        def open_site(self, config, fl_ctx):
            return StudySite(config, digits({"a": 20})["a"], plans=[Failing])

    class Hub(StudyController):
        def run_study(self, sites, folder):
            Experiment(Failing, sites).run(1)

    federation = Federation(tmp_path, partial(make_ruled_sites, settings={"validation_ratio": 0.2}))
    federation.executor = Clinic()
    with caplog.at_level("INFO"):
        federation.control(Hub(terms="terms"))
    assert "round 1 is skipped" in caplog.text
    assert "patient" not in caplog.text
    assert "global/accuracy" not in caplog.text
    assert "patient 4711" in (federation.keys / "site-1-state/site.log").read_text()
