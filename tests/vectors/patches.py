"""Patches without a proof, which a node applies on trust."""

import math

import numpy as np
import patch_model
from message_model import base_digest
from patch_model import CHANGE, MEAN, TIED, VALUES, Entry
from word_model import Words

from .inputs import declared, floats
from .vector_file import VectorFile


def patches():
    file = VectorFile("Patches in each form, without a proof.")
    base = {
        "half": np.float16([1, -0.0, np.inf, 65_000, 0.1]),
        "brain": floats("brain", (3,), "bfloat16"),
        "variance": np.float32([0.001, 0.5]),
        "double": np.float64([0.1, 2.0**60]),
        "mean": np.zeros(3),
        "short mean": np.zeros(2, np.float32),
        "counts": np.zeros(4, np.int32),
        "values": np.zeros(2, np.int16),
        "tied": np.zeros(5, np.float16),
        "unlisted": np.float32([4, 5]),
    }
    tensors, digest = {tensor.name: tensor for tensor in declared(base)}, base_digest(base, 3)
    file.model("base", base)

    def entry(name, form, width, numbers, **fields):
        return Entry(tensors[name], form, Words(name, width, numbers), **fields)

    entries = [
        entry("half", CHANGE, 2, [-3, 0, 5, 30_000, 1], factor=0.07),
        entry("brain", CHANGE, 1, [127, -128, 1], factor=0.003),
        entry("variance", CHANGE, 4, [-2, -2], factor=0.001, non_negative=True),
        entry("double", CHANGE, 16, [2**70 + 1, -(2**100)], factor=2.0**-64 / 31),
        entry("mean", MEAN, 16, [3**60, -(7**30), 2**53 + 1], fraction_bits=64, divisor=31),
        entry("short mean", MEAN, 4, [2**31 - 1, -1000], fraction_bits=20, divisor=7),
        entry("counts", MEAN, 8, [1, 3, -5, 8], divisor=2),
        entry("values", VALUES, 2, [-7, 300]),
        Entry(tensors["tied"], TIED, tied_to="half"),
    ]
    patch, result = patch_model.patch(digest, entries), patch_model.applied(entries, base)
    inputs = {"patch": patch, "base": base, "intermediate": {"base_digest": digest}}
    file.step("each form", "apply", **inputs, result=file.model("patched", result))

    def bad(name, reason, patch):
        file.step(name, "apply", patch=patch, base=base, refused=reason)

    def listing(*entries):
        return patch_model.patch(digest, entries)

    half, tied = entries[0], entries[-1]
    bad("a damaged patch", "The checksum does not match.", listing(half)[:-32] + bytes(32))
    spare = patch_model.with_checksum(listing(half)[:-32] + b"\0")
    bad("a patch with a spare byte", "A byte is left over.", spare)
    bad("a patch for another base", "The digest differs.", patch_model.patch(bytes(32), [half]))
    bad("a tensor listed twice", "No tensor is listed twice.", listing(half, half))
    bad("a tie to no listed tensor", "Its first must come before it.", listing(tied, half))
    bad("an infinite factor", "It must be finite.", listing(half._replace(factor=math.inf)))
    bad(
        "a divisor of 0",
        "It must be positive.",
        listing(entry("counts", MEAN, 8, [0] * 4, divisor=0)),
    )
    beyond = entry("counts", MEAN, 8, [0, 0, 0, 2**31])
    bad("a mean beyond its dtype", "2^31 is no int32.", listing(beyond))
    return file
