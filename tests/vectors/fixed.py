"""Requests of version 1, fixed words, and the faults that any request can have."""

import struct
from dataclasses import replace

import numpy as np
from change_model import numpy_dtype
from message_model import DTYPES, FLOATS, bitmap, blob, model_digest
from round_model import Round
from word_model import Update

from .inputs import HUB, STRANGER, declared, floats, request_for, session_of
from .vector_file import VectorFile


def every_dtype():
    values = {dtype: floats(dtype, (2,), dtype, scale=100) for dtype in FLOATS}
    values["bool"] = np.array([True, False])
    for dtype in DTYPES[5:]:
        values[dtype] = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], numpy_dtype(dtype))
    # Times a weight of 3, these are halfway between two words.
    values["ties"] = np.float64([[1, 3], [-1, -3]]) * 2.0**-65
    return values | {"empty": np.zeros((0, 3), np.float32), "aux/loss": np.array(0.25)}


def fixed_words():
    session = session_of("fixed", 4)
    file = VectorFile("Rounds of version 1, in fixed words under LOM.", session)
    small = file.model("small", {"w": np.float32([1.5, -0.25, 3])})
    request = request_for(session, 1, 1, declared(small), cohort=(0, 1, 2))
    bad_requests(file, request, small)
    bad_updates(file, request, small)
    file.upload("the least upload", Round(request), Update(small, 10))
    again, reason = (
        replace(request, salt=bytes(32)),
        "The node has sent one for this round and tag.",
    )
    file.bad_update("a second upload", reason, again, Update(small, 10))

    values = file.model("every dtype", every_dtype())
    tensors = declared(values, weighted={"aux/loss": False})
    request = request_for(session, 1, 1, tensors, tag="more", model_digest=model_digest(small))
    file.upload("every dtype, a tag and a model", Round(request), Update(values, 3), model=small)

    long = {
        "clipped": floats("clipped", (4097,), scale=0.5),
        "halves": floats("halves", (33, 1000), "float16"),
        "counts": floats("counts", (4097,), "int16", scale=30_000),
        "bias": floats("bias", (2,)),
    }
    request = request_for(session, 1, 2, declared(long, clip={"clipped": 0.5}), max_weight=1000)
    file.upload("each width, and two chunks", Round(request), Update(file.model("long", long), 700))
    return file


def bad_requests(file, request, small):
    def changed(**fields):
        return replace(request, **fields).message

    bad, body, (tensor,) = file.bad_request, request.body, request.tensors
    bad("a forged request", "The aggregator has not signed it.", STRANGER.signed(body))
    other = session_of("another", 4)
    bad("a request for another session", "The session digest differs.", changed(session=other))
    bad("a request of version 4", "The version is unknown.", HUB.signed(b"SECAGG\4" + body[7:]))
    bad("a request with a spare byte", "A byte is left over.", HUB.signed(body + b"\0"))
    bad("a request that is cut short", "Its last field lacks a byte.", HUB.signed(body[:-1]))
    cohort = bitmap(request.cohort)
    padded = HUB.signed(body.replace(blob(cohort), blob(cohort + b"\0")))
    bad("a padded cohort", "The last byte of a bitmap is zero.", padded)
    bad("a cohort of two", "It is under min_nodes.", changed(cohort=(0, 1)))
    bad("a cohort without the node", "The node is not in it.", changed(cohort=(0, 2, 3)))
    bad("a cohort beyond the roster", "There is no position 4.", changed(cohort=(0, 1, 4)))
    bad("round 2^63", "The number is over the limit.", changed(round=2**63))
    bad("a tag with a line break", "A tag must be printable.", changed(tag="a\nb"))
    bad("a max_weight of 2^62", "Three such weights pass 2^63 - 1.", changed(max_weight=2**62))
    bad("a tensor twice", "Two tensors share a name.", changed(tensors=(tensor, tensor)))
    finer = HUB.signed(body[:-11] + struct.pack("<BBBd", 1, 128, 65, 0))
    bad("65 fraction bits", "The encoding rule gives 64.", finer)
    bound = changed(model_digest=model_digest({"w": -small["w"]}))
    bad("another model", "The model digest is not that of the node's model.", bound, model=small)


def bad_updates(file, request, small):
    def bad(name, reason, request, values, weight=1):
        file.bad_update(name, reason, request, Update(file.model(name, {"w": values}), weight))

    bad("a NaN", "A value is not finite.", request, np.float32([1, np.nan, 3]))
    reason = "Three words of 2^126 do not fit in 128 bits."
    bad("a value too large", reason, request, np.float32([1, 2**61, 3]), weight=2)
    limited = replace(request, max_weight=100)
    file.bad_update("a weight of 101", "It is over max_weight.", limited, Update(small, 101))
    values = floats("over the clip", (4097,), scale=0.6)
    clipped = replace(limited, tensors=declared({"w": values}, clip={"w": 0.5}))
    bad("a value over the clip", "Nothing is clipped silently.", clipped, values)
