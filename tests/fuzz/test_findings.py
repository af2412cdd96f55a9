"""What the targets `handshakes` and `proofs` have found."""

import sqlite3
from contextlib import closing

import numpy as np
import pytest
from blake3 import blake3
from parties import Parties

from secagg import PeerError, StorageError, drive


def test_a_proof_cannot_claim_aux_vars_that_its_round_lacks(tmp_path):
    """The claim would change no value, but a changed patch must never pass."""
    parties, values = Parties(tmp_path, handshake=True).shake_hands(), np.ones(2)
    collector = parties.hub.open_round(1, like=values)
    drive(collector, parties.exchange(collector, dict.fromkeys("abc", values)))
    body = bytearray(collector.patch()[:-32])
    # After the request come the list of nodes, in 5 bytes, and the flag of the second sum.
    body[body.index(collector.request) + len(collector.request) + 6] ^= 1
    with pytest.raises(PeerError, match="claims aux vars"):
        parties.node("a").verify(body + blake3(bytes(body)).digest(), base=values)


@pytest.mark.parametrize("damage", ["private = substr(private, 2)", "members = x'09'"])
def test_a_short_private_half_or_a_member_beyond_the_roster_is_a_damaged_file(tmp_path, damage):
    parties = Parties(tmp_path, handshake=True)
    parties.node("a").answer(parties.hub.handshake().pending_messages()["a"])
    with closing(sqlite3.connect(parties.paths["a"], isolation_level=None)) as database:
        database.execute(f"UPDATE handshakes SET {damage}")
    with pytest.raises(StorageError, match="damaged"):
        parties.node("a")
