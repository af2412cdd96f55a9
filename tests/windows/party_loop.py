"""A party's calls for `Site` and `Server`."""

import hashlib
from pathlib import Path

import numpy as np
import party_faults
from party import deliver

import secagg

WEIGHTS = {"a": 1, "b": 2, "c": 3}


def first_model():
    values = np.linspace(-1, 1, 5000)
    return {"w": values.astype("f4"), "half": values.astype("f2"), "bias": np.zeros(9)}


def digest(model):
    return hashlib.sha256(b"".join(values.tobytes() for values in model.values())).hexdigest()


def handle(name, message, fault=None):
    """Each training adds the digest of its model to the site's `.seen` file."""

    def train(model, config):
        with Path(f"{name}.seen").open("a") as seen:
            print(digest(model), file=seen)
        if fault:
            getattr(party_faults, fault)()
        step = WEIGHTS[name] * config["step"]
        moved = {key: values + values.dtype.type(step) for key, values in model.items()}
        return moved, WEIGHTS[name]

    return secagg.Site(f"{name}.json").handle(bytes.fromhex(message), train).hex()


def run(rounds):
    """Return the digest of the model that each round starts from, and the last model's change."""

    def exchange(messages):
        return [(name, deliver(name, message)) for name, message in messages.items()]

    server, model, digests = secagg.Server("terms", "hub.key", exchange, bits=16), first_model(), []
    for _ in range(rounds):
        digests.append(digest(model))
        model = server.round(model, config={"step": 0.03}).mean
    changes = {key: float((model[key] - start).mean()) for key, start in first_model().items()}
    return digests, changes
