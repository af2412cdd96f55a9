import pytest
import torch
from digits_plan import Digits, digits

from secagg import Aggregator, Identity, Node, Session
from secagg.training import TrainingArgs, TrainingCollector, TrainingNode, TrainingRequest


class Sites:
    """Nodes and their aggregator, for one plan."""

    def __init__(self, folder, plan, data, session_options, node_options):
        folder.mkdir()
        ids = {name: Identity.generate(name) for name in (*data, "hub")}
        session = Session([ids[n].public for n in data], ids["hub"].public, **session_options)
        self.folder, self.plan, self.hub = folder, plan, Aggregator(session, ids["hub"])
        self.nodes = {
            name: TrainingNode(
                name,
                rows,
                plans=[plan],
                state=folder / name,
                secagg=Node.create(folder / f"{name}.db", session, ids[name]),
                **node_options,
            )
            for name, rows in data.items()
        }
        self.a = self.nodes["a"]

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
        collector = self.open(request, **options)
        for name, node in self.nodes.items():
            collector.add(node.run(collector.request_for(name).to_bytes()).to_bytes())
        return collector.finish()


@pytest.fixture
def sites(tmp_path):
    def make(plan=Digits, *, data=None, session=None, **node_options):
        folder = tmp_path / f"sites{len(list(tmp_path.iterdir()))}"
        data = data or digits({"a": 100, "b": 50, "c": 75})
        return Sites(folder, plan, data, session or {}, node_options)

    return make
