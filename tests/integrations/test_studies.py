"""The example study through each adapter's own classes, in one process."""

import threading
from functools import partial

import pytest

pytest.importorskip("torch")

from integrations import example_study

from secagg import DropoutError


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone") / "study"
    return example_study.model_in_one_process(example_study.load("study"), folder, 1)


@pytest.fixture
def flower(flower_process, tmp_path):
    pytest.importorskip("flwr")
    from flwr.app import Context, RecordDict
    from integrations.flower_grid import LocalGrid

    study, app = example_study.load("study"), example_study.load("on_flower")
    study.set_up(tmp_path)
    grid = LocalGrid(tmp_path)
    grid.app = app.client
    grid.contexts = {
        node: Context(1, node, {"secagg": str(tmp_path / f"{name}.json")}, RecordDict(), {})
        for node, name in enumerate(study.SITES, 101)
    }
    run = Context(1, 0, {}, RecordDict(), {"folder": str(tmp_path), "rounds": 1})
    return grid, lambda: app.server(grid, run)


def test_flower_gives_the_model_of_one_process(flower, tmp_path, expected):
    _, run = flower
    run()
    example_study.assert_same_model(tmp_path / "flower-run/last.safetensors", expected)


def test_a_flower_site_that_cannot_open_keeps_the_cause_to_itself(flower, tmp_path):
    grid, run = flower
    for name in ("north", "south"):
        (tmp_path / f"{name}.key").unlink()
    with pytest.raises(DropoutError, match="see its own log"):
        run()
    assert str(tmp_path).encode() not in grid.wire


@pytest.mark.usefixtures("flower_process")
def test_flower_starts_without_a_site_that_stays_away(tmp_path, caplog):
    pytest.importorskip("flwr")
    from integrations.flower_grid import LocalGrid

    from secagg.integrations.flower.study import GridSites

    study, grid = example_study.load("study"), LocalGrid(tmp_path)
    study.set_up(tmp_path)
    del grid.contexts[4]
    sites = GridSites(grid, **study.keys(tmp_path), wait=0)
    assert "starting with 3 of 4 sites" in caplog.text
    assert not list(sites.exchange({4: b"hello"}))


@pytest.fixture
def handshake():
    return True


@pytest.fixture
def nvflare(tmp_path, handshake):
    pytest.importorskip("nvflare")
    from integrations.nvflare_federation import Federation

    study = example_study.load("study")
    study.TERMS["handshake"] = handshake
    return Federation(tmp_path, study.set_up, names=study.SITES)


@pytest.mark.parametrize(("given", "handshake"), [("terms", True), ("roster", False)])
def test_nvflare_gives_the_model_of_one_process(nvflare, expected, given):
    study, job = example_study.load("study"), example_study.load("on_nvflare")
    job.run_study = lambda sites, out: study.run_study(sites, out, 1)
    if given == "terms":
        hub = job.Hub(terms=study.TERMS_FILE)
    else:  # A roster holds no options, so the experiment has to repeat those of the terms.
        hub = job.Hub(roster=[f"{name}.pub" for name in study.SITES])
        del study.TERMS["handshake"]  # Only the terms themselves can ask for one.
        study.Experiment = partial(study.Experiment, **study.TERMS)
    nvflare.executor = job.Clinic()
    nvflare.control(hub)
    example_study.assert_same_model(nvflare.keys / "run/last.safetensors", expected)


def test_aborting_an_nvflare_job_aborts_the_sites_task(nvflare):
    from nvflare.apis.signal import Signal
    from nvflare.app_common.abstract.fl_model import FLModel
    from nvflare.app_common.utils.fl_model_utils import FLModelUtils

    from secagg.integrations._study import study_parcel
    from secagg.integrations.nvflare.study import StudyExecutor

    signal, aborted = Signal(), threading.Event()

    class Waiting(StudyExecutor):
        abort = aborted.set

        def open_site(self, config, fl_ctx):
            return self

        def handle(self, message):
            signal.trigger(True)
            return b"aborted" if aborted.wait(60) else b"finished"

    task = FLModelUtils.to_shareable(FLModel(params={}, meta={"secagg": study_parcel(b"train")}))
    reply = Waiting().execute("secagg", task, nvflare.contexts["north"].new_context(), signal)
    assert reply["DXO"]["data"]["secagg"]["message"] == b"aborted"
