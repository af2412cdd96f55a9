"""Real sites, with their own files, terms and rules, each made anew for every message."""

import json

from digits_plan import Digits, Personal, digits

from secagg import Identity, Terms
from secagg._codec.kinds import Kind, identify
from secagg._link.messages import SiteTask
from secagg.federation import RemoteSites, StudySite
from secagg.training import TrainingRequest

DATA = digits({"a": 60, "b": 30, "c": 45, "d": 50})
RULES = {"validation_ratio": 0.2, "sums": ["clipped", "regsimagg", "scaffold"]}


def step_of(message):
    """What a message asks, as in "hello", "train 2", "validate 0", "sum" or "handshake"."""
    task = SiteTask.from_bytes(message)
    if not task.payload:
        return task.step
    kind, _ = identify(task.payload)
    if kind is Kind.TRAINING_REQUEST:
        request = TrainingRequest.from_bytes(task.payload)
        return f"{'train' if request.train else 'validate'} {request.round}"
    if kind in (Kind.OFFER_ASK, Kind.SEAL_ASK, Kind.OPEN_ASK):
        return "handshake"
    return {Kind.SUM_REQUEST: "sum", Kind.SECOND_SUM_ASK: "second sum"}.get(kind, "follow-up")


class Sites:
    """`lost(name, step)` says which messages never arrive. `seen` lists those that were sent."""

    def __init__(self, folder, data=DATA, rules=RULES, functions=(), plans=(), **terms):
        folder.mkdir(exist_ok=True)
        self.folder, self.data, self.functions = folder, data, functions
        self.plans = [Digits, Personal, *plans]
        self.seen, self.lost = [], lambda name, step: False
        self.server = Identity.generate("server")
        self.roster = []
        for name in data:
            identity = Identity.generate(name)
            identity.save(folder / f"{name}.key")
            self.roster.append(identity.public)
        self.terms = Terms(self.roster, self.server.public, **terms)
        pinned = self.terms.fingerprint
        for name in data:
            own = {"version": 2, "identity": f"{name}.key", "state": name, "terms": pinned}
            (folder / f"{name}.json").write_text(json.dumps(own | rules))

    def configure(self, name, **settings):
        path = self.folder / f"{name}.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | settings))

    def site(self, name):
        config = self.folder / f"{name}.json"
        return StudySite(config, self.data[name], plans=self.plans, functions=self.functions)

    def exchange(self, messages):
        for name, message in messages.items():
            self.seen.append((name, step := step_of(message)))
            if not self.lost(name, step):
                yield name, self.site(name).handle(message)

    def remote(self, exchange=None, **options):
        exchange = exchange or self.exchange
        # No option of an experiment stands for a handshake, so only the terms can ask for one.
        options |= {"terms": self.terms} if self.terms.handshake else {"roster": self.roster}
        return RemoteSites(exchange, identity=self.server, **options)

    def trained(self):
        return any(step.startswith("train") for _, step in self.seen)
