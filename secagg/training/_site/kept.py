"""What a node keeps of a round until it ends, so that any process can answer a later message."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch

from ... import Node
from ..._base.errors import StorageError
from ..._base.files import read_file, write_file
from ..._codec.container import decoding, pack_file, unpack_file
from ..._codec.kinds import Kind
from ..._parties.run_files import RunFiles, run_of
from ..._torch.tensors import Tensors, pack_tensors, unpack_tensors
from .._failures import OneRefusalError
from .._wire.packing import Packing

_REQUEST_ID = re.compile(r"[0-9a-f]{64}")
_PLAIN_RUN = "0" * 32
_TENSORS = ("values", "model", "aux")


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
    `frozen` names the small tensors that the plan does not train.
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


class KeptStore:
    """One run's kept updates, in one file for each request. A node with no party has one run."""

    def __init__(self, folder: Path, party: Node | None) -> None:
        self._files = RunFiles(folder, _PLAIN_RUN if party is None else run_of(party), ".kept")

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
        blobs = map(pack_tensors, (changed, kept.model, kept.aux))
        write_file(
            self._files.path(request_id),
            *pack_file(Kind.KEPT_UPDATE, fields, *blobs),
            private=True,
            overwrite=True,
        )

    def load(self, request_id: str) -> Kept:
        if (path := self._find(request_id)) is None:
            raise OneRefusalError(
                "the node keeps no update from that request: it did not train under it, has no "
                "sums=, or has gone on to another request"
            )
        with decoding(str(path), StorageError):
            fields, blobs = unpack_file(Kind.KEPT_UPDATE, read_file(path))
            changed, model, aux = map(unpack_tensors, blobs)
            fields["packing"] = Packing(**fields["packing"])
            fields["metrics"] = {name: float(each) for name, each in fields["metrics"].items()}
            return Kept(**fields, values=model | changed, model=model, aux=aux)

    def clear(self) -> None:
        self._files.keep_only(())
        for path in list(self._files.folder.glob("*.kept")):
            if _REQUEST_ID.fullmatch(path.stem):
                with suppress(OSError):
                    path.unlink()

    def _find(self, request_id: str) -> Path | None:
        if not _REQUEST_ID.fullmatch(request_id):  # The server's text never becomes a path.
            return None
        # Release 0.2 named the file after the request alone.
        paths = (self._files.path(request_id), self._files.folder / f"{request_id}.kept")
        return next((path for path in paths if path.exists()), None)
