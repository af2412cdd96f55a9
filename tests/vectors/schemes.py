"""Uploads under Joye-Libert and under lattice masks."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from round_model import Round, slack_of
from word_model import Update

from .inputs import declared, floats, request_for, session_of
from .sized import with_second_sum
from .vector_file import VectorFile

# RSA-2048, the default. It follows a session's prefix, id and scheme, and its own length.
_STORED_SESSION = Path(__file__).parent.parent / "fixtures/v1/jl/session"
MODULUS = int.from_bytes(_STORED_SESSION.read_bytes()[8 + 16 + 1 + 4 :][:256], "little")


def sized_values():
    return {
        "known": floats("known", (257,)),
        "outgrown": floats("outgrown", (257,)),
        "bias": floats("bias", (3,)),
    }


def joye_libert():
    session = session_of("joye-libert", 3, scheme="jl", modulus=MODULUS)
    file = VectorFile("Fixed and sized rounds under Joye-Libert.", session)
    small = file.model("small", {"w": floats("w", (16,)), "steps": np.array(7, np.int64)})
    file.upload(
        "fixed words", Round(request_for(session, 1, 1, declared(small))), Update(small, 10)
    )

    values = file.model("sized", sized_values())
    tensors = declared(values, range={"known": 50.0, "outgrown": 1.0})
    round = Round(request_for(session, 2, 2, tensors, bits=8))
    with_second_sum(file, "sized words, some of them random", round, Update(values, 10))

    long = file.model("long", {"w": floats("long", (4097,)), "bias": values["bias"]})
    round = Round(request_for(session, 1, 3, declared(long)))
    file.upload("more plaintexts than keys", round, Update(long, 10))
    return file


def lattice():
    session = session_of("lattice", 3, 2, scheme="lattice")
    file = VectorFile("Fixed and sized rounds under lattice masks.", session)
    small = file.model("small", {"w": np.float32([1.5, -0.25, 3])})
    round = Round(request_for(session, 1, 1, declared(small)))
    file.upload("no narrow words, and so no secret", round, Update(small, 10))

    values = file.model("sized", sized_values() | {"long": floats("long", (8200,))})
    tensors = declared(values, range={"known": 50.0, "outgrown": 1.0, "long": 50.0})
    request = request_for(session, 2, 2, tensors, bits=16, slack=slack_of(session, 3))
    file.bad_request("no slack", "Three nodes need 3.", replace(request, slack=0).message)
    with_second_sum(file, "two blocks", Round(request), Update(values, 10))
    return file
