"""The party that opens rounds and learns their sums."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from .._base.checks import instance, text, whole
from .._base.errors import UsageError
from .._base.limits import MAX_INTEGER, MAX_NAME_BYTES
from .._protocol.identity import Identity
from .._protocol.request import NONCE_BYTES, Request
from .._protocol.session import Session, digest_of, roster_of
from .._values import tensors as _tensors
from .._values import tree
from .._values.layout import Layout
from .._values.result import Template
from .collector import Collector


class Aggregator:
    def __init__(self, session: Session, identity: Identity) -> None:
        instance("session", session, Session)
        instance("identity", identity, Identity)
        if identity.public != session.aggregator:
            raise UsageError(
                f"this identity of {identity.name!r} is not the session's aggregator; use the one "
                f"of {session.aggregator.name!r} that the session was made from"
            )
        self._session, self._identity = session, identity

    @property
    def session(self) -> Session:
        return self._session

    def __repr__(self) -> str:
        return f"Aggregator(name={self._identity.name!r})"

    def open_round(
        self,
        round: int,
        *,
        like: Any,
        tag: str = "",
        cohort: Iterable[str] | None = None,
        aux_like: Any = None,
        aux_weighted: bool | Iterable[str] = False,
        clip: float | Mapping[str, float] | None = None,
        max_weight: int | None = None,
        model: Any = None,
    ) -> Collector:
        """Fix a round's terms, and return the collector whose `.request` goes to the cohort.

        Args:
            round: the round's number. A node protects once per number and tag.
            like: an array or tensor, or a nested list or mapping of them. Updates must have its
                names, shapes and dtypes. Its values are not read.
            tag: tells apart several aggregations of one round.
            cohort: the names of the nodes that take part; all by default.
            aux_like: the same as `like`, for aux vars.
            aux_weighted: True, or the keys of `aux_like` that get a weighted mean. The others get
                a plain one.
            clip: declares abs(value) <= clip, for all tensors or by name, which halves the size
                of large float tensors. Nothing is clipped: a node beyond it gets an error.
            max_weight: the greatest weight that a node may have. `clip` needs it.
            model: the model sent out with the request. The sum then covers only nodes that got
                this same model.
        """
        members = roster_of(self._session).cohort(cohort)
        leaves, outline = tree.flatten(like)
        aux_leaves, aux_outline = (
            ({}, None) if aux_like is None else tree.flatten(aux_like, tree.AUX_PREFIX)
        )
        values = {name: _tensors.describe(name, leaf) for name, leaf in leaves.items()}
        aux = {name: _tensors.describe(name, leaf) for name, leaf in aux_leaves.items()}
        layout = Layout.plan(
            values,
            aux,
            aux_weighted=aux_weighted,
            clip=clip,
            max_weight=max_weight,
            nodes=len(members),
        )
        request = Request(
            session_digest=digest_of(self._session),
            round=whole("round", round, 0, MAX_INTEGER),
            nonce=os.urandom(NONCE_BYTES),
            tag=text("tag", tag, MAX_NAME_BYTES, in_bytes=True, may_be_empty=True),
            cohort=members,
            model_digest=b"" if model is None else tree.model_digest(model),
            layout=layout,
        )
        libraries = {name: info.library for name, info in (values | aux).items()}
        return Collector(self, request, Template(outline, aux_outline, libraries))
