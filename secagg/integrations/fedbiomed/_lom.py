"""Fed-BioMed's LOM: 64-bit words under ChaCha20 masks."""

import secrets
from array import array

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms

from ..._base.openssl import needing
from ..._native.fedbiomed import CHACHA_NONCE_BYTES, add_masks
from ..._native.vectors import SEED_BYTES, Mask
from ._guards import CrypterPeerError, CrypterUsageError, check_vectors, checked, note_masks
from ._levels import Levels, checked_weight


class SecaggLomCrypter:
    """Stands in for `fedbiomed.common.secagg.SecaggLomCrypter`. All nodes take the same nonce."""

    def __init__(self, nonce: str | None = None) -> None:
        if not isinstance(nonce, str | None):
            raise CrypterUsageError(f"the nonce must be text, not {type(nonce).__name__}")
        self._nonce = (
            nonce.encode().zfill(CHACHA_NONCE_BYTES)[:CHACHA_NONCE_BYTES]
            if nonce
            else secrets.token_bytes(CHACHA_NONCE_BYTES)
        )

    def encrypt(
        self,
        current_round: int,
        node_id: str,
        params: list[float],
        pairwise_secrets: dict[str, bytes],
        node_ids: list[str],
        clipping_range: int | None = None,
        weight: int | None = None,
        target_range: int | None = None,
    ) -> list[int]:
        """Quantize, weight and mask `params`."""
        current_round, weight = checked(current_round, "current_round", 0), checked_weight(weight)
        peers = _peers(node_id, node_ids, pairwise_secrets)
        masks = [
            Mask(_seed(pairwise_secrets[peer], self._nonce, current_round), subtract=peer > node_id)
            for peer in peers
        ]
        words = Levels(clipping_range, target_range).quantize(params, current_round)
        room = 63 - (len(node_ids) - 1).bit_length()
        if int(words.max(initial=0)) * weight >> room:
            raise CrypterUsageError(
                f"with {len(node_ids)} nodes a weighted value must fit in {room} bits; lower the "
                "weight or target_range"
            )
        words *= np.uint64(weight)
        note_masks((mask.seed + bytes([mask.subtract]) for mask in masks), current_round)
        add_masks(words.data, masks, self._nonce, current_round)
        masked: list[int] = words.tolist()
        return masked

    def aggregate(
        self,
        params: list[list[int]],
        total_sample_size: int,
        clipping_range: int | None = None,
        target_range: int | None = None,
    ) -> list[float]:
        """Return the weighted mean of every node's vector."""
        check_vectors(params)
        total_weight = checked(total_sample_size, "total_sample_size", 1)
        sums = np.zeros(len(params[0]), np.uint64)
        for position, vector in enumerate(params):
            try:
                sums += np.frombuffer(array("Q", vector), np.uint64)
            except (TypeError, OverflowError):
                raise CrypterPeerError(f"params[{position}] is not all 64-bit words") from None
        return Levels(clipping_range, target_range).mean(sums, total_weight, len(params))


def _seed(secret: bytes, nonce: bytes, current_round: int) -> bytes:
    with needing("ChaCha20"):
        encryptor = Cipher(algorithms.ChaCha20(secret, nonce), None).encryptor()
    return encryptor.update(current_round.to_bytes(16, "big")).ljust(SEED_BYTES, b"\0")


def _peers(node_id: str, node_ids: list[str], pairwise_secrets: dict[str, bytes]) -> list[str]:
    if not (isinstance(node_ids, list | tuple) and all(isinstance(n, str) for n in node_ids)):
        raise CrypterUsageError("node_ids must be a list of the nodes' ids")
    peers = [peer for peer in node_ids if peer != node_id]
    if not peers or not isinstance(node_id, str):
        raise CrypterUsageError("masking needs this node's id, and at least one other in node_ids")
    for peer in peers:
        secret = pairwise_secrets.get(peer) if isinstance(pairwise_secrets, dict) else None
        if not isinstance(secret, bytes | bytearray) or len(secret) != SEED_BYTES:
            raise CrypterUsageError(f"pairwise_secrets needs {SEED_BYTES} bytes for node {peer!r}")
    return peers
