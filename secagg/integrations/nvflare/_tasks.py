"""What the controller and the sites' parts agree on."""

from pathlib import Path

from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import Shareable
from nvflare.app_common.utils.fl_model_utils import FLModelUtils

from ..._base.errors import UsageError
from ..._codec.parcel import to_json
from .._steps import KEY

STEP_TASK = "secagg"  # every step but training
# A filter that refuses can send only a code, so the server asks for the reason in a step.
EXPLAIN = b"explain"


def own_folder(fl_ctx: FLContext) -> Path:
    """Return `local/secagg` in this party's workspace, which no job brings with it."""
    return Path(fl_ctx.get_engine().get_workspace().get_site_config_dir()) / KEY


def task_of(task_name: str, shareable: Shareable) -> dict[str, object]:
    """Return all that a Client API script gets from a task, for the round's digest."""
    model = FLModelUtils.from_shareable(shareable)
    rounds = [model.start_round, model.current_round, model.total_rounds]
    meta = {name: value for name, value in model.meta.items() if name != KEY}
    try:
        outline = to_json([task_name, str(model.params_type), rounds, model.metrics, meta])
    except (TypeError, ValueError) as error:
        raise UsageError(f"a model's meta and metrics must be fit for JSON: {error}") from error
    return {"outline": outline, "params": model.params or {}}
