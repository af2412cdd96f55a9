"""Any party of a round, in whichever release is on the path. It uses the first release's names.

Each line of input is a JSON list: a function's name and its arguments. Bytes travel as hex.
"""

import json
import sys

import numpy as np

import secagg

MODEL = {"w": np.linspace(-1, 1, 4100, dtype=np.float32), "steps": np.array(6)}
held = {}


def version():
    return secagg.__version__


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


def open_round(number, options):
    held["collector"] = held["hub"].open_round(
        number, like=MODEL, model=MODEL, aux_like=0.0, **options
    )
    return held["collector"].request.hex()


def protect(name, request, level):
    joined = secagg.Node.open(f"{name}.db").join(bytes.fromhex(request), model=MODEL)
    values = {"w": MODEL["w"] * level, "steps": np.array(6 * level)}
    return joined.protect(values, weight=level, aux=float(level)).hex()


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


for line in sys.stdin:
    function, *arguments = json.loads(line)
    try:
        outcome = {"value": globals()[function](*arguments)}
    except secagg.SecaggError as error:
        outcome = {"error": str(error)}
    print(json.dumps(outcome), flush=True)
