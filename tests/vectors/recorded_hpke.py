"""HPKE's ciphertexts for the vectors, made by `cryptography`.

It draws its own randomness, so each is made once and kept in recorded_hpke.json. The vectors then
come out the same every time. To drop those that are no longer used, empty that file to `{}`.
"""

import json
from pathlib import Path

from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.mlkem import MLKEM768PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PublicKey
from message_model import sha256

RECORD = Path(__file__).with_suffix(".json")
SUITE = hpke.Suite(hpke.KEM.MLKEM768_X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)


def encrypt(public, content, info):
    recorded, name = json.loads(RECORD.read_bytes()), sha256(public + content + info).hex()
    if name not in recorded:
        key = hpke.MLKEM768X25519PublicKey(
            MLKEM768PublicKey.from_public_bytes(public[:1184]),
            X25519PublicKey.from_public_bytes(public[1184:]),
        )
        recorded[name] = SUITE.encrypt(content, key, info=info).hex()
        RECORD.write_text(json.dumps(recorded, indent=1) + "\n")
    return bytes.fromhex(recorded[name])
