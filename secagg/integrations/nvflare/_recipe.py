"""NVFlare's FedAvg recipe, with the controller, filters and executor put in."""

import inspect
import warnings
from typing import Any

from nvflare.apis.job_def import ALL_SITES, SERVER_SITE_NAME
from nvflare.app_common.app_constant import AppConstants
from nvflare.app_common.workflows.cross_site_model_eval import CrossSiteModelEval
from nvflare.job_config.defs import FilterType
from nvflare.job_config.script_runner import FrameworkType
from nvflare.recipe.fedavg import FedAvgRecipe

from ..._base.errors import UsageError
from ._controller import SecaggController
from ._site_parts import SecaggExecutor, SecaggInputFilter, SecaggOutputFilter
from ._tasks import STEP_TASK

_TRAIN = AppConstants.TASK_TRAIN


class SecaggRecipe(FedAvgRecipe):  # type: ignore[misc]
    """Takes the arguments of NVFlare's `FedAvgRecipe` and of `SecaggController`.

    Every connected site trains in every round; `min_clients` is how many the job needs to run.

    Args:
        controller: a subclass to run in place of `SecaggController`, such as one with a server
            optimizer in its `update_model`. It must take the same arguments.

    Raises:
        UsageError: `controller` is no such subclass, or `SecaggController` refuses an option.
    """

    def __init__(
        self, *, controller: type[SecaggController] = SecaggController, **options: Any
    ) -> None:
        if not (isinstance(controller, type) and issubclass(controller, SecaggController)):
            raise UsageError("controller must be a subclass of SecaggController, not an instance")
        self._controller_class = controller
        own = inspect.signature(SecaggController).parameters.keys() & options.keys()
        self._controller_options = {name: options[name] for name in own}
        rest = {name: value for name, value in options.items() if name not in own}
        self._pt_model_locator = rest.pop("model_locator", None)
        if rest.pop("enable_tensor_disk_offload", False):
            warnings.warn(
                "enable_tensor_disk_offload has no effect under secagg, which adds each upload to "
                "the sum as it comes, and keeps none; leave it out",
                stacklevel=2,
            )
        self._masks_results = False
        # NVFlare's own model selector reads each site's metrics, so the controller takes its job.
        super().__init__(key_metric="", **rest)
        self._job.set_app_packages(["secagg"])  # sites run their own copy, not one from the job

    def enable_tensor_streaming(self, *arguments: object, **options: object) -> None:
        """Refused: a masked upload is one run of bytes, which NVFlare sends in chunks anyway."""
        raise UsageError(
            "tensor streaming needs each site's plain tensors; leave it out, since NVFlare sends "
            "large models and masked uploads in chunks by itself"
        )

    def finalize(self) -> None:
        workflows = self._job._deploy_map[SERVER_SITE_NAME].app_config.workflows
        if any(isinstance(each.controller, CrossSiteModelEval) for each in workflows):
            raise UsageError(
                "cross-site and final evaluation collect each site's own model or scores, which "
                "the sites refuse to send; leave it out, and name the scores to average in metrics="
            )
        # Added this late, it follows the user's own filters, which need the plain result.
        if not self._masks_results:
            self.add_client_output_filter(SecaggOutputFilter(), tasks=[_TRAIN])
            self._masks_results = True

    def _create_controller(
        self, persistor_id: str, model_params: object, model_aggregator: object
    ) -> SecaggController:
        return self._controller_class(
            num_rounds=self.num_rounds,
            persistor_id=persistor_id,
            model=model_params,
            save_filename=self.save_filename,
            stop_cond=self.stop_cond,
            patience=self.patience,
            memory_gc_rounds=self.server_memory_gc_rounds,
            aggregator=self.aggregator,
            aggregation_weights=self.aggregation_weights,
            exclude_vars=self.exclude_vars,
            **self._controller_options,
        )

    def _prepare_client_apps(self) -> None:
        for target, config in (self.per_site_config or {ALL_SITES: {}}).items():
            # By default a script serves every task name, but a job's filters only those they list.
            self._job.to(self._create_client_runner(config), target, tasks=[_TRAIN])
            self._job.to(SecaggExecutor(), target, tasks=[STEP_TASK])
            guard = SecaggInputFilter()
            self._job.to(guard, target, filter_type=FilterType.TASK_DATA, tasks=[_TRAIN])

    def _setup_model_and_persistor(self, job: object) -> Any:
        if self.framework != FrameworkType.PYTORCH:
            return super()._setup_model_and_persistor(job)
        from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe as TorchRecipe  # loads torch

        return TorchRecipe._setup_model_and_persistor(self, job)
