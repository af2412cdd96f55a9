import pytest
import torch
from digits_plan import Digits, digits

from secagg import Aggregator, Identity, Node, Rules, Session, drive
from secagg.training import TrainingArgs, TrainingCollector, TrainingNode, TrainingRequest


class Sites:
    """Nodes and their aggregator, for one plan."""

    def __init__(self, folder, plan, data, session_options, rules, node_options):
        folder.mkdir()
        ids = {name: Identity.generate(name) for name in (*data, "hub")}
        session = Session([ids[n].public for n in data], ids["hub"].public, **session_options)
        self.folder, self.plan, self.hub = folder, plan, Aggregator(session, ids["hub"])
        self.data, self.node_options = data, node_options
        for name in data:
            own = rules(folder, name) if callable(rules) else rules
            own = None if own is None else Rules(terms=session.terms_fingerprint, **own)
            Node.create(folder / f"{name}.db", session, ids[name], rules=own)
        self.ids = ids
        self.nodes = {name: self.started(name) for name in data}
        self.a = self.nodes["a"]
        self.uploaded = dict.fromkeys(data, 0)

    def started(self, name):
        """The node as a new process would find it."""
        return TrainingNode(
            name,
            self.data[name],
            plans=[self.plan],
            state=self.folder / name,
            secagg=Node.open(self.folder / f"{name}.db", self.ids[name]),
            **self.node_options,
        )

    def drive(self, collector, *, silent=(), restart=False):
        def exchange(messages):
            for name in messages:
                if name not in silent:
                    node = self.started(name) if restart else self.nodes[name]
                    reply = node.handle(messages[name])
                    self.uploaded[name] += len(reply)
                    yield name, reply

        self.uploaded = dict.fromkeys(self.data, 0)
        return drive(collector, exchange)

    def request(self, round=1, *, args=None, **fields):
        if "parameters" not in fields:
            torch.manual_seed(0)
            fields["parameters"] = self.plan(fields.get("model_args")).shared_parameters()
        args = TrainingArgs(**{"seed": 0, **(args or {})})
        return TrainingRequest(round=round, args=args, **{"plan": self.plan.__name__, **fields})

    def open(self, request, *, secure=True, **options):
        hub = self.hub if secure else None
        return TrainingCollector(request, hub, cohort=list(self.nodes), **options)

    def reply(self, request, **options):
        return self.a.run(self.open(request, **options).request_for("a").to_bytes())

    def round(self, request, **options):
        return self.drive(self.open(request, **options))


@pytest.fixture
def sites(tmp_path):
    def make(plan=Digits, *, data=None, session=None, rules=None, **node_options):
        folder = tmp_path / f"sites{len(list(tmp_path.iterdir()))}"
        data = data or digits({"a": 100, "b": 50, "c": 75})
        return Sites(folder, plan, data, session or {}, rules, node_options)

    return make
