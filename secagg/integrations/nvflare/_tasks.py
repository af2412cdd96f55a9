"""What the controller and the sites' parts agree on."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nvflare.apis.dxo import from_shareable
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import Shareable
from nvflare.app_common.utils.fl_model_utils import FLModelUtils

from ..._base.errors import PeerError, UsageError
from ..._codec.parcel import to_json
from ..._parties.steps import KEY, Shown
from ..._values import tensors, tree
from ..._values.base import Base

STEP_TASK = "secagg"  # every step but training
EXPLAIN = b"explain"  # the step that asks a site why one of our filters refused
OUTLINE = "secagg_outline"  # in the meta of a task whose params come as a patch


def own_folder(fl_ctx: FLContext) -> Path:
    """Return `local/secagg` in this party's workspace, which no job brings with it."""
    return Path(fl_ctx.get_engine().get_workspace().get_site_config_dir()) / KEY


def shown_by(task_name: str, shareable: Shareable) -> Shown:
    """Return all that a Client API script gets from a task, for the round's digest."""
    model = FLModelUtils.from_shareable(shareable)
    rounds = [model.start_round, model.current_round, model.total_rounds]
    meta = {name: value for name, value in model.meta.items() if name not in (KEY, OUTLINE)}
    outline, params = (
        [task_name, str(model.params_type), rounds, model.metrics, meta],
        params_of(shareable),
    )
    try:
        unordered = {"outline": to_json(outline), "params": params}
        # The model's own digest leaves out the order, the array library, and any constants.
        is_torch = {
            name: tensors.describe(name, leaf).library.startswith("torch")
            for name, leaf in tree.flatten(params)[0].items()
        }
        constants = tree.model_digest(outline_of(params))
        in_order = json.dumps([outline, is_torch, constants.hex()]).encode()
    except (TypeError, ValueError) as error:
        raise UsageError(f"a model's meta and metrics must be fit for JSON: {error}") from error
    return Shown(in_order=in_order, unordered=unordered)


def params_of(shareable: Shareable) -> dict[str, Any]:
    return FLModelUtils.from_shareable(shareable).params or {}


def outline_of(params: Mapping[str, Any]) -> Any:
    """The same containers with a 0 for each tensor, so that NVFlare carries them as it would."""
    return tree.rebuild(tree.flatten(params)[1], lambda name: 0)


def libraries_of(params: Mapping[str, Any]) -> dict[str, str]:
    """Each tensor's array library, which no patch holds. The sender's devices are left out."""
    libraries = {}
    for name, leaf in tree.flatten(params, by_field=True)[0].items():
        library = tensors.describe(name, leaf).library
        libraries[name] = "torch:cpu" if library.startswith("torch") else library
    return libraries


def put_model(
    shareable: Shareable, outline: object, libraries: Mapping[str, str], model: Base
) -> None:
    """Make the task's params a copy of `model`, in the containers of `outline`.

    No digest covers which tensors share memory, so none of them do.
    """

    def own_copy(name: str) -> Any:
        info = model.infos[name]
        if not tensors.can_restore(libraries.get(name, ""), info.shape):
            raise PeerError(f"the task is damaged: it names no array library that fits {name!r}")
        return tensors.restore(model.array(name).copy(), info.dtype, libraries[name])

    names, containers = tree.flatten(outline, by_field=True)
    if list(names) != list(model.infos):
        raise PeerError("the task is damaged: it does not list its model's tensors, in order")
    task = from_shareable(shareable)
    task.data = tree.rebuild(containers, own_copy)
    task.update_shareable(shareable)


def sort_keys(shareable: Shareable) -> None:
    """Put the task's tensors, and every mapping in its meta, in the order of their keys."""
    task = from_shareable(shareable)
    task.data, task.meta = _sorted(task.data), _sorted(task.meta)
    task.update_shareable(shareable)


def _sorted(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _sorted(value[key]) for key in sorted(value, key=str)}
    return [_sorted(each) for each in value] if isinstance(value, list) else value
