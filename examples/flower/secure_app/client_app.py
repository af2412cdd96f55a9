"""A site. The mod is the only change that a plain Flower app needs."""

import logging

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from secagg.integrations.flower import SecaggMod

# Show each model that the site has checked. Warnings and refusals show without this.
logging.getLogger("secagg").addHandler(logging.StreamHandler())
logging.getLogger("secagg").setLevel(logging.INFO)

app = ClientApp(mods=[SecaggMod()])


@app.train()
def train(message: Message, context: Context) -> Message:
    # Each message starts a new process, and the protocol's small steps do without torch.
    from . import task

    model = task.make_model()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    count, loss = task.train(model, int(context.node_config["site"]))
    metrics = MetricRecord({"num-examples": count, "loss": loss})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)
