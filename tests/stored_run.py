"""The run with a handshake in fixtures/v3: what went into it, and access to its files.

The roster is a to e. "b" takes no part in the handshake, and "c" drops out of the round, so no
position is the same as a place among the members or the survivors. Identities are those of v1.
"""

import gzip
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parent / "fixtures" / "v3" / "run"
ROSTER, MEMBERS, SURVIVORS = "abcde", "acde", "ade"
# Each step's ask and reply. Only the open ask differs from node to node.
STEPS = (("offer-ask", "offer"), ("seal-ask", "seal-reply"), ("open-ask", "open-reply"))
WEIGHTS = {"a": 1, "d": 2, "e": 4}
# "outgrown" is far over its range, and "new" has none, so those two are summed again.
SCALES = {"known": 8.0, "outgrown": 2.0**-10, "frozen": 1.0, "exp_avg_sq": 8.0}
KEY_DAYS = 1e6  # The nodes' rules keep their keys that long, so that the files do not age.


def base():
    ramp = np.arange(257, dtype=np.float32) / 256
    known = np.arange(1025, dtype=np.float32) / -1024  # more than one block of the tag's hash
    return {
        "known": known,
        "outgrown": ramp - 1,
        "new": ramp - 2,
        "frozen": ramp - 3,
        "exp_avg_sq": ramp,
        "small": np.float32([0.5, -3]),
        "steps": np.array(7),
        "tied": known,
    }


def update(name):
    """The second moment falls to zero, and rounding takes some of its mean below that."""
    weight, start = WEIGHTS[name], base()
    scaled = {key: values * np.float32(1 + weight / 8) for key, values in start.items()}
    return scaled | {
        "frozen": start["frozen"],
        "exp_avg_sq": np.zeros(257, np.float32),
        "steps": np.array(7 * weight),
    }


def aux(name):
    return {"loss": float(WEIGHTS[name])}


def read(name):
    return (FOLDER / name).read_bytes()


def ask_for(name, kind):
    return read(f"{name}.{kind}" if kind == "open-ask" else kind)


def node_file(name, stage, folder):
    """Unpack a node's file as it was when it had "offered", "sealed" or "signed"."""
    path = folder / f"{name}.{stage}.node"
    path.write_bytes(gzip.decompress(read(f"{path.name}.gz")))
    return path
