"""A party's calls for Flower, on its own serialised messages. They use the names of release 0.2."""

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto.message_pb2 import Message as ProtoMessage
from flwr.serverapp.strategy import FedAvg
from flwr.supercore.task_identity import TaskIdentity
from party import deliver

from secagg.integrations.flower import SecaggMod, SecaggStrategy

NAMES = {1: "a", 2: "b", 3: "c"}
# The keys of both are out of alphabetical order, as the releases bind order differently.
MODEL = {"w": np.linspace(-1, 1, 20_000, dtype=np.float32), "steps": np.array(0)}
CONFIG = {"rate": 0.25, "epochs": 2}

# Flower sets these in a ServerApp's process.
TaskIdentity._task_id = TaskIdentity._run_id = TaskIdentity._node_id = 1

app = ClientApp(mods=[SecaggMod()])


@app.train()
def train(message, context):
    """Site n has weight n, and moves each value by n times the config's figure."""
    number, config = context.node_id, message.content["config"]
    model = {name: array.numpy() for name, array in message.content["arrays"].items()}
    model["w"] = model["w"] + np.float32(config["rate"] * number)
    model["steps"] = model["steps"] + 3 * config["epochs"] * number
    metrics = MetricRecord({"num-examples": number, "loss": float(number)})
    return Message(RecordDict({"arrays": record(model), "metrics": metrics}), reply_to=message)


@app.evaluate()
def evaluate(message, context):
    number = context.node_id
    metrics = MetricRecord({"num-examples": number, "recall": [number / 4, 1 / number]})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


def record(model):
    return ArrayRecord({name: Array(np.asarray(value)) for name, value in model.items()})


def to_bytes(message):
    return message_to_proto(message).SerializeToString()


def from_bytes(data):
    return message_from_proto(ProtoMessage.FromString(data))


def handle(name, data):
    message = from_bytes(bytes.fromhex(data))
    node_config = {"secagg": f"{name}.json"}
    context = Context(1, message.metadata.dst_node_id, node_config, RecordDict(), {})
    return to_bytes(app(message, context)).hex()


class Grid:
    def get_node_ids(self):
        return list(NAMES)

    def send_and_receive(self, messages, *, timeout=None):
        return [
            from_bytes(deliver(NAMES[message.metadata.dst_node_id], to_bytes(message)))
            for message in messages
        ]


def run(rounds):
    strategy = SecaggStrategy(
        FedAvg(min_train_nodes=3, min_evaluate_nodes=3),
        identity="server.key",
        terms="federation.terms",
        bits=16,
        train_metrics=["loss"],
        evaluate_metrics=["recall"],
    )
    result = strategy.start(Grid(), record(MODEL), rounds, train_config=ConfigRecord(CONFIG))
    change = result.arrays["w"].numpy() - MODEL["w"]
    return {
        "change": [float(change.min()), float(change.max())],
        "steps": int(result.arrays["steps"].numpy()),
        "loss": [each["loss"] for each in result.train_metrics_clientapp.values()],
        "recall": [each["recall"] for each in result.evaluate_metrics_clientapp.values()],
    }
