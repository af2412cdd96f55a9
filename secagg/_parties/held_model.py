"""The last model that a site was sent, on its disk, so that the next can come as a patch.

Nothing here is trusted by itself. The caller binds the snapshot's digest in the request that it
admits, so a site never trains on another model than the rest of its cohort.
"""

from pathlib import Path

from .._base.errors import PeerError, StorageError
from .._codec.wire import DIGEST_BYTES
from .._native.base import Buffer
from .._values.base import Snapshot
from .._values.patch import Patch
from .array_file import read_arrays, write_arrays
from .run_files import RunFiles

LACKS_MODEL = "the site lacks the model that this message builds on; send it the whole model"


class LacksModelError(PeerError):
    """No failure: the site has read no row and spent nothing, and takes the same request again."""

    def __init__(self) -> None:
        super().__init__(LACKS_MODEL)


class HeldModel:
    """One run's model, in a file that is named after its digest."""

    def __init__(self, folder: Path, run: str) -> None:
        self._files = RunFiles(folder, run, ".model")
        self._on_disk: Snapshot | None = None

    def receive(self, digest: bytes, patch: Buffer) -> Snapshot:
        """Return the model with that digest. An empty patch says that the site holds it.

        Only the tensors that the patch changes are hashed.

        Raises:
            LacksModelError: the site cannot make that model from what it holds.
            PeerError: the message is damaged.
        """
        if not patch:
            return self.load(digest)
        opened = Patch(patch)
        if not opened.base_digest:
            model = opened.whole()
            if model.digest != digest:
                raise PeerError("the server's model is damaged: its digest does not match")
            return model
        if self._path(digest).exists():  # The message is a repeat, or a round is tried again.
            return self.load(digest)
        model = opened.applied_to(self.load(opened.base_digest))
        if model.digest != digest:
            raise LacksModelError
        return model

    def load(self, digest: bytes) -> Snapshot:
        """Raises `LacksModelError` if the file is gone or damaged."""
        try:
            model = read_arrays(self._path(digest))[0]
        except StorageError:
            raise LacksModelError from None
        if model.digest != digest:
            raise LacksModelError
        self._on_disk = model
        return model

    def base_of_update(self, digest: bytes) -> Snapshot:
        """As `load`, for a sum that follows an upload. No model can be sent along with that."""
        try:
            return self.load(digest)
        except LacksModelError:
            raise PeerError(
                "the site has lost its copy of this round's model since it trained; go on to a "
                "new round"
            ) from None

    def keep(self, model: Snapshot) -> None:
        """Store it in place of the last one. Call this only once its request has been admitted."""
        if model is not self._on_disk:
            write_arrays(self._path(model.digest), model, {})
        self._files.keep_only([model.digest.hex()])

    def _path(self, digest: bytes) -> Path:
        if len(digest) != DIGEST_BYTES:
            raise PeerError("the message is damaged: it does not name its model")
        return self._files.path(digest.hex())
