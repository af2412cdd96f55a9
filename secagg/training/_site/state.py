"""What a node keeps between rounds: one file per state, named by its id."""

import re
import secrets
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch

from ..._base.errors import StorageError
from ..._base.files import read_file, write_file
from ..._codec.container import decoding, pack_file, unpack_file
from ..._codec.kinds import Kind
from ..._codec.wire import sha256
from ..._torch.tensors import Tensors, pack_tensors, unpack_tensors
from .._failures import PlanError

# A lineage, shared by all states that descend from one first round, then a part of its own.
_OWN_ID = re.compile(r"[0-9a-f]{16}-[0-9a-f]{16}")
# Under rules that part is the id of the request that made the state, so a group has one id.
_COMMON_ID = re.compile(r"[0-9a-f]{16}-[0-9a-f]{64}")


def is_common(state_id: object) -> bool:
    return isinstance(state_id, str) and bool(_COMMON_ID.fullmatch(state_id))


def common_id(parent_id: str | None, request_id: str) -> str:
    """What every node with rules calls the state that it makes under that request."""
    return f"{(parent_id or request_id)[:16]}-{request_id}"


class StateStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def load(self, state_id: str | None, plan: str) -> dict[str, torch.Tensor]:
        if state_id is None:
            return {}
        is_id = _OWN_ID.fullmatch(state_id) or is_common(state_id)
        if not is_id or not (path := self._folder / f"{state_id}.state").exists():
            raise PlanError(
                f"the node has no state {state_id}; send the id from its last reply. If its state "
                "folder was lost, the study must start afresh"
            )
        owner, state = _read(path)
        if owner != plan:
            raise PlanError(f"state {state_id} belongs to another plan; send no state id")
        return state

    def all(self) -> Iterator[tuple[str, dict[str, torch.Tensor]]]:
        """Each state, of any plan, with its lineage."""
        for path in sorted(self._folder.glob("*.state")):
            yield path.stem.partition("-")[0], _read(path)[1]

    def new_id(self, parent_id: str | None, request_id: str | None) -> str:
        """Given `request_id`, every node that trains under that request gets the same id."""
        if request_id is not None:
            return common_id(parent_id, request_id)
        return f"{(parent_id or secrets.token_hex(8))[:16]}-{secrets.token_hex(8)}"

    def save(self, state_id: str, state: Tensors, plan: str) -> None:
        """A file of that id is from a try at the same request that sent nothing."""
        parts = pack_file(Kind.TRAINING_STATE, {"plan": plan}, pack_tensors(state))
        write_file(self._folder / f"{state_id}.state", *parts, private=True, overwrite=True)

    def drop_others(self, state_id: str, parent_id: str | None) -> None:
        """Keep a new state and its parent: the aggregator may never get this round's reply."""
        lineage = state_id.partition("-")[0]
        for path in list(self._folder.glob(f"{lineage}-*.state")):
            if path.stem not in (state_id, parent_id):
                with suppress(OSError):
                    path.unlink()

    def keep_counts(self, plan: str, counts: Tensors) -> None:
        """Apart from the states, as the server chooses among those, and may name none."""
        parts = pack_file(Kind.TRAINING_STATE, {"plan": plan}, pack_tensors(counts))
        write_file(self._counts_path(plan), *parts, private=True, overwrite=True)

    def counts(self, plan: str) -> Tensors | None:
        path = self._counts_path(plan)
        return _read(path)[1] if path.exists() else None

    def _counts_path(self, plan: str) -> Path:
        return self._folder / f"{sha256(plan.encode()).hex()}.counts"


def _read(path: Path) -> tuple[str, dict[str, torch.Tensor]]:
    with decoding(str(path), StorageError):
        fields, (blob,) = unpack_file(Kind.TRAINING_STATE, read_file(path))
        return fields["plan"], unpack_tensors(blob)
