"""The masks of Fed-BioMed's LOM."""

from collections.abc import Sequence

from .base import check, lib, options, pointer
from .vectors import Mask, mask_array

CHACHA_NONCE_BYTES: int = lib.SECAGG_FEDBIOMED_NONCE_BYTES


def add_masks(words: memoryview, masks: Sequence[Mask], nonce: bytes, round: int) -> None:
    count = words.nbytes // 8
    output, start = pointer(words, 8 * count), pointer(nonce, CHACHA_NONCE_BYTES)
    with mask_array(masks) as seeds:
        check(lib.secagg_fedbiomed_mask(options(), output, count, seeds, len(seeds), start, round))
