"""One whole round in one process, with the real protocol and throwaway identities."""

import inspect
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from ._aggregator.aggregator import Aggregator
from ._base.checks import name_list, quoted
from ._base.errors import UsageError
from ._node.node import Node
from ._protocol.identity import Identity
from ._protocol.session import Session
from ._schemes.scheme import Progress, no_progress
from ._values.result import Result

ByNode = Sequence[Any] | Mapping[str, Any]


def simulate(
    updates: ByNode,
    weights: ByNode | None = None,
    *,
    aux: ByNode | None = None,
    drop: Iterable[str] = (),
    progress: Progress | None = None,
    **options: Any,
) -> Result:
    """Aggregate `updates` securely, playing every party.

    Args:
        updates: one update per node: a mapping by name, or a list, whose nodes are named "node0",
            "node1" and so on.
        weights: one whole number per node; 1 each by default.
        aux: one set of aux vars per node.
        drop: the names of nodes that never upload. The round then needs a `threshold`.
        progress: called with (done, total) after each node's upload and after the result.
        options: those of `Session` and `Aggregator.open_round`.
    """
    names = _names(updates)
    update_of = _by_node(updates, names, "updates")
    weight_of = dict.fromkeys(names, 1) if weights is None else _by_node(weights, names, "weights")
    aux_of = dict.fromkeys(names) if aux is None else _by_node(aux, names, "aux")
    dropped = set(name_list("drop", drop))
    if unknown := sorted(dropped - update_of.keys()):
        raise UsageError(f"drop names {quoted(unknown)}, but the nodes are {quoted(names)}")
    session_options, round_options = _split(options)

    hub, identities = throwaway_parties(names, **session_options)
    templates = {"like": update_of[names[0]], "aux_like": aux_of[names[0]]}
    collector = hub.open_round(1, **(templates | round_options))
    uploading = [name for name in collector.cohort if name not in dropped]
    report = progress or no_progress

    with tempfile.TemporaryDirectory(prefix="secagg-") as folder:
        nodes = {}
        for done, name in enumerate(uploading, start=1):
            nodes[name] = Node.create(Path(folder, f"{done}.db"), hub.session, identities[name])
            joined = nodes[name].join(collector.request, model=options.get("model"))
            try:
                collector.add(
                    joined.protect(update_of[name], weight=weight_of[name], aux=aux_of[name])
                )
            except UsageError as error:
                raise type(error)(f"node {name!r}: {error}") from None
            report(done, len(uploading) + 1)
        while asks := collector.follow_ups():
            for name, ask in asks.items():
                collector.add(nodes[name].answer(ask))
    result = collector.finish()
    report(len(uploading) + 1, len(uploading) + 1)
    return result


def throwaway_parties(
    names: Iterable[str], **session_options: Any
) -> tuple[Aggregator, dict[str, Identity]]:
    """The aggregator of a new session, and a new identity for each of its nodes."""
    identities = {name: Identity.generate(name) for name in names}
    hub = Identity.generate(next(name for n in count() if (name := f"hub{n}") not in identities))
    session = Session([each.public for each in identities.values()], hub.public, **session_options)
    return Aggregator(session, hub), identities


def _names(updates: ByNode) -> list[str]:
    if isinstance(updates, Mapping):
        return name_list("the keys of updates", updates)
    return [f"node{index}" for index in range(len(_listed(updates, "updates")))]


def _listed(items: Any, what: str) -> list[Any]:
    try:
        return [items[index] for index in range(len(items))]
    except (TypeError, LookupError):
        raise UsageError(f"{what} must be a list, or a mapping by node name") from None


def _by_node(items: ByNode, names: list[str], what: str) -> dict[str, Any]:
    if isinstance(items, Mapping):
        if items.keys() == set(names):
            return dict(items)
    elif len(listed := _listed(items, what)) == len(names):
        return dict(zip(names, listed, strict=True))
    raise UsageError(f"{what} needs exactly one entry for each of {quoted(names)}")


def _split(options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    of_session, of_round = (
        {name: options[name] for name in inspect.getfullargspec(call).kwonlyargs if name in options}
        for call in (Session.__init__, Aggregator.open_round)
    )
    if unknown := sorted(options.keys() - of_session.keys() - of_round.keys()):
        raise UsageError(f"neither Session nor open_round takes {quoted(unknown)}")
    return of_session, of_round
