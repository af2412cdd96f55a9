"""How a study's next model follows from a round's own patch. Server and site both do it here.

That patch holds the round's tensors, which are the model's as its `Packing` arranged them. So it is
applied to the packed model that the round started from, and the mean is then unpacked.
"""

import re
from dataclasses import dataclass

from ..._base.checks import instance, text
from ..._base.errors import PeerError, UsageError
from ..._torch.tensors import layout_mismatch, views_of
from ..._values.base import Snapshot
from ..._values.patch import Patch
from .packing import Packing

_DIGEST = re.compile(r"[0-9a-f]{64}")


@dataclass(frozen=True)
class SumOrigin:
    """The digest of the model that a round started from, and the packing of that round."""

    model_digest: str
    packing: Packing

    def __post_init__(self) -> None:
        check_model_digest(self.model_digest)
        instance("packing", self.packing, Packing)

    def base(self, patch: Patch, start: Snapshot) -> Snapshot:
        """What the patch applies to. Fixed words need no base, and are the mean by themselves.

        Raises:
            PeerError: the patch is not of the tensors that `start` is packed into.
        """
        model = views_of(start)
        if not self.packing.fits(model):
            raise PeerError("the patch's packing names tensors that the model lacks")
        packed = self.packing.pack(model, model)
        if patch.base_digest:
            return start.base_for(packed)
        mean = patch.whole()
        if mismatch := layout_mismatch(views_of(mean), packed):
            raise PeerError(f"the patch is no mean of this model: {mismatch}")
        return mean

    def model(self, mean: Snapshot, start: Snapshot) -> Snapshot:
        """Unpack the patched base. What has not changed keeps its memory and its digest."""
        return start.base_for(self.packing.unpack_shared(views_of(mean), views_of(start)))


def check_model_digest(digest: object) -> None:
    if not _DIGEST.fullmatch(text("model_digest", digest)):
        raise UsageError("model_digest must be 64 hexadecimal digits")
