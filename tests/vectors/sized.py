"""Sized words in requests of version 2 and 3, and the second sum."""

import math
from dataclasses import replace

import numpy as np
import round_model
from round_model import SECOND_ASK, Round, SecondSum
from word_model import Update

from .inputs import NODE, Draws, declared, floats, moved, request_for, session_of
from .vector_file import VectorFile


def others_uploads(round, updates):
    """Those of all nodes but the file's own. `updates` are by position."""
    return {
        node: round.upload(node, update, Draws(f"{round.request.digest.hex()} {node}"), {})
        for node, update in updates.items()
        if node != NODE
    }


def with_second_sum(file, name, round, update, before=None):
    """Add an upload, and the second sum that follows if all nodes have the same update."""
    cohort, own = round.request.cohort, file.upload(name, round, update)
    first = round_model.added([own] * len(cohort))
    second = round_model.second_sum_after(round.request, cohort, first[0])
    if before:
        before(second, first)
    file.second_sum(f"{name}: the second sum", round, second, first, update, own.sizes)
    return second, first


def sized_words():
    session = session_of("sized", 3)
    file = VectorFile("Sized rounds of version 2 and 3 under LOM, and second sums.", session)
    base = file.model("base", {"weight": floats("weight", (3, 87)), "bias": floats("bias", (3,))})
    values = file.model("update", {name: moved(f"{name} moves", base[name], 0.01) for name in base})
    tensors = declared(base, range={"weight": 8.0})
    request = request_for(session, 2, 1, tensors, base, bits=16)
    bad_requests(file, request, base)
    bad_updates(file, session)
    file.upload("a float32 tensor and a small one", Round(request), Update(values, 120, base))
    every_kind_of_tensor(file, session)
    version_3(file, session)

    values = file.model("alone", {"w": floats("alone", (257,), "float64")})
    request = request_for(session, 2, 4, declared(values, range={"w": 100.0}), bits=32)
    file.upload("32 bits, and no base", Round(request), Update(values, 9))

    base = file.model("long base", {"frozen": floats("frozen", (65_537,))})
    request = request_for(session, 2, 5, declared(base), base, bits=16)
    file.upload("a frozen base of two chunks", Round(request), Update(base, 9, base))
    return file


def every_kind_of_tensor(file, session):
    base = {
        "half": floats("half", (257,), "float16"),
        "brain": floats("brain", (257,), "bfloat16", scale=4),
        "outgrown": floats("outgrown", (257,), "float16"),
        "new": floats("new", (257,), "float16"),
        "levels": floats("levels", (257,), "int8", scale=100),
        "small half": np.float16([1, 1.5, 0, -np.inf, 0.001]),
        "small double": np.float64([2.0**-30, 0.7, np.nan, -(2.0**-67)]),
        "small brain": floats("small brain", (3,), "bfloat16"),
        "steps": np.array(7, np.int64),
        "new levels": floats("new levels", (257,), "int8", scale=100),
    }
    values = {name: moved(f"{name} moves", base[name], 0.01) for name in list(base)[:4]}
    values["half"][::2] = base["half"][::2]
    values |= {
        "levels": base["levels"] // 2,
        "small half": np.float16([1, 1.501, 0, -np.inf, 0.0011]),
        "small double": np.float64([2.0**40, 0.1, np.nan, 2.0**-13 + 2.0**-65]),
        "small brain": moved("small brain moves", base["small brain"], 0.1),
        "steps": np.array(12, np.int64),
        "tied": values["half"],
        "aux/loss": np.array(0.3),
        "new levels": base["new levels"] // 3,
        "aux/spread": floats("spread", (257,)),
    }
    base["tied"] = base["half"]
    ranges = {"half": 2.0, "brain": 6.0, "outgrown": 0.01, "levels": 20_000.0}
    ranges["aux/spread"] = 30.0
    unweighted = {"aux/loss": False, "aux/spread": False}
    tensors = declared(values, range=ranges, tie={"tied": 1}, weighted=unweighted)
    update = Update(file.model("mixed update", values), 33, file.model("mixed base", base))
    round = Round(request_for(session, 2, 2, tensors, base, bits=16))

    def before(second, first):
        bad_second_sums(file, round, second, first, update)

    second, first = with_second_sum(file, "every kind of tensor", round, update, before)
    assert list(second.ranges) == [2, 3, 5]
    wider = second._replace(ranges={2: 100.0})
    ask = round.ask(SECOND_ASK, NODE, round.second_ask(wider, first))
    file.bad_ask("another second sum", "The node has answered one for this request.", ask, update)


def version_3(file, session):
    base = {
        "master": floats("master", (257,), "bfloat16"),
        "stale": floats("stale", (258,), "float16"),
        "running_mean": floats("running_mean", (257,), "float16"),
        "new mean": floats("new mean", (257,)),
    }
    values = {name: moved(f"{name} moves", base[name], 0.01) for name in base}
    values["master"] = moved("master moves", base["master"].astype(np.float32), 0.01)
    ranges = {"master": 0.5, "stale": 100.0, "running_mean": 0.001}
    tensors = declared(base, range=ranges, exact={"running_mean": True, "new mean": True})
    update = Update(file.model("wider update", values), 5, file.model("16-bit base", base))
    round = Round(request_for(session, 3, 3, tensors, base, bits=8))
    second, _ = with_second_sum(file, "version 3, in 8 bits", round, update)
    assert list(second.ranges) == [1, 3]


def bad_requests(file, request, base):
    def bad(name, reason, base=base, **fields):
        file.bad_request(name, reason, replace(request, **fields).message, base=base)

    weight, bias = request.tensors
    bad("words of 12 bits", "They must have 8, 16 or 32.", bits=12)
    bad("a slack under LOM", "The session's scheme has none.", slack=1)
    for name, range_ in {"2^-257": 2.0**-257, "NaN": math.nan}.items():
        reason = "A range is 0, or from 2^-256 to 2^250."
        bad(f"a range of {name}", reason, tensors=(weight._replace(range=range_), bias))
    bad("another base", "The base digest is not that of the node's base.", base_digest=bytes(32))
    bad("a shape unlike the base's", "They differ.", tensors=(weight, bias._replace(shape=(1, 3))))
    bad("a tie to another shape", "The shapes differ.", tensors=(weight, bias._replace(tie=1)))

    twins = file.model("unequal twins", {"a": np.float32([1, 2]), "b": np.float32([1, 3])})
    tied = request_for(request.session, 3, 1, declared(twins, tie={"b": 1}), twins, bits=16)
    reason = "The two differ in the base."
    file.bad_request("a tie that the base lacks", reason, tied.message, base=twins)
    tied = request_for(request.session, 3, 1, declared(twins, tie={"a": 2}), bits=16)
    file.bad_request("a tie to a later tensor", "Its first must come before it.", tied.message)
    named = replace(tied, tensors=declared(twins), transcript=bytes(32))
    file.bad_request("a needless transcript", "The session has no handshake.", named.message)


def bad_updates(file, session):
    def bad(name, reason, values, exact=False):
        model = file.model(name, {"w": values})
        tensors = declared(model, range={"w": 1.0}, exact={"w": exact})
        file.bad_update(
            name, reason, request_for(session, 3, 1, tensors, bits=16), Update(model, 2)
        )

    bad("an infinite change", "A change is not finite.", np.full(4097, np.inf, np.float16))
    bad("a size over 2^230", "The weight times the change is over that.", np.full(4097, 2.0**230))
    bad("a small tensor's NaN", "A change is not finite.", np.float32([np.nan]))
    bad("a small tensor's large change", "Its word is 2^125, and s is 4.", np.float32([2**60]))
    reason = "The weight times the change is over 2^61 / 4."
    bad("an exact tensor's large change", reason, np.full(4097, 2**59, np.float32), exact=True)


def bad_second_sums(file, round, second, first, update):
    def bad(name, reason, asked, round=round):
        file.bad_ask(
            name, reason, round.ask(SECOND_ASK, NODE, round.second_ask(asked, first)), update
        )

    counted = second.counted
    bad("a second sum of two", "All three nodes must count.", second._replace(counted=(0, 1)))
    bad("a second sum of nothing", "It lists no tensor.", SecondSum(counted, {}))
    bad("a second sum out of order", "Indices must rise.", SecondSum(counted, {3: 1.0, 2: 1.0}))
    bad("a second sum without a range", "A range is 0.", SecondSum(counted, {2: 0.0}))
    other = Round(replace(round.request, round=99))
    bad("a second sum for no upload", "The node sent none for this request.", second, other)
