"""A party's calls for single rounds. Only those for sizes and rules use later releases' names."""

import os

import numpy as np

import secagg

MODEL = {"w": np.linspace(-1, 1, 4100, dtype=np.float32), "steps": np.array(6)}
held = {}


def identity(name):
    secagg.Identity.generate(name).save(f"{name}.key")


def session(names, options):
    hub, *nodes = (secagg.Identity.load(f"{name}.key") for name in ("hub", *names))
    made = secagg.Session([node.public for node in nodes], hub.public, **options)
    made.save("session")
    held["hub"] = secagg.Aggregator(made, hub)


def node(name):
    secagg.Node.create(
        f"{name}.db", secagg.Session.load("session"), secagg.Identity.load(f"{name}.key")
    )


def node_with_rules(name):
    """In place of the one that `node` has made."""
    session = secagg.Session.load("session")
    rules = secagg.Rules(terms=session.terms_fingerprint, max_failures=5)
    os.remove(f"{name}.db")
    secagg.Node.create(f"{name}.db", session, secagg.Identity.load(f"{name}.key"), rules=rules)


def rules(name):
    found = secagg.Node.open(f"{name}.db").rules
    return found.terms, found.max_failures


def load_session():
    secagg.Session.load("session")


def open_round(number, options):
    held["collector"] = held["hub"].open_round(
        number, like=MODEL, model=MODEL, aux_like=0.0, **options
    )
    return held["collector"].request.hex()


def update(level):
    return {"w": MODEL["w"] * level, "steps": np.array(6 * level)}


def protect(name, request, level):
    joined = secagg.Node.open(f"{name}.db").join(bytes.fromhex(request), model=MODEL)
    return joined.protect(update(level), weight=level, aux=float(level)).hex()


def answer(name, ask):
    return secagg.Node.open(f"{name}.db").answer(bytes.fromhex(ask)).hex()


def add(message):
    return held["collector"].add(bytes.fromhex(message))


def save():
    held["collector"].save("collector")


def load():
    hub = secagg.Aggregator(secagg.Session.load("session"), secagg.Identity.load("hub.key"))
    held["collector"] = secagg.Collector.load("collector", hub)


def follow_ups():
    return {name: ask.hex() for name, ask in held["collector"].follow_ups().items()}


def finish():
    result = held["collector"].finish()
    return [float(result.mean["w"][-1]), int(result.mean["steps"]), result.aux]


def open_sized_round(number, scales):
    held["collector"] = held["hub"].open_round(
        number, like=MODEL, base=MODEL, aux_like=0.0, bits=16, scales=scales
    )
    return held["collector"].request.hex()


def protect_change(name, request, level):
    joined = secagg.Node.open(f"{name}.db").join(bytes.fromhex(request), base=MODEL)
    return joined.protect(update(level), weight=level, aux=float(level)).hex()


def answer_second_sum(name, ask, level):
    party = secagg.Node.open(f"{name}.db")
    return party.answer(
        bytes.fromhex(ask), values=update(level), base=MODEL, aux=float(level)
    ).hex()


def fragile(level):
    """A variance of which half falls to nearly zero, and 16-bit floats. Level 0 is the base."""
    variance = np.linspace(1, 2, 600, dtype=np.float32)
    if level:
        variance[::2] = 1e-9
    return {"running_var": variance, "half": np.full(600, 1.5 + level * 2**-10, np.float16)}


def open_fragile_round():
    held["collector"] = held["hub"].open_round(1, like=fragile(0), base=fragile(0), bits=8)
    return held["collector"].request.hex()


def reply_fragile(name, message, level, is_request):
    party, message = secagg.Node.open(f"{name}.db"), bytes.fromhex(message)
    if is_request:
        return party.join(message, base=fragile(0)).protect(fragile(level)).hex()
    return party.answer(message, values=fragile(level), base=fragile(0)).hex()


def finish_fragile():
    mean = held["collector"].finish().mean
    return float(mean["running_var"].min()), np.unique(mean["half"]).tolist()


def needs_values():
    return held["collector"].needs_values


def scales():
    return dict(held["collector"].finish().scales)


def open_training(number, state_ids):
    import stored_training

    from secagg.training import TrainingCollector

    request = stored_training.request(number)
    held["training"] = TrainingCollector(request, held["hub"], state_ids=state_ids)
    return {name: held["training"].request_for(name).to_bytes().hex() for name in "abc"}


def train(name, request):
    import stored_training as stored

    from secagg.training import TrainingNode

    party = secagg.Node.open(f"{name}.db")
    trainer = TrainingNode(name, stored.DATA[name], state=name, secagg=party, plans=[stored.Tiny])
    return trainer.run(bytes.fromhex(request)).to_bytes().hex()


def finish_training(replies):
    for reply in replies:
        held["training"].add(bytes.fromhex(reply))
    result = held["training"].finish()
    return result.parameters["0.weight"].ravel().tolist(), result.state_ids
