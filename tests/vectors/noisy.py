"""Noisy words."""

from dataclasses import replace

import numpy as np
from message_model import Noise
from round_model import Round
from word_model import Update

from .inputs import declared, floats, moved, request_for, session_of
from .vector_file import VectorFile


def noisy_words():
    session = session_of("noisy", 3)
    file = VectorFile("Rounds with noise, of version 2 and 3, under LOM.", session)
    base = {
        "w": floats("w", (2, 4)),
        "half": floats("half", (3,), "float16"),
        "steps": np.array(7, np.int64),
    }
    file.model("base", base)

    def update(name, scale):
        values = {
            tensor: moved(f"{name} {tensor}", base[tensor], scale) for tensor in ("w", "half")
        }
        return Update(file.model(name, values | {"steps": np.array(8, np.int64)}), 50, base)

    def round(version, number, noise):
        return Round(request_for(session, version, number, declared(base), base, noise=noise))

    noise = Noise(honest=3, multiplier=1.1, clip_norm=0.7)
    request = round(2, 1, noise).request
    for name, reason, fields in [
        ("too little noise", "h is 4, and the cohort has 3 nodes.", {"honest": 4}),
        ("another h", "The session gives 3.", {"honest": 2}),
        ("a multiplier of 0", "It must be positive.", {"multiplier": 0.0}),
    ]:
        message = replace(request, noise=noise._replace(**fields)).message
        file.bad_request(name, reason, message, base=base)

    short = update("short", 0.1)
    file.upload("a change within the norm", round(2, 1, noise), short)
    file.upload("a change that is scaled down", round(3, 2, noise), update("long", 5))
    diverged = update("diverged", 0.1)
    diverged.values["w"][0, 0] = np.nan
    file.upload("a change that is not finite", round(3, 3, noise), diverged)
    file.upload("words of 64 bits", round(2, 4, noise._replace(max_rows=2**24)), short)
    return file
