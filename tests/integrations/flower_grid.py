"""Four sites behind a grid, on Flower's own messages and apps, in one process."""

import numpy as np
from flwr.app import (
    Array,
    ArrayRecord,
    ConfigRecord,
    Context,
    Message,
    MetricRecord,
    RecordDict,
)
from flwr.clientapp import ClientApp
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.serverapp import strategy as flower
from integrations.sites import assert_is_weighted_mean

from secagg.integrations.flower import SecaggMod, SecaggStrategy

COUNTS = {1: 123_457, 2: 234_569, 3: 345_679, 4: 456_791}
MODEL = {"w": np.linspace(-1, 1, 40, dtype=np.float32), "steps": np.array(5)}


def record(model):
    return ArrayRecord({name: Array(np.asarray(value)) for name, value in model.items()})


def arrays_of(array_record):
    return {name: array.numpy() for name, array in array_record.items()}


def update(model, site):
    return {
        "w": model["w"] * np.float32(0.9) + np.float32(site / 7),
        "steps": model["steps"] + site,
    }


def site_of(context):
    return context.node_config.get("site") or context.node_config["partition-id"] + 1


def handler(message, context):
    site = site_of(context)
    model = update(arrays_of(message.content["arrays"]), site)
    metrics = MetricRecord({"num-examples": COUNTS[site], "loss": 1 / site, "private": 77.125})
    content = RecordDict({"arrays": record(model), "metrics": metrics})
    content["notes"] = ConfigRecord({"note": "a private note"})
    return Message(content, reply_to=message)


class LocalGrid:
    """Hands each message to a ClientApp, through Flower's serialisation."""

    def __init__(self, folder, handler=handler, mods=None):
        self.app = ClientApp(mods=[SecaggMod()] if mods is None else mods)
        for register in (self.app.train, self.app.evaluate, self.app.query):
            register()(handler)
            register("other")(handler)
        self.contexts = {
            site: Context(1, site, {"site": site, "secagg": path}, RecordDict(), {"lr": 0.1})
            for site in COUNTS
            for path in [str(folder / f"site-{site}.json")]
        }
        self.exchanges, self.wire = 0, b""
        self.downloads = {site: [] for site in COUNTS}  # the size of each message

    def get_node_ids(self):
        return list(self.contexts)

    def deliver(self, message):
        context = self.contexts[message.metadata.dst_node_id]
        sent = message_to_proto(message)
        self.downloads.setdefault(context.node_id, []).append(sent.ByteSize())
        reply = message_to_proto(self.app(message_from_proto(sent), context))
        self.wire += reply.SerializeToString()
        return message_from_proto(reply)

    def send_and_receive(self, messages, *, timeout=None):
        replies = [self.deliver(message) for message in messages]
        self.exchanges += bool(replies)
        return replies


def simulated_grid(folder, **mod_options):
    """Its nodes have only the settings that Flower's simulation runtime gives."""
    grid = LocalGrid(folder, mods=[SecaggMod(**mod_options)])
    for site in COUNTS:
        settings = {"partition-id": site - 1, "num-partitions": len(COUNTS)}
        grid.contexts[site] = Context(1, site, settings, RecordDict(), {})
    return grid


def secure(folder, inner=None, **options):
    inner = inner or flower.FedAvg(fraction_evaluate=0)
    return SecaggStrategy(inner, identity=folder / "server.key", **options)


def first_messages(strategy, grid, model=MODEL):
    messages = strategy.configure_train(1, record(model), ConfigRecord({"lr": 0.1}), grid)
    return {message.metadata.dst_node_id: message for message in messages}


def assert_mean_of(sites, result):
    updates = [update(MODEL, site) for site in sites]
    assert_is_weighted_mean(arrays_of(result.arrays), updates, [COUNTS[site] for site in sites])


def raises(message, context):
    raise ValueError("patient 4711")


def altered(record_name, key, value):
    def alter(message, context):
        reply = handler(message, context)
        reply.content[record_name][key] = value
        return reply

    return alter


def site_4_fails(message, context):
    return (raises if context.node_config["site"] == 4 else handler)(message, context)
