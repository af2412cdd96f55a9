"""What it costs that the sites of a pinned study work out and check each model."""

import statistics
import time
from itertools import pairwise

import large_study
import pytest
from large_study import SITES, TRAINING, VALUES

from secagg import Identity, PinnedSite, Study, Terms
from secagg._node.site_folder import SiteFolder
from secagg._study.agreed import AgreedStudy
from secagg._study.consent import Acceptance
from secagg.federation import RemoteSites

pytestmark = pytest.mark.usefixtures("one_thread")

ROUNDS, PLAN = 5, b"from large_study import Large"
FILE = """
title = "Large"
[training]
plan = "plan.py:Large"
rounds = {rounds}
strategy = "{strategy}"
check_model = {check_model}
args = {{ metrics = ["loss"] }}
"""


class Meter:
    """The CPU time of all parties, training aside, and the bytes on the wire, round by round."""

    def __init__(self):
        self.bytes, self._marks = 0, []

    def mark(self):
        self._marks.append((time.process_time() - TRAINING["seconds"], self.bytes))

    def counting(self, exchange):
        def counted(messages):
            for name, reply in exchange(messages):
                self.bytes += len(messages[name]) + len(reply)
                yield name, reply

        return counted

    def later_rounds(self):
        """Each round starts by asking who is connected. The first marks come before round 0."""
        marks = self._marks[3 : ROUNDS + 2]  # at the starts of rounds 2 to the last
        return [(b[0] - a[0], b[1] - a[1]) for a, b in pairwise(marks)]


def unpinned(folder, strategy):
    study, meter = large_study.Study(folder), Meter()
    study.exchange = meter.counting(study.exchange)
    table = study.run(ROUNDS, meter.mark, strategy=strategy, bits=16, out=folder / "run")
    return meter.later_rounds(), table["upload_bytes"][2:].min() / SITES


def pinned(folder, strategy, check_model):
    (folder / "plan.py").write_bytes(PLAN)
    text = FILE.format(rounds=ROUNDS, strategy=strategy, check_model=str(check_model).lower())
    (folder / "study.toml").write_text(text)
    names, server, meter = [f"site{n}" for n in range(SITES)], Identity.generate("server"), Meter()
    sites = [SiteFolder.create(folder / f"{name}.json", name) for name in names]
    study = Study.load(folder / "study.toml")
    terms = Terms([site.public for site in sites], server.public, study=study)
    for site in sites:
        Acceptance(site, AgreedStudy(terms), folder / "plan.py", {}, PLAN).accept()

    def exchange(messages):
        for name, message in messages.items():
            yield name, PinnedSite(folder / f"{name}.json").handle(message)

    def addresses():
        meter.mark()
        return names

    remote = RemoteSites(
        meter.counting(exchange), identity=server, terms=terms, addresses=addresses
    )
    table = study.run(remote, out=folder / "run").training.table
    assert (table["nodes"][1:] == SITES).all()
    return meter.later_rounds(), table["upload_bytes"][2:].min() / SITES


@pytest.mark.parametrize("strategy", ["fedavg", "fedadam"])
def test_a_checked_study(report, tmp_path_factory, strategy):
    """The unchecked study is an `Experiment` on the same real sites, without a handshake."""
    kinds = {
        "unchecked": lambda folder: unpinned(folder, strategy),
        "checked": lambda folder: pinned(folder, strategy, True),
        "check_model = false": lambda folder: pinned(folder, strategy, False),
    }
    rounds, uploads = {kind: [] for kind in kinds}, {}
    for _ in range(2):  # in turns, so that noise hits all alike
        for kind, run in kinds.items():
            later_rounds, uploads[kind] = run(tmp_path_factory.mktemp("study"))
            rounds[kind] += later_rounds
    seconds = {kind: statistics.median(s for s, _ in each) for kind, each in rounds.items()}
    sizes = {kind: min(size for _, size in each) / SITES for kind, each in rounds.items()}
    label = f"a checked study, {strategy}"
    report(
        f"{label}: all parties' CPU time", 1e9 * seconds["checked"] / SITES / VALUES, "ns a value"
    )
    for other in "unchecked", "check_model = false":
        report(f"{label}: CPU time / {other}", seconds["checked"] / seconds[other], at_most=1.25)
    report(f"{label}: down plus up", sizes["checked"] / VALUES, "B a value")
    tags = uploads["checked"] - uploads["unchecked"]
    report(f"{label}: the tags in a site's uploads", tags, "B")
    more = sizes["checked"] - sizes["unchecked"]
    report(f"{label}: bytes more than unchecked, down plus up", more, "B", at_most=tags)
