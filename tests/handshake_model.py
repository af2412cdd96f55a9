"""The handshake, from docs/reference/format-handshake.md. It shares no code with secagg.

HPKE is written out here, so that the page's account of it is tested and not only its name.
"""

import hashlib
import hmac
import struct

from cryptography.hazmat.primitives.asymmetric.mlkem import MLKEM768PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from message_model import pieces, prefix, u32
from vectors.recorded_hpke import encrypt

HPKE_SUITE = b"HPKE" + struct.pack(">HHH", 0x647A, 0x0001, 0x0002)
HYBRID_LABEL = b"\\.//^\\"


def extract(salt, secret):
    return hmac.digest(salt, secret, "sha256")


def expand(key, info, size=32):
    return hmac.digest(key, info + b"\1", "sha256")[:size]


def hkdf(secret, salt, info):
    return expand(extract(salt, secret), info)


def positions(a, b):
    return struct.pack("<II", a, b)


def transcript(offers):
    return hashlib.sha256(b"secagg transcript" + offers).digest()


def pair_secret(transcript, a, b, drawn_by_a, drawn_by_b, static):
    return hkdf(drawn_by_a + drawn_by_b + static, transcript, b"secagg pair" + positions(a, b))


def group_key(transcript, contributions):
    return hkdf(b"".join(contributions), transcript, b"secagg group key")


def key_check(transcript, group_key):
    return hkdf(group_key, transcript, b"secagg group key check")


def round_key(secret, digest, label, a, b):
    return hkdf(secret, digest, label + positions(a, b))


def tag_key(group_key, digest):
    return hkdf(group_key, digest, b"secagg sum tag")


def private_keys(private):
    lattice = MLKEM768PrivateKey.from_seed_bytes(private[:64])
    return lattice, X25519PrivateKey.from_private_bytes(private[64:])


def public_half(private):
    return b"".join(key.public_key().public_bytes_raw() for key in private_keys(private))


def decrypt(private, ciphertext, info):
    lattice, curve = private_keys(private)
    encapsulated, ephemeral, sealed = ciphertext[:1088], ciphertext[1088:1120], ciphertext[1120:]
    both = lattice.decapsulate(encapsulated)
    both += curve.exchange(X25519PublicKey.from_public_bytes(ephemeral))
    own = curve.public_key().public_bytes_raw()
    shared = hashlib.sha3_256(both + ephemeral + own + HYBRID_LABEL).digest()

    # The key schedule of RFC 9180, section 5.1, in the base mode.
    label = b"HPKE-v1" + HPKE_SUITE
    context = b"\0" + extract(b"", label + b"psk_id_hash")
    context += extract(b"", label + b"info_hash" + info)
    secret = extract(shared, label + b"secret")
    key = expand(secret, struct.pack(">H", 32) + label + b"key" + context)
    nonce = expand(secret, struct.pack(">H", 12) + label + b"base_nonce" + context, 12)
    return AESGCM(key).decrypt(nonce, sealed, None)


class Handshake:
    """All members' messages and secrets. `draws[member]` gives random bytes by name and size."""

    def __init__(self, session, id, draws):
        self.session, self.id, self.members = session, id, list(draws)
        self.private, self.contributions, self.drawn = {}, {}, {}
        for node, draw in draws.items():
            self.private[node] = draw("private_half", 96)
            self.contributions[node] = draw("contribution", 32)
            secrets = pieces(draw("secrets", 32 * len(draws)), 32)
            self.drawn[node] = dict(zip(self.members, secrets, strict=True))
        self.offers = {node: self.message(18, node, self.public(node)) for node in self.members}
        self.transcript = transcript(b"".join(self.offers.values()))
        self.group_key = group_key(self.transcript, self.contributions.values())

    def others(self, node):
        return [member for member in self.members if member != node]

    def public(self, node):
        return public_half(self.private[node])

    def message(self, kind, sender, content):
        start = prefix(kind, 3) + self.session.digest + self.id + u32(sender)
        return self.session.party(sender).signed(start + content)

    def info(self, a, b):
        return prefix(23, 3) + self.transcript + positions(a, b)

    def ciphertext(self, a, b):
        content = self.contributions[a] + self.drawn[a][b]
        return encrypt(self.public(b), content, self.info(a, b))

    def sealed(self, a, b, ciphertext=None):
        ciphertext = ciphertext or self.ciphertext(a, b)
        return ciphertext + self.session.nodes[a].sign(self.info(a, b) + ciphertext)

    def pair_secret(self, one, other):
        a, b = sorted((one, other))
        static = self.session.nodes[a].static_secret(self.session.nodes[b])
        return pair_secret(self.transcript, a, b, self.drawn[a][b], self.drawn[b][a], static)
