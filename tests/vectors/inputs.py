"""The parties, values and requests that the vectors start from. Each follows from a label."""

import hashlib
import math

import numpy as np
from change_model import numpy_dtype
from message_model import Party, Request, Session, Tensor, base_digest

NODE = 1  # The vectors are this node's. It adds some masks, and subtracts another.
PERIOD = 61  # A long tensor repeats so many values, so that a file can hold it.
LONG = 4096


def bytes_for(label, size):
    return hashlib.shake_256(f"secagg test vectors: {label}".encode()).digest(size)


def party(name):
    return Party(name, bytes_for(f"{name} signs", 32), bytes_for(f"{name} exchanges", 32))


HUB, STRANGER = party("hub"), party("stranger")
NAMES = ["north", "süd", "east", "west", *(f"site-{number}" for number in range(4, 10))]


def session_of(label, nodes, version=1, **options):
    roster = tuple(map(party, NAMES[:nodes]))
    return Session(version, bytes_for(f"{label} session", 16), HUB, roster, **options)


def floats(label, shape, dtype="float32", scale=1.0):
    """From -scale to scale."""
    count = math.prod(shape) if math.prod(shape) <= LONG else PERIOD
    numbers = np.frombuffer(bytes_for(label, 8 * count), "<i8") * (scale / 2**63)
    return np.resize(numbers, shape).astype(numpy_dtype(dtype))


def moved(label, array, scale):
    change = floats(label, array.shape, "float64", scale)
    return (array.astype(np.float64) + change).astype(array.dtype)


def declared(model, **options):
    """`options` has a dict by tensor name for any field of a `Tensor`."""
    tensors = []
    for name, array in model.items():
        fields = {field: each[name] for field, each in options.items() if name in each}
        tensors.append(Tensor(name, array.dtype.name, array.shape, **fields))
    return tuple(tensors)


def request_for(session, version, round, tensors, base=None, cohort=None, **options):
    if base is not None:
        options["base_digest"] = base_digest(base, version)
    cohort = cohort or tuple(range(len(session.nodes)))
    salt = bytes_for(f"salt {session.id.hex()} {round}", 32)
    return Request(session, version, round, salt, cohort, tensors, **options)


class Draws:
    """One message's random bytes. `made` has those that were asked for, by name."""

    def __init__(self, label):
        self._label, self.made = label, {}

    def __call__(self, name, size):
        return self.made.setdefault(name, bytes_for(f"{self._label} {name}", size))
