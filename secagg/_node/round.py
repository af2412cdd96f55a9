"""A node's side of one round, from the request to the upload."""

import os
import threading
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from .._base.errors import UsageError
from .._codec import wire
from .._codec.kinds import Kind
from .._native import gmac
from .._native.base import allocate, wipe
from .._native.vectors import SEED_BYTES, Mask, OutOfRange
from .._protocol import shares as _shares
from .._protocol.header import Header
from .._protocol.keys import RoundKeys
from .._protocol.request import Request
from .._protocol.roster import AGGREGATOR
from .._protocol.session import Session, roster_of
from .._protocol.upload import UploadFormat
from .._schemes.scheme import Progress, no_progress
from .._values import update as _update
from .._values.encoding import TensorEncoding
from .node_file import NodeFile


class RoundFacts:
    """What both sides can read about a round."""

    def __init__(self, session: Session, request: Request) -> None:
        self._session, self._request = session, request
        self._format = UploadFormat(session, request)

    @property
    def round(self) -> int:
        return self._request.round

    @property
    def tag(self) -> str:
        return self._request.tag

    @property
    def cohort(self) -> tuple[str, ...]:
        return roster_of(self._session).names(self._request.cohort)

    @property
    def encoding(self) -> Mapping[str, TensorEncoding]:
        """Each tensor's shape, dtype and words, by name. Aux vars' names start with "aux/"."""
        return MappingProxyType(self._request.layout.encodings)

    @property
    def max_weight(self) -> int | None:
        return self._request.layout.max_weight

    @property
    def upload_size(self) -> int:
        """The exact size in bytes of every upload of this round."""
        return self._format.size

    def __repr__(self) -> str:
        nodes = len(self._request.cohort)
        return f"{type(self).__name__}(round={self.round}, tag={self.tag!r}, nodes={nodes})"


class SecaggRound(RoundFacts):
    """A request that a node has checked. Get one from `Node.join`."""

    def __init__(self, file: NodeFile, request: Request, keys: RoundKeys, /) -> None:
        super().__init__(file.session, request)
        self._file, self._keys = file, keys
        self._lock = threading.Lock()
        self._precomputed: tuple[bytes, memoryview] | None = None

    @property
    def spent(self) -> bool:
        """Whether this node has already protected an update for this round and tag."""
        return self._file.is_spent(self.round, self.tag)

    def precompute(self, *, progress: Progress | None = None) -> None:
        """Do the work that needs no values. It may run in another thread while the node trains."""
        with self._lock:
            self._check_unspent()
            if self._precomputed is None:
                upload, view = allocate(self.upload_size)
                try:
                    masks = self._draw_masks(view)
                    payload = view[self._format.payload]
                    self._format.scheme.precompute(payload, masks, progress or no_progress)
                except BaseException:
                    wipe(view)
                    raise
                self._precomputed = upload, view

    def protect(
        self, values: Any, *, weight: int = 1, aux: Any = None, progress: Progress | None = None
    ) -> bytes:
        """Return the upload. It is made once only: keep it until it has arrived.

        A call that raises has sent and spent nothing, so it can be repeated with other values.
        """
        layout = self._request.layout
        sources = _update.sources(layout, values, aux, weight)
        with self._lock:
            self._check_unspent()
            precomputed, self._precomputed = self._precomputed, None
            upload, view = precomputed or allocate(self.upload_size)
            try:
                self._format.scheme.protect(
                    view[self._format.payload],
                    sources,
                    () if precomputed else self._draw_masks(view),
                    progress or no_progress,
                    precomputed=bool(precomputed),
                )
                self._authenticate(view)
                cohort = wire.bitmap(self._request.cohort)
                if not self._file.spend(self.round, self.tag, self._request.digest, cohort):
                    raise self._spent_error()
            except OutOfRange as error:
                if self._format.scheme.checks_range_first:
                    self._precomputed = precomputed
                raise _update.range_error(layout, sources, error.index) from None
            except BaseException:
                wipe(view)
                raise
        return upload

    def __del__(self) -> None:
        if unused := getattr(self, "_precomputed", None):
            wipe(unused[1])

    def _draw_masks(self, upload: memoryview) -> list[Mask]:
        """Return this node's masks, and write the shares of their seeds into the upload."""
        graph, keys = self._format.graph, self._keys
        masks = [keys.mask(neighbour) for neighbour in graph.neighbours(keys.position)]
        if graph.survives_dropouts:
            masks.insert(0, Mask(os.urandom(SEED_BYTES), subtract=False))
            upload[self._format.shares] = _shares.seal(graph, keys, [mask.seed for mask in masks])
        if self._format.scheme.masks_with_aggregator:
            masks.append(keys.mask(AGGREGATOR))
        return masks

    def _authenticate(self, upload: memoryview) -> None:
        header = Header.new(Kind.UPLOAD, self._request, self._file.identity.name)
        upload[self._format.header] = header.to_bytes()
        key = self._keys.message_key(header.kind, self._keys.position, AGGREGATOR)
        tags, message = upload[self._format.tags], upload[self._format.authenticated]
        gmac.authenticate(tags, message, key, header.nonce)

    def _check_unspent(self) -> None:
        if self.spent:
            raise self._spent_error()

    def _spent_error(self) -> UsageError:
        return UsageError(
            f"{self._file.identity.name!r} has already protected an update for round {self.round}, "
            f"tag {self.tag!r}, and a second could expose both; send the first upload again, or "
            "go on to a new round"
        )
