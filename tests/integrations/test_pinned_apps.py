"""The ready-made apps of a pinned study, through each runtime's own classes, in one process."""

import pytest

pytest.importorskip("torch")

from integrations.pinned_runs import agree_on_a_plan, assert_sites_hold_the_last_model

from secagg import DropoutError, UsageError
from secagg._parties.steps import END_SECONDS

NAMES = ["north", "south", "east"]


def set_up(folder):
    folder.mkdir(exist_ok=True)
    configs = [folder / f"{name}.json" for name in NAMES]
    agree_on_a_plan(folder, configs)
    return configs


@pytest.fixture
def grid(flower_process, tmp_path):
    """`run(**config)` runs the ServerApp. `waits` has each exchange's timeout."""
    pytest.importorskip("flwr")
    from flwr.app import Context, RecordDict
    from integrations.flower_grid import LocalGrid

    from secagg.integrations.flower import pinned

    class PinnedGrid(LocalGrid):
        def send_and_receive(self, messages, *, timeout=None):
            self.waits.append(timeout)
            if len(self.waits) == self.stop_at:
                raise KeyboardInterrupt
            return super().send_and_receive(messages)

        def run(self, **config):
            files = {"terms": "study.terms", "identity": "server.key", "out": "run"}
            paths = {name: str(tmp_path / file) for name, file in files.items()}
            pinned.server(self, Context(1, 0, {}, RecordDict(), paths | config))

    grid = PinnedGrid(tmp_path)
    grid.app, grid.configs, grid.waits, grid.stop_at = pinned.client, set_up(tmp_path), [], None
    grid.contexts = {
        # A site must take neither of these from the run's configuration.
        node: Context(1, node, {"secagg": str(config)}, RecordDict(), {"secagg-device": "nowhere"})
        for node, config in enumerate(grid.configs, 101)
    }
    return grid


def test_a_flower_run_that_was_stopped_goes_on_in_the_next(grid, tmp_path, caplog):
    grid.stop_at = 10  # the training of round 2
    with pytest.raises(KeyboardInterrupt):
        grid.run()
    assert "secagg: round 1 of 2 is done" in caplog.text
    caplog.clear()
    grid.run()
    assert "round 1 of 2 is done" not in caplog.text
    assert "secagg: round 2 of 2 is done, by 3 of 3 sites" in caplog.text
    assert_sites_hold_the_last_model(grid.configs, tmp_path / "study.terms", tmp_path / "run")


def test_flower_waits_only_briefly_for_the_replies_to_the_end(grid):
    grid.run(timeout=900)
    assert set(grid.waits[:-1]) == {900}
    assert grid.waits[-1] == END_SECONDS


def test_a_supernode_names_its_device_and_keeps_a_mistake_to_itself(grid, caplog):
    grid.contexts[101].node_config["secagg-device"] = "abacus"
    with pytest.raises(DropoutError):
        grid.run()
    assert "abacus" in caplog.text
    assert b"abacus" not in grid.wire


@pytest.mark.parametrize("out", ["", "run", 3])
def test_flower_refuses_an_out_folder_that_a_later_run_might_not_find(grid, out):
    with pytest.raises(UsageError, match="needs out='/an/absolute/path'"):
        grid.run(out=out)
    assert grid.waits == []


@pytest.fixture
def nvflare(tmp_path):
    pytest.importorskip("nvflare")
    from integrations.nvflare_federation import Federation

    from secagg.integrations.nvflare.pinned import PinnedController, PinnedExecutor

    federation = Federation(tmp_path, set_up, names=NAMES)
    federation.executor = PinnedExecutor()
    return federation, PinnedController(terms="study.terms", out="models", timeout=900)


def test_nvflare_waits_only_briefly_for_the_replies_to_the_end(nvflare):
    federation, controller = nvflare
    (federation.keys / "device").write_text("cpu\n")
    federation.control(controller)
    assert set(federation.timeouts[:-3]) == {900}
    assert federation.timeouts[-3:] == [END_SECONDS] * 3
    terms, run = federation.keys / "study.terms", federation.keys / "models"
    assert_sites_hold_the_last_model(federation.sites, terms, run)


def test_an_nvflare_site_names_its_device_and_keeps_a_mistake_to_itself(nvflare):
    federation, controller = nvflare
    (federation.keys / "device").write_text("abacus\n")
    with pytest.raises(DropoutError) as raised:
        federation.control(controller)
    assert "abacus" in (federation.keys / "north-state/site.log").read_text()
    assert "abacus" not in str(raised.value)


def test_a_recipe_writes_the_controllers_arguments_into_a_job_without_code(nvflare, tmp_path):
    from secagg.integrations.nvflare.study import StudyRecipe

    federation, controller = nvflare
    StudyRecipe(controller, federation.executor, min_clients=3).export(str(tmp_path / "jobs"))
    config = (tmp_path / "jobs/study/app/config/config_fed_server.json").read_text()
    assert '"terms": "study.terms"' in config
    assert '"out": "models"' in config
    assert not list((tmp_path / "jobs").rglob("*.py"))
