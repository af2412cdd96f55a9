"""What a node keeps of a round until it ends, so that any process can answer a later message."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from ..._base.errors import StorageError
from ..._base.files import read_file
from ..._codec.container import decoding, unpack_file
from ..._codec.kinds import TELLING_BYTES, Kind, claimed_kind
from ..._node.node import Node
from ..._parties.array_file import read_arrays, write_arrays
from ..._parties.held_model import HeldModel
from ..._parties.run_files import KEPT, REQUEST_ID, RunFiles, erase_updates, run_of
from ..._torch.tensors import Tensors, on_cpu, prefixed, under, unpack_tensors, views_of
from ..._values.base import Snapshot
from .._failures import OneRefusalError
from .._wire.packing import Packing

_TENSORS = ("values", "model", "aux", "held")


@dataclass(frozen=True, repr=False, eq=False)
class NodeUpdate:
    """What a later sum's function sees on one node. Only the sum of its results leaves the nodes.

    `parameters` is the model that the node trained from `previous`, on `samples` rows. `received`
    holds the tensors sent with the sum, and `metrics` the node's own scores of this round, such
    as "local/accuracy".
    """

    node: str
    parameters: Tensors
    previous: Tensors
    samples: int
    received: Tensors
    metrics: Mapping[str, float] = field(default_factory=dict)


NodeFunction = Callable[[NodeUpdate], Tensors]


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Kept:
    """The `values` that a node worked out for one request, and the `model` that it had received.

    `plan` is empty unless the request trained. `is_private` says that DP-SGD made the values.
    `frozen` names the small tensors that the plan does not train. If the node holds the
    model anyway, `held` is that copy, and the file only names it.
    """

    round: int
    values: Tensors
    model: Tensors
    packing: Packing
    is_uploaded: bool = True
    aux: Tensors = field(default_factory=dict)
    plan: str = ""
    samples: int = 0
    metrics: Mapping[str, float] = field(default_factory=dict)
    is_private: bool = False
    frozen: Sequence[str] = ()
    held: Snapshot | None = None


def run_name(party: Node | None) -> str:
    """A node with no party has one run."""
    return "0" * 32 if party is None else run_of(party)


class KeptStore:
    """One run's kept updates, in one file for each request."""

    def __init__(self, folder: Path, run: str, held: HeldModel | None) -> None:
        self._held, self._run = held, run
        self._files = RunFiles(folder, run, KEPT)

    def save(self, request_id: str, kept: Kept) -> None:
        fields = {name: each for name, each in vars(kept).items() if name not in _TENSORS}
        fields["packing"] = asdict(kept.packing)
        fields["metrics"] = {name: repr(float(each)) for name, each in kept.metrics.items()}
        # Frozen tensors are stored once. NaN differs from itself, and is merely stored twice.
        changed = {
            name: each
            for name, each in kept.values.items()
            if name not in kept.model or not torch.equal(each, kept.model[name])
        }
        stored = prefixed("values/", changed) | prefixed("aux/", kept.aux)
        if kept.held is None:
            stored |= prefixed("model/", kept.model)
        else:
            fields["model_digest"] = kept.held.digest.hex()
        write_arrays(self._files.path(request_id), on_cpu(stored), fields)

    def load(self, request_id: str) -> Kept:
        if (path := self._find(request_id)) is None:
            raise OneRefusalError(
                "the node keeps no update from that request: it did not train under it, has no "
                "sums=, or has gone on to another request"
            )
        with decoding(str(path), StorageError):
            fields, changed, model, aux = _read(path)
            if "model_digest" in fields and self._held is not None:
                fields["held"] = self._held.base_of_update(
                    bytes.fromhex(fields.pop("model_digest"))
                )
                model = views_of(fields["held"])
            fields["packing"] = Packing(**fields["packing"])
            fields["metrics"] = {name: float(each) for name, each in fields["metrics"].items()}
            return Kept(**fields, values={**model, **changed}, model=model, aux=aux)

    def clear(self) -> None:
        erase_updates(self._files.folder, self._run)

    def _find(self, request_id: str) -> Path | None:
        if not REQUEST_ID.fullmatch(request_id):  # The server's text never becomes a path.
            return None
        # Release 0.2 named the file after the request alone.
        paths = (self._files.path(request_id), self._files.folder / f"{request_id}{KEPT}")
        return next((path for path in paths if path.exists()), None)


def _read(path: Path) -> tuple[dict[str, Any], Tensors, Tensors, Tensors]:
    """The fields, the values that differ from the model, the model, and the aux vars."""
    with path.open("rb") as file:
        kind = claimed_kind(file.read(TELLING_BYTES))
    if kind is Kind.KEPT_UPDATE:  # Release 0.2 wrote it.
        fields, blobs = unpack_file(Kind.KEPT_UPDATE, read_file(path))
        changed, model, aux = map(unpack_tensors, blobs)
        return fields, changed, model, aux
    arrays, fields = read_arrays(path)
    stored = views_of(arrays)
    return fields, under("values/", stored), under("model/", stored), under("aux/", stored)
