"""One whole round in one process, with the real protocol and throwaway identities."""

import inspect
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

from .._aggregator.aggregator import Aggregator
from .._aggregator.collector import Collector
from .._aggregator.driver import drive
from .._base.checks import name_list, quoted
from .._base.errors import UsageError
from .._codec.kinds import Kind
from .._node.node import Node
from .._protocol.identity import Identity
from .._protocol.session import Session
from .._schemes.registry import SCHEMES
from .._schemes.scheme import Progress, no_progress
from .._values import tree
from .._values.result import Result
from .inputs import Tree, blaming, narrow_to_base, untie_what_differs, widen_mixed_numbers
from .outcome import Fitting
from .weights import whole_weights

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

    As it sees every value, it gives wider words to a tensor that the round's own would refuse or
    round away, and a tensor that is the same on every node comes back as it was.
    A single number may be a bool, an int or a float on each node. Its mean is a float if one of
    them is, and is otherwise rounded to a whole number, as that of any integer tensor is.

    Args:
        updates: one update per node: a mapping by name, or a list, whose nodes are named "node0",
            "node1" and so on.
        weights: one number per node, whole or not, such as its rows or its share; 1 by default.
        aux: one set of aux vars per node.
        drop: the names of nodes that never upload. The round then needs a `threshold`.
        progress: called with (done, total) after each node's upload and after the result.
        options: those of `Session` and `Aggregator.open_round`, such as `threshold`, `bits`,
            `base`, `scales` and `noise`.

    Raises:
        UsageError: an option is not valid, or the updates differ in names, shapes or dtypes.
        RangeError: a value or weight is not finite, or is beyond what the round can sum.
        DropoutError: `drop` names more nodes than the threshold allows.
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
    round_options = {"like": update_of[names[0]], "aux_like": aux_of[names[0]]} | round_options
    round_options.setdefault("format_version", Kind.REQUEST.versions[-1])
    noise = options.get("noise")
    sends_changes = bool(options.get("bits") or noise or SCHEMES[hub.session.scheme].default_bits)
    like = Tree(round_options["like"], round_options["aux_like"], by_field=sends_changes)
    base = Tree(tree.aligned(options.get("base"), like.values), None, like.by_field)
    if "like" not in options:
        narrow_to_base(like, base)
    cohort = options.get("cohort")
    if cohort is not None:
        cohort = round_options["cohort"] = name_list("cohort", cohort)
    trees = {}
    for name in names:
        if name not in dropped and (cohort is None or name in cohort):
            with blaming(name):
                own = (
                    tree.aligned(update_of[name], like.values),
                    tree.aligned(aux_of[name], like.aux),
                )
                trees[name] = Tree(*own, like.by_field)
    if "like" not in options and "aux_like" not in options:
        widen_mixed_numbers(like, list(trees.values()), base)
    untie_what_differs(like, [*trees.values(), base])
    whole = whole_weights(
        {name: 1 if noise else weight_of[name] for name in trees}, len(cohort or names)
    )
    round_options |= whole.scaled_options(options, len(cohort or names))

    def open_round() -> Collector:
        current = {"like": like.values, "aux_like": like.aux, "base": base.values}
        return hub.open_round(1, **(round_options | current))

    report, steps = progress or no_progress, len(trees) + 1
    with tempfile.TemporaryDirectory(prefix="secagg-", ignore_cleanup_errors=True) as folder:

        @cache
        def node(name: str) -> Node:
            path = Path(folder, f"{identities[name].public.fingerprint}.db")
            return Node.create(path, hub.session, identities[name])

        if hub.session.handshake:
            drive(hub.handshake(), lambda asks: ((n, node(n).answer(asks[n])) for n in asks))
        collector, fitting = open_round(), Fitting(like, whole)
        if not noise:  # with noise, nothing may depend on the values
            fitting.fit(collector.encoding, trees, base, len(collector.cohort))
        if fitting.fits:
            collector = open_round()
        uploads = count(1)

        def reply(name: str, message: bytes) -> bytes:
            values, aux = trees[name].values, trees[name].aux
            if message != collector.request:
                return node(name).answer(message, values=values, aux=aux, base=base.values)
            joined = node(name).join(message, model=options.get("model"), base=base.values)
            upload = joined.protect(values, weight=whole.sent[name], aux=aux)
            report(next(uploads), steps)
            return upload

        def exchange(messages: Mapping[str, bytes]) -> Iterator[tuple[str, bytes]]:
            for name in filter(trees.__contains__, messages):
                with blaming(name):
                    answer = reply(name, messages[name])
                yield name, answer

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "this round matches a named tuple")  # aligned above
            if options.get("clip") is None:  # the words fit, so a mean of zero is truly zero
                warnings.filterwarnings("ignore", "the error bound is large", RuntimeWarning)
            result = fitting.undo(drive(collector, exchange))
    report(steps, steps)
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
