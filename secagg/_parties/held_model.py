"""The last model that a site was sent, on its disk, so that the next can come as a patch.

Nothing here is trusted by itself. The caller binds the snapshot's digest in the request that it
admits, so a site never trains on another model than the rest of its cohort. Under a handshake,
a patch that claims to be a round's sum must also pass the node's check.
"""

from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from .._base.checks import quoted
from .._base.errors import PeerError, StorageError
from .._codec.wire import DIGEST_BYTES
from .._native.base import Buffer
from .._native.vectors import STORAGE
from .._node.key_store import LacksKeysError
from .._node.node import Node, checked_sum
from .._protocol.sum_tags import has_sum_tags
from .._values.base import Snapshot
from .._values.patch import Patch
from .._values.result import Result
from .array_file import read_arrays, write_arrays
from .run_files import RunFiles
from .steps import log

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
        self._sum: Snapshot | None = None  # a model that has passed the check

    def receive(self, digest: bytes, patch: Buffer, node: Node | None = None) -> Snapshot:
        """Return the model with that digest. An empty patch says that the site holds it.

        Only the tensors that the patch changes are hashed. `node` checks a round's sum.

        Raises:
            LacksModelError: the site cannot make that model from what it holds.
            PeerError: the message is damaged, or the patch is not the sum that it claims to be.
        """
        if not patch:
            return self.load(digest)
        opened = Patch(patch)
        # The message may be a repeat, or a round may be tried again.
        is_held = self.holds(digest)
        if node is not None and opened.has_proof:
            model = self.load(digest) if is_held else self._checked(opened, node)
            if model.digest != digest:
                raise PeerError("the server's model is not the sum that its patch holds")
            return model
        if not opened.base_digest:
            model = opened.whole()
            if model.digest != digest:
                raise PeerError("the server's model is damaged: its digest does not match")
            return model
        if is_held:
            return self.load(digest)
        model = opened.applied_to(self.load(opened.base_digest))
        if model.digest != digest:
            raise LacksModelError
        return model

    def warn_if_unchecked(self, model: Snapshot, node: Node) -> None:
        """Call before `keep`. The run's first model is no sum, and so is never checked."""
        is_new = not self.holds(model.digest)
        if has_sum_tags(node.session) and is_new and model is not self._sum and self._files.exist():
            log.warning(
                "secagg: %r cannot check this round's model. The server has changed the last sum, "
                "as its optimizer would, or this site has missed a round",
                node.name,
            )

    def holds(self, digest: bytes) -> bool:
        return self._path(digest).exists()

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

    def remove(self) -> None:
        """The run has ended. The next model is a first one again, which nobody can check."""
        self._files.keep_only(())

    def _checked(self, patch: Patch, node: Node) -> Snapshot:
        """Fixed words need no base, so there the patch's own tensors stand in for its form."""
        base = self.load(patch.base_digest) if patch.base_digest else patch.whole()
        result, self._sum = checked_mean(patch, base, node)
        log_checked(node, result)
        return self._sum

    def _path(self, digest: bytes) -> Path:
        if len(digest) != DIGEST_BYTES:
            raise PeerError("the message is damaged: it does not name its model")
        return self._files.path(digest.hex())


def checked_mean(patch: Patch, base: Snapshot, node: Node) -> tuple[Result, Snapshot]:
    """Check a round's patch, and apply it. For one that needs no base, pass `patch.whole()`.

    Raises:
        LacksModelError: the site has no key to check it with.
        PeerError: the patch is damaged, or is not the sum that it claims to be.
    """
    means: dict[str, NDArray[Any]] = {}

    def keep_if_listed(name: str, mean: NDArray[Any]) -> None:
        if name in patch.listed:
            means[name] = mean.view(STORAGE[base.infos[name].dtype])

    try:
        result = checked_sum(node, patch, base, keep_if_listed)
    except LacksKeysError:  # The site sat out that handshake, or its keys have grown too old.
        raise LacksModelError from None
    except PeerError:
        patch.check_checksum()  # so that an accident on the way is not blamed on the server
        raise
    return result, patch.applied_to(base, means) if patch.base_digest else base


def log_checked(node: Node, result: Result) -> None:
    log.info(
        "secagg: %r has checked that the model is the mean of round %d over %s",
        node.name,
        result.round,
        quoted(result.nodes),
    )
