"""What each of NVFlare's sites is sent of the model, and what its script then sees."""

import copy
import json
import runpy
from itertools import combinations

import numpy as np
import pytest

pytest.importorskip("nvflare")

from integrations.nvflare_federation import WEIGHTS, Federation, limits
from integrations.processes import EXAMPLES
from integrations.sites import NAMES, make_ruled_sites
from nvflare.apis.fl_constant import ReturnCode
from nvflare.apis.shareable import make_reply
from nvflare.app_common.abstract.fl_model import FLModel
from nvflare.app_common.utils.fl_model_utils import FLModelUtils
from nvflare.job_config.script_runner import FrameworkType

from secagg import DropoutError, UsageError
from secagg._values import tensors, tree
from secagg.integrations.nvflare import SecaggController, SecaggRecipe

VALUES = 40_000
WEIGHT = np.random.default_rng(0).normal(size=VALUES).astype(np.float32)
MODEL = {"w": WEIGHT, "steps": np.array(5), "bn.running_var": np.ones(3, np.float32)}
FedAdam = runpy.run_path(str(EXAMPLES / "nvflare/fedadam.py"))["FedAdam"]


def described(params):
    leaves, outline = tree.flatten(params)
    infos = {name: tensors.describe(name, leaf) for name, leaf in leaves.items()}
    values = [tensors.as_array(name, leaves[name], info).tobytes() for name, info in infos.items()]
    return outline, infos, values


class Run(Federation):
    """Its scripts train in place, and check that they were shown the server's model."""

    def __init__(self, root, **terms):
        super().__init__(root, lambda keys: make_ruled_sites(keys, {"max_failures": 2}, **terms))
        self.script, self.trained, self.before = self._script, [], lambda site, round: None

    def start(self, rounds, model=MODEL, workflow=SecaggController, **options):
        run = self

        class Noting(workflow):
            def send_model(self, task_name, data, targets, callback):
                run.sent = described(data.params)
                super().send_model(task_name, data, targets, callback)

        options = {"terms": "terms", "bits": 16, "num_rounds": rounds} | options
        return self.train(workflow=Noting, model=copy.deepcopy(model), **options)

    def widths(self, site):
        """The whole bytes a value in each task for the site that brought any."""
        return [size // VALUES for size in self.downloads[site] if size >= VALUES]

    def step(self, site, round, values):
        values *= 0.9
        values += WEIGHTS[site] / 100

    def _script(self, site, task):
        model = FLModelUtils.from_shareable(task)
        assert described(model.params) == self.sent
        assert not any("secagg" in key for key in model.meta)
        leaves = tree.flatten(model.params)[0]
        arrays = [tensors.as_array(n, it, tensors.describe(n, it)) for n, it in leaves.items()]
        assert not any(np.shares_memory(*pair) for pair in combinations(arrays, 2))
        if reply := self.before(site, model.current_round):
            return reply
        self.trained.append((site, model.current_round))
        for values in leaves.values():
            if np.shape(values) == (VALUES,):
                self.step(site, model.current_round, values)
        meta = {"NUM_STEPS_CURRENT_ROUND": WEIGHTS[site]}
        return FLModelUtils.to_shareable(FLModel(params=model.params, meta=meta))


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("workflow", [SecaggController, FedAdam])
def test_a_model_comes_down_in_narrow_words_and_bit_for_bit(tmp_path, monkeypatch, workflow, bits):
    monkeypatch.setitem(FedAdam.update_model.__globals__, "BITS", bits)
    run = Run(tmp_path)
    run.start(3, workflow=workflow, bits=bits)
    assert run.widths("site-1") == [4, bits // 8, bits // 8]
    assert [name for site, name in run.tasks if site == "site-1"].count("secagg") == 2


def test_containers_constants_and_numbers_arrive_as_in_a_whole_model(tmp_path):
    run = Run(tmp_path)
    run.start(2, {"z": [WEIGHT, (np.float32(2), 3)], "a": {"name": "text", 7: np.arange(4)}})
    assert run.widths("site-1") == [4, 2]


def test_tied_tensors_come_down_once_and_share_no_memory(tmp_path):
    run = Run(tmp_path)
    run.start(3, {"in": WEIGHT, "out": WEIGHT})
    assert run.widths("site-1") == [8, 2, 2]


def test_ties_in_a_whole_model_which_no_digest_covers_do_not_reach_the_script(tmp_path):
    def tie(task):
        task["DXO"]["data"]["out"] = task["DXO"]["data"]["in"]

    Run(tmp_path).start(1, {"in": WEIGHT, "out": WEIGHT.copy()}, alter=tie)


def test_a_model_in_another_array_library_is_refused(tmp_path):
    def as_torch(task):
        task["DXO"]["data"]["w"] = pytest.importorskip("torch").tensor(WEIGHT)

    with pytest.raises(DropoutError, match=r"site-1: .*not the one that the request names"):
        Run(tmp_path).start(1, {"w": WEIGHT}, alter=as_torch)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_torch_model_arrives_as_tensors(tmp_path, dtype):
    torch = pytest.importorskip("torch")
    run = Run(tmp_path)
    run.start(2, {"w": torch.tensor(WEIGHT).to(getattr(torch, dtype)), "steps": torch.tensor(5)})
    assert run.widths("site-1")[1:] == [2]


def test_a_whole_torch_model_that_goes_in_pieces_arrives_as_tensors_too(tmp_path):
    run = Run(tmp_path)
    with limits(run, server=2**32, sites=100_000):
        run.start(1, {"w": pytest.importorskip("torch").tensor(WEIGHT), "steps": 5})
    assert len(run.trained) == len(NAMES)


def test_a_patch_in_an_unknown_array_library_is_refused(tmp_path):
    def alter(task):
        task["DXO"]["meta"]["secagg"]["libraries"] = b'{"w": "python"}'

    with pytest.raises(DropoutError, match=r"site-1: .*no array library that fits 'w'"):
        Run(tmp_path).start(2, {"w": WEIGHT}, alter=alter)


def remove_the_model_of_site_2(run):
    def before(site, round):
        if (site, round) == ("site-1", 1):
            (path,) = run.keys.glob("site-2-state/*.model")
            path.unlink()

    run.before = before


def test_a_site_that_lacks_its_model_gets_the_whole_and_has_not_failed(tmp_path):
    run = Run(tmp_path)
    remove_the_model_of_site_2(run)
    assert run.start(3).meta["nr_aggregated"] == 4
    assert (run.widths("site-1"), run.widths("site-2")) == ([4, 2, 2], [4, 2, 4, 2])
    assert sorted(run.trained) == [(site, round) for site in NAMES for round in range(3)]
    assert [site.failures for site in run.sites] == [0, 0, 0, 0]


def test_a_site_that_failed_is_not_sent_its_task_again_and_comes_back(tmp_path):
    def before(site, round):
        return (
            make_reply(ReturnCode.EXECUTION_EXCEPTION) if (site, round) == ("site-4", 1) else None
        )

    run = Run(tmp_path, threshold=2 / 3)
    run.before = before
    assert run.start(4).meta["nr_aggregated"] == 4
    assert run.widths("site-4") == [4, 2, 4, 2]


def test_all_get_the_whole_model_where_a_site_is_of_release_0_2(tmp_path, monkeypatch):
    monkeypatch.setattr("secagg._parties.site_steps.NEWEST", 2)
    run = Run(tmp_path)
    run.start(2, dict(sorted(MODEL.items())))
    assert run.widths("site-1") == [4, 4]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda outline: dict(reversed(outline.items())), "its model's tensors, in order"),
        (lambda outline: outline | {"note": "other"}, "not the one that the request names"),
        (lambda outline: outline | {"more": 0}, "does not list its model's tensors"),
    ],
    ids=["order", "constant", "tensor"],
)
def test_a_patch_in_another_outline_is_refused(tmp_path, change, reason):
    def alter(task):
        meta = task["DXO"]["meta"]
        if "secagg_outline" in meta:
            meta["secagg_outline"] = change(meta["secagg_outline"])

    with pytest.raises(DropoutError, match=f"site-1: .*{reason}"):
        Run(tmp_path).start(2, MODEL | {"note": "text"}, alter=alter)


class Halving(SecaggController):
    """It keeps its own meta, and so does not pass the scales on."""

    def update_model(self, model, aggr_result):
        model.params["w"] = (model.params["w"] + aggr_result.params["w"]) * np.float32(0.51)
        return model


def test_a_servers_own_step_is_never_rounded(tmp_path):
    run = Run(tmp_path)
    run.start(3, workflow=Halving)
    assert run.widths("site-1") == [4, 4, 4]
    assert [name for site, name in run.tasks if site == "site-1"].count("secagg") == 2


def test_a_jump_of_the_scales_is_in_the_controllers_log(tmp_path, caplog):
    def step(site, round, values):
        values += 1000 if round == 2 else 0.1

    run = Run(tmp_path)
    run.step = step
    run.start(3)
    (warning,) = [each for each in caplog.records if "times as large" in each.message]
    assert warning.levelname == "WARNING"
    assert "in round 2 the nodes' changes of 'w'" in warning.message


def test_the_recipe_runs_a_subclass_of_the_controller(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()
    options = {"model": [1.0], "framework": FrameworkType.NUMPY, "train_script": "train.py"}
    SecaggRecipe(controller=Halving, bits=8, min_clients=3, **options).export(str(tmp_path))
    server = json.loads((tmp_path / "fedavg/app/config/config_fed_server.json").read_text())
    assert server["workflows"][0]["path"].endswith(".Halving")
    assert server["workflows"][0]["args"]["bits"] == 8
    with pytest.raises(UsageError, match="a subclass of SecaggController"):
        SecaggRecipe(controller=Halving(), min_clients=3, **options)
