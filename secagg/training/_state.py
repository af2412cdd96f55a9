"""What a node keeps between rounds: one file per state, named by its id."""

import re
import secrets
from contextlib import suppress

import torch

from .._base.errors import StorageError
from .._base.files import PathLike, as_path, read_file, write_file
from .._codec.container import decoding, pack_file, unpack_file
from .._codec.kinds import Kind
from ._failures import PlanError
from ._tensors import Tensors, pack_tensors, unpack_tensors
from ._tensors import prefixed as prefixed
from ._tensors import under as under

# A lineage, shared by all states that descend from one first round, then a part of its own.
_STATE_ID = re.compile(r"[0-9a-f]{16}-[0-9a-f]{16}")


class StateStore:
    def __init__(self, folder: PathLike) -> None:
        self._folder = as_path(folder)
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise StorageError(f"cannot make the folder {folder}: {error.strerror}") from error

    def load(self, state_id: str | None, plan: str) -> dict[str, torch.Tensor]:
        if state_id is None:
            return {}
        path = self._folder / f"{state_id}.state"
        if not _STATE_ID.fullmatch(state_id) or not path.exists():
            raise PlanError(f"the node has no state {state_id}; send the id from its last reply")
        with decoding(str(path), StorageError):
            fields, (blob,) = unpack_file(Kind.TRAINING_STATE, read_file(path))
            owner, state = fields["plan"], unpack_tensors(blob)
        if owner != plan:
            raise PlanError(f"state {state_id} belongs to another plan; send no state id")
        return state

    def save(self, state: Tensors, plan: str, parent_id: str | None) -> str:
        """Keep the new state and its parent: the aggregator may never get this round's reply."""
        lineage = parent_id.partition("-")[0] if parent_id else secrets.token_hex(8)
        state_id = f"{lineage}-{secrets.token_hex(8)}"
        parts = pack_file(Kind.TRAINING_STATE, {"plan": plan}, pack_tensors(state))
        write_file(self._folder / f"{state_id}.state", *parts, private=True)
        for path in list(self._folder.glob(f"{lineage}-*.state")):
            if path.stem not in (state_id, parent_id):
                with suppress(OSError):
                    path.unlink()
        return state_id
