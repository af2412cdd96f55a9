"""Four sites and a controller, on NVFlare's own classes, in one process."""

import copy
import json
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
from integrations.sites import NAMES, assert_is_weighted_mean, make_sites
from nvflare.apis.event_type import EventType
from nvflare.apis.filter import Filter
from nvflare.apis.fl_constant import FilterKey, FLContextKey, ReservedKey, ReservedTopic, ReturnCode
from nvflare.apis.fl_context import FLContextManager
from nvflare.apis.shareable import make_reply
from nvflare.apis.signal import Signal
from nvflare.apis.utils.decomposers import flare_decomposers
from nvflare.apis.utils.task_utils import apply_filters
from nvflare.apis.workspace import Workspace
from nvflare.app_common.abstract.fl_model import FLModel, ParamsType
from nvflare.app_common.decomposers import numpy_decomposers
from nvflare.app_common.utils.fl_model_utils import FLModelUtils
from nvflare.fuel.f3.comm_config import CommConfigurator
from nvflare.fuel.utils import fobs
from nvflare.private.fed.app.fl_conf import create_privacy_manager
from nvflare.private.privacy_manager import Scope

from secagg import PeerError, UsageError
from secagg.integrations.nvflare import (
    SecaggController,
    SecaggExecutor,
    SecaggInputFilter,
    SecaggOutputFilter,
)

PARTS = "secagg.integrations.nvflare"
MODEL = {"w": np.linspace(-1, 1, 40, dtype=np.float32), "steps": np.array(5)}
WEIGHTS = dict(zip(NAMES, [10, 20, 30, 45], strict=True))
RUNNER = SimpleNamespace(parent_target="server", task_check_timeout=5)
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
    assert not any("secagg" in key for key in FLModelUtils.from_shareable(task).meta)
    meta = {"NUM_STEPS_CURRENT_ROUND": WEIGHTS[site], "note": "private"}
    metrics = {"accuracy": 1 / WEIGHTS[site], "private": 0.5}
    return FLModelUtils.to_shareable(FLModel(params_type, update(site), metrics=metrics, meta=meta))


def serialised(shareable):
    flare_decomposers.register()
    numpy_decomposers.register()
    if "torch" in sys.modules:
        from nvflare.app_opt.pt.decomposers import TensorDecomposer

        fobs.register(TensorDecomposer)
    return fobs.dumps(shareable)


class Federation:
    """Runs a task on a site as NVFlare's runner does: site's filters, job's filters, executor."""

    def __init__(self, root, make=lambda folder: make_sites(folder, threshold="2/3"), names=NAMES):
        for name in ("startup", "local"):
            (root / name).mkdir()
        self.keys = root / "local/secagg"
        self.names, self.sites = names, make(self.keys)
        (root / "local/privacy.json").write_text(json.dumps(PRIVACY))
        workspace = Workspace(str(root), "site")
        self.scope = create_privacy_manager(workspace, names_only=False).default_scope
        engine = SimpleNamespace(get_workspace=lambda: workspace, send_aux_request=self.check_task)
        self.contexts = {name: FLContextManager(engine, name, "job") for name in [*names, "server"]}
        self.script, self.job_filters, self.replies, self.tasks = script, True, [], []
        self.server_filter, self.executor = None, SecaggExecutor()
        self.downloads = {name: [] for name in names}  # the size of each task
        self.timeouts = []  # of each task
        self.dead = set()  # the sites that NVFlare has found dead
        self.given_up = set()  # the sites whose task has ended on the server before they ask

    def check_task(self, *, targets, topic, request, fl_ctx, **unused):
        assert (topic, request.get_header(ReservedKey.TASK_ID)) == (ReservedTopic.TASK_CHECK, "id")
        is_gone = fl_ctx.get_identity_name() in self.given_up
        return {targets[0]: make_reply(ReturnCode.TASK_UNKNOWN if is_gone else ReturnCode.OK)}

    def leave_server(self, controller, task_name, task):
        context = self.contexts["server"].new_context()
        if self.server_filter and task_name == "train":
            task = self.server_filter.process(task, context)
        context.set_prop(FLContextKey.TASK_NAME, task_name, private=True, sticky=False)
        context.set_prop(FLContextKey.TASK_DATA, copy.deepcopy(task), private=True, sticky=False)
        controller.handle_event(EventType.AFTER_TASK_DATA_FILTER, context)
        return task

    def run(self, site, task_name, task):
        context = self.contexts[site].new_context()
        context.set_prop(FLContextKey.TASK_NAME, task_name, private=True, sticky=False)
        context.set_prop(FLContextKey.SCOPE_OBJECT, self.scope, private=True, sticky=False)
        context.set_prop(FLContextKey.TASK_ID, "id", private=True, sticky=False)
        context.set_prop(FLContextKey.RUNNER, RUNNER, private=True, sticky=False)

        def filtered(chain, direction, part: Filter, data):
            job = {f"train{FilterKey.DELIMITER}{direction}": [part]} if self.job_filters else {}
            return apply_filters(chain, data, context, job, task_name, direction)

        task = filtered(Scope.TASK_DATA_FILTERS_NAME, FilterKey.IN, SecaggInputFilter(), task)
        if task_name == "secagg" and self.job_filters:
            reply = self.executor.execute(task_name, task, context, Signal())
        else:
            reply = self.script(site, task)
        reply = filtered(Scope.TASK_RESULT_FILTERS_NAME, FilterKey.OUT, SecaggOutputFilter(), reply)
        self.replies.append(reply)
        return reply

    def train(self, alter=lambda task: None, workflow=SecaggController, **options):
        """Run the workflow, and return the last model that it saved."""
        controller = workflow(**{"num_rounds": 1, "model": dict(MODEL)} | options)
        saved = []
        controller.save_model = lambda model: saved.append(copy.deepcopy(model))
        self.control(controller, alter)
        return saved[-1]

    def control(self, controller, alter=lambda task: None):
        """Run a controller, with calls in place of NVFlare's task queue."""
        controller.fl_ctx = self.contexts["server"].new_context()
        controller.abort_signal = Signal()

        def broadcast(*, task_name, data, targets, callback, timeout, **unused):
            assert targets
            assert isinstance(timeout, int)
            self.timeouts.append(timeout)
            for site in targets:
                task = copy.deepcopy(FLModelUtils.to_shareable(data))
                sent = serialised(self.leave_server(controller, task_name, task))
                self.downloads[site].append(len(sent))
                task = fobs.loads(sent)
                self.tasks.append((site, task_name))
                if task_name == "train":
                    alter(task)
                try:
                    result = self.run(site, task_name, task)
                except PeerError:
                    result = make_reply(ReturnCode.TASK_DATA_FILTER_ERROR)
                except UsageError:
                    result = make_reply(ReturnCode.TASK_RESULT_FILTER_ERROR)
                except TimeoutError:  # A test's way to lose a reply.
                    continue
                if controller._accept_train_result(site, result, controller.fl_ctx):
                    reply = FLModelUtils.from_shareable(result)
                    reply.meta["client_name"] = site
                    callback(reply)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                "nvflare.app_common.workflows.base_model_controller"
                ".BaseModelController.broadcast_model",
                staticmethod(broadcast),
            )
            clients = [SimpleNamespace(name=name) for name in self.names]
            controller.engine = SimpleNamespace(get_clients=lambda: clients, get_cell=lambda: None)
            controller.get_client_disconnect_time = lambda name: 1.0 if name in self.dead else None
            controller.get_num_standing_tasks = lambda: 0
            controller.fire_event = lambda *event, **details: None
            controller.run()


@contextmanager
def limits(federation, *, server, sites):
    """Give each side its own streaming_max_blob_size, and check every message against it."""
    run = federation.run

    def run_at_site(*task):
        with pytest.MonkeyPatch.context() as at_site:
            at_site.setattr(CommConfigurator, "get_streaming_max_blob_size", lambda self: sites)
            return run(*task)

    federation.run = run_at_site
    with pytest.MonkeyPatch.context() as at_server:
        at_server.setattr(CommConfigurator, "get_streaming_max_blob_size", lambda self: server)
        yield
    assert max(len(serialised(reply)) for reply in federation.replies) <= server
    assert max(max(sizes) for sizes in federation.downloads.values()) <= sites


def assert_mean_of(sites, params):
    assert_is_weighted_mean(params, [update(s) for s in sites], [WEIGHTS[s] for s in sites])
