"""The checks that a site's rules make on a session and on a request, before any row is read.

Each check depends only on the request and on the site's own settings, so its reason can be told to
the server. The core sees a request's terms, cohort, ranges and noise. The layers above it see the
rest, and state it as a `Task`. `permit.py` runs the checks that also need the node's files.
"""

import math
from collections.abc import Collection, Mapping
from typing import Protocol

from .._base.checks import quoted
from .._base.errors import PeerError, RuleError
from .._protocol.agreement import Agreement, group_of, options_in_words, study_of
from .._protocol.session import Session
from .._values.encoding import TensorEncoding
from .._values.layout import Layout
from .._values.tree import AUX_PREFIX
from .disclosure import Disclosure, UpdateLeaves, disclosure_of
from .rules import Rules
from .task import Task

METRICS = f"{AUX_PREFIX}metrics/"
NOISE = "noise"  # as a name in `Rules.sums`


class Ranges(Protocol):
    @property
    def encoding(self) -> Mapping[str, TensorEncoding]: ...

    @property
    def max_weight(self) -> int | None: ...


def check_terms(rules: Rules | None, session: Session) -> None:
    if rules is not None and rules.terms not in (None, session.terms_fingerprint):
        raise RuleError(
            "this session's terms are not those that the node's rules pin. The session has "
            f"{options_in_words(session)}; make it from the agreed terms, or have every site "
            "accept the new ones"
        )
    check_graph(disclosure_of(rules), session)


def check_graph(disclosure: Disclosure, terms: Agreement) -> None:
    """A server that lies can isolate a node of a sparse graph, with only its share of the noise."""
    if terms.sparse is not None and disclosure.update is UpdateLeaves.WITH_NOISE:
        raise RuleError(
            "the node has a privacy budget, and a sparse graph does not withstand a server that "
            "lies; agree on terms without sparse, with a threshold if sites may drop out"
        )


def check_follows_study(session: Session, task: Task) -> None:
    """Every other way into a node would let the server choose what the study has fixed."""
    if study_of(session) is not None and task.count_for_study is None:
        raise RuleError(
            "these terms hold a study, so the site computes nothing else; serve it with `secagg "
            "serve` or PinnedSite, and run it with `secagg run` or Study.run"
        )


def check_plain(rules: Rules | None) -> None:
    if disclosure_of(rules).update is not UpdateLeaves.MASKED_OR_PLAIN:
        raise RuleError("the node has rules, and so sends nothing in the clear; switch secagg on")


def check_request(rules: Rules, layout: Layout, task: Task) -> None:
    if layout.noise is None:
        _check_ranges(layout.encodings, layout.max_weight, rules.clip, rules.max_weight)
        _check_weighting(rules, layout.encodings)
        if task.plain_means is not None:
            _check_plain_means(task.plain_means, layout.encodings)
    else:  # Every weight is then 1, and every value fits, so ranges and weights tell nothing.
        _check_noise_is_wanted(rules)
    if task.validation_ratio not in (None, rules.validation_ratio):
        raise RuleError(
            f"the server asks for validation_ratio={task.validation_ratio}, but the node's "
            f"rules have validation_ratio={rules.validation_ratio}; ask for that"
        )
    for name in task.sums:
        _check_named(rules, name)
    if task.later_sum is not None:
        _check_named(rules, task.later_sum)


def check_ranges(
    joined: Ranges, clip: float | None, max_weight: int | None, *, or_wider: bool = False
) -> None:
    """Refuse ranges of the server's choosing: who exceeds them would tell it about values."""
    _check_ranges(joined.encoding, joined.max_weight, clip, max_weight, or_wider=or_wider)


def check_states(session: Session, name: str, states: Mapping[str, str | None]) -> None:
    group = group_of(session, name)
    if len({states.get(member) for member in group}) > 1:
        raise PeerError(
            f"the request continues different states for {quoted(group)}, which count as one "
            "group; name the same round's state for all of them"
        )


def _check_ranges(
    encodings: Mapping[str, TensorEncoding],
    asked_weight: int | None,
    clip: float | None,
    max_weight: int | None,
    *,
    or_wider: bool = False,
) -> None:
    def check(name: str, asked: float | None, own: float | None) -> None:
        is_wider = asked is not None and own is not None and asked > own
        if asked not in (None, own) and not (or_wider and is_wider):
            raise RuleError(
                f"the server asks for {name}={asked}, which this node has not agreed to; open the "
                f"round without it, or with the {name} that the site's operator has set"
            )

    check("max_weight", asked_weight, max_weight)
    for asked_clip in {encoding.clip for encoding in encodings.values()}:
        check("clip", asked_clip, clip)


def _check_noise_is_wanted(rules: Rules) -> None:
    """Without a budget, nothing stops the server from making the noise negligible."""
    if disclosure_of(rules).update is not UpdateLeaves.WITH_NOISE and NOISE not in rules.sums:
        raise RuleError(
            "a round with noise takes a mean without weights, which the node's rules allow "
            f"only under a budget; give every site one, or add {NOISE!r} to its sums"
        )


def _check_weighting(rules: Rules, encodings: Mapping[str, TensorEncoding]) -> None:
    """A plain mean beside a weighted one of the same values isolates a node of unusual weight."""
    for name, encoding in encodings.items():
        if encoding.weighted:
            continue
        if not name.startswith(AUX_PREFIX):
            raise RuleError(
                f"the server asks for a mean of {name!r} without weights; this site refuses it, "
                "since together with the weighted mean it could reveal a single site's update"
            )
        is_metric = f"{name}/".startswith(METRICS) or math.prod(encoding.shape) <= 1
        is_allowed = any(f"/{allowed}/" in f"{name}/" for allowed in rules.sums)
        if not is_metric and not is_allowed:
            raise RuleError(
                f"the server asks for a plain mean of {name!r}, and no part of that name is in "
                "the node's sums; weight it, or have every site add it to its rules"
            )


def _check_plain_means(own: Collection[str], encodings: Mapping[str, TensorEncoding]) -> None:
    """Otherwise the server could get each metric both ways, in two rounds."""
    asked = {name for name, encoding in encodings.items() if not encoding.weighted}
    expected = encodings.keys() & own
    if differing := asked ^ expected:
        raise RuleError(
            f"the server weights {min(differing)!r} in another way than the node's task does. "
            "Together with the usual mean, that could reveal a single site's value; leave "
            "aux_weighted out"
        )


def _check_named(rules: Rules, name: str) -> None:
    if not any(f"{name}/".startswith(f"{allowed}/") for allowed in rules.sums):
        raise RuleError(
            f"the server asks for the sum {name!r}, which the node's rules do not name; do "
            f"without it, or have every site add {name.partition('/')[0]!r} to its sums"
        )
