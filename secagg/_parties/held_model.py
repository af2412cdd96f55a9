"""The last model that a site was sent, on its disk, so that the next can come as a patch.

Nothing here is trusted by itself. The caller binds the snapshot's digest in the request that it
admits, so a site never trains on another model than the rest of its cohort. Under a handshake,
a patch that claims to be a round's sum must also pass the node's check.
"""

from pathlib import Path

from .._base.errors import PeerError, StorageError
from .._codec.wire import DIGEST_BYTES
from .._native.base import Buffer
from .._node.node import Node
from .._protocol.sum_tags import has_sum_tags
from .._values.base import Snapshot
from .._values.patch import Patch
from .array_file import read_arrays, write_arrays
from .checked_mean import CheckedMean, checked_mean, report_model
from .run_files import RunFiles
from .steps import LacksModelError


class HeldModel:
    """One run's model, in a file that is named after its digest."""

    is_checked = False  # whether the caller has checked the model before the request arrives

    def __init__(self, folder: Path, run: str) -> None:
        self._files = RunFiles(folder, run, ".model")
        self._on_disk: Snapshot | None = None
        self._checked: CheckedMean | None = None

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
            model = self.load(digest) if is_held else self._check(opened, node)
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

    def report(self, model: Snapshot, node: Node, checked: CheckedMean | None = None) -> None:
        """Tell the operator whether a new model was checked. Call it before `keep`.

        `checked` is for a caller that has checked the model without `receive`.
        """
        if has_sum_tags(node.session) and not self._holds_as_it_is(model):
            report_model(node, model, checked or self._checked)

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
        self._files.keep_only(())

    def _check(self, patch: Patch, node: Node) -> Snapshot:
        if patch.base_digest:
            base = self.load(patch.base_digest)
        else:  # Fixed words need no base, but the server must not choose the model's form.
            base = patch.whole()
            if _form_of(base) != _form_of(self._load_whichever_is_held()):
                raise PeerError("the patch's tensors are not those of the site's model, in order")
        self._checked = checked_mean(patch, base, node)
        return self._checked.model

    def _load_whichever_is_held(self) -> Snapshot:
        if not (digests := self._files.request_ids()):
            raise LacksModelError
        return self.load(bytes.fromhex(digests[0]))

    def _holds_as_it_is(self, model: Snapshot) -> bool:
        """A digest ignores the order of tensors, and some code takes them by position."""
        if model is self._on_disk:
            return True
        try:
            stored = read_arrays(self._path(model.digest))[0]
        except StorageError:
            return False
        return _form_of(stored) == _form_of(model)

    def _path(self, digest: bytes) -> Path:
        if len(digest) != DIGEST_BYTES:
            raise PeerError("the message is damaged: it does not name its model")
        return self._files.path(digest.hex())


class CheckedModel(HeldModel):
    """Stands in for the file at a site of a pinned study, whose state holds the model."""

    is_checked = True

    def __init__(self, model: Snapshot) -> None:
        self._model = model

    def receive(self, digest: bytes, patch: Buffer, node: Node | None = None) -> Snapshot:
        return self.load(digest)

    def load(self, digest: bytes) -> Snapshot:
        if digest != self._model.digest:
            raise LacksModelError
        return self._model

    def keep(self, model: Snapshot) -> None:
        """It is stored already."""


def _form_of(model: Snapshot) -> list[object]:
    """The tensors' names, dtypes, shapes and ties, in order."""
    return [(name, info[:2], model.first_names[name]) for name, info in model.infos.items()]
