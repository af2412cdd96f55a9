"""One file of vectors: a node's steps, in order, and their form as JSON."""

import json
import re

import numpy as np
from message_model import sha256
from round_model import SECOND_ASK

from .inputs import LONG, NODE, PERIOD, Draws

MOST_BYTES = 8192  # of an output that is written out in full


class VectorFile:
    def __init__(self, about, session=None):
        self._about, self._session = about, session
        self._models, self._steps = {}, []

    def model(self, name, arrays):
        """Give a model the name by which steps refer to it."""
        self._models[name] = arrays
        return arrays

    def draws(self, name):
        return Draws(f"{self._session.id.hex()} {name}")

    def step(self, name, action, **fields):
        """Fields that are None or empty are left out."""
        for field in ("model", "base", "values", "result"):
            if fields.get(field) is not None:
                (fields[field],) = (n for n, each in self._models.items() if each is fields[field])
        given = {field: value for field, value in fields.items() if value not in (None, {})}
        self._steps.append({"name": name, "action": action, **given})

    def upload(self, name, round, update, model=None):
        """Add the node's upload for a `round_model.Round`, and return it as a `Sent`."""
        draws, notes = self.draws(name), {"request": _request_fields(round.request)}
        sent = round.upload(NODE, update, draws, notes)
        inputs = {"request": round.request.message, "model": model, **_update_fields(update)}
        self.step(
            name, "upload", **inputs, draws=draws.made, intermediate=notes, reply=sent.message
        )
        return sent

    def second_sum(self, name, round, second, first_sum, update, sizes):
        draws, content = self.draws(name), round.second_ask(second, first_sum)
        ranges = {tensor.name: tensor.range for tensor in second.tensors(round.request)}
        notes = {"ask_content": content, "counted": second.counted, "ranges": ranges}
        sent = round.second_reply(NODE, second, update, sizes, draws, notes)
        ask = round.ask(SECOND_ASK, NODE, content)
        inputs = {"ask": ask, "base": update.base, "values": update.values}
        self.step(
            name, "answer", **inputs, draws=draws.made, intermediate=notes, reply=sent.message
        )
        return sent

    def follow_up(self, name, round, ask, reply):
        """`ask` and `reply` are each a prefix and a content. Return the reply."""
        draws, notes = self.draws(name), {"ask_content": ask[1]}
        sent = round.reply(reply[0], NODE, reply[1], draws, notes)
        sealed = round.ask(ask[0], NODE, ask[1])
        self.step(name, "answer", ask=sealed, draws=draws.made, intermediate=notes, reply=sent)
        return sent

    def bad_request(self, name, reason, message, model=None, base=None):
        self.step(name, "join", request=message, model=model, base=base, refused=reason)

    def bad_update(self, name, reason, request, update):
        self.step(name, "upload", request=request.message, **_update_fields(update), refused=reason)

    def bad_ask(self, name, reason, ask, update=None):
        inputs = {} if update is None else {"base": update.base, "values": update.values}
        self.step(name, "answer", ask=ask, **inputs, refused=reason)

    def to_json(self):
        content = {"about": self._about}
        if session := self._session:
            content |= {
                "session": session.message,
                "position": NODE,
                "identity": session.nodes[NODE].identity,
                "aggregator": party_fields(session.aggregator),
                "nodes": [party_fields(node) for node in session.nodes],
            }
        content["models"] = {
            name: {tensor: _tensor_fields(array) for tensor, array in model.items()}
            for name, model in self._models.items()
        }
        content["steps"] = self._steps
        text = json.dumps(content, indent=1, default=_bytes_as_json, allow_nan=False)
        # A list of numbers takes one line.
        return re.sub(r"\[\n[-\d\s,]+\]", lambda it: json.dumps(json.loads(it[0])), text) + "\n"


def party_fields(party):
    signing, exchange = party.public_keys
    return {
        "name": party.name,
        "ed25519_seed": party.signing_seed,
        "ed25519_public": signing,
        "x25519_private": party.exchange_key,
        "x25519_public": exchange,
    }


def _update_fields(update):
    return {"base": update.base, "values": update.values, "weight": update.weight}


def _request_fields(request):
    """Those that are not zero or empty."""

    def given(fields):
        return {name: value for name, value in fields.items() if value or name == "shape"}

    fields = given(vars(request) | {"session": None})
    fields["tensors"] = [given(tensor._asdict()) for tensor in request.tensors]
    if request.noise:
        fields["noise"] = given(request.noise._asdict())
    return fields


def _tensor_fields(array):
    values = array.ravel()
    if values.size > LONG:
        assert np.resize(values[:PERIOD], values.size).tobytes() == values.tobytes()
        values = values[:PERIOD]
    return {"dtype": array.dtype.name, "shape": array.shape, "values": values.tobytes()}


def _bytes_as_json(data):
    if len(data) <= MOST_BYTES:
        return data.hex()
    return {"bytes": len(data), "sha256": sha256(data), "first": data[:512], "last": data[-128:]}
