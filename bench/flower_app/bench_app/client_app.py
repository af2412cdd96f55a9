"""A site whose step costs next to nothing, so that a round's time is all transport and protocol."""

import numpy as np
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp


def secagg_if_configured(message, context, call_next):
    if "secagg" not in context.node_config:
        return call_next(message, context)
    from secagg.integrations.flower import SecaggMod  # A plain site does not pay for this import.

    return SecaggMod()(message, context, call_next)


app = ClientApp(mods=[secagg_if_configured])


@app.train()
def train(message, context):
    """Every value moves by a random thousandth of itself, and every counter by one."""
    site, round = context.node_config["site"], message.content["config"]["server-round"]
    random, trained = np.random.default_rng([site, round]), ArrayRecord()
    for name, array in message.content["arrays"].items():
        values = array.numpy()
        if name.endswith("num_batches_tracked"):  # By name, as plain FedAvg makes floats of these.
            values += 1
        else:
            values *= 1 + random.standard_normal(values.shape, np.float32) / 1000
        trained[name] = Array(values)
    metrics = MetricRecord({"num-examples": 100 * site})
    return Message(RecordDict({"arrays": trained, "metrics": metrics}), reply_to=message)


@app.evaluate()
def evaluate(message, context):
    size = sum(float(np.abs(array.numpy()).mean()) for array in message.content["arrays"].values())
    metrics = MetricRecord({"num-examples": 100 * context.node_config["site"], "size": size})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)
