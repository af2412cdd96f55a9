"""Turns a plain vector into a masked, authenticated message, and lets it leave only once.

Two messages under the same masks would show the difference of their values. So no byte reaches the
caller until the node's file holds a record of the message, and the file takes one record a round.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import NamedTuple

from .._base.errors import RangeError, StorageError
from .._codec.streams import Writable, flush, write_all
from .._native import gmac
from .._native.base import Buffer, allocate, wipe
from .._native.vectors import Mask
from .._protocol.header import Header
from .._protocol.keys import RoundKeys
from .._protocol.roster import AGGREGATOR
from .._protocol.sum_tags import tag_hash
from .._protocol.tags import BLOCK_BYTES, Tagger
from .._protocol.upload import UploadFormat
from .._schemes.scheme import Progress
from .._values.words import PlainWords
from .journal import FollowUpJournal

_TOKEN_BYTES = 16

BeforeSpending = Callable[[bytes], object]


class Draft(NamedTuple):
    """A message in the making, and a writable view of it."""

    message: bytes
    view: memoryview


class SpendRecord:
    """The record in the node's file that lets one message leave.

    Whoever makes one calls `take_back` on any exception, an interrupt included. So a caller
    either gets the message, or has spent nothing.
    """

    def __init__(self, journal: FollowUpJournal) -> None:
        self._journal, self._token = journal, os.urandom(_TOKEN_BYTES)
        self._was_tried = self.has_left = False

    def commit(self, record: Callable[[bytes], None]) -> None:
        self._was_tried = True
        record(self._token)

    def take_back(self) -> None:
        if self._was_tried and not self.has_left:
            with suppress(StorageError):  # the round then stays spent, which is safe
                self._journal.unspend(self._token)


class Sender:
    """One node's side of one message.

    Args:
        group_key: the handshake's, if the session has one.
        new_header: makes the message's header, with a fresh nonce.
        draw_masks: returns the masks with other nodes, and the sealed shares of their seeds.
    """

    def __init__(
        self,
        format: UploadFormat,
        keys: RoundKeys,
        *,
        group_key: bytes,
        new_header: Callable[[], Header],
        draw_masks: Callable[[], tuple[list[Mask], bytes]],
    ) -> None:
        self._format, self._keys, self._group_key = format, keys, group_key
        self._new_header, self._draw_masks = new_header, draw_masks
        self._precomputed: Draft | None = None

    def precompute(self, progress: Progress) -> None:
        if self._precomputed is None:
            draft = Draft(*allocate(self._format.size))
            try:
                masks, draft.view[self._format.shares] = self._masks()
                self._format.scheme.precompute(draft.view[self._format.payload], masks, progress)
            except BaseException:
                wipe(draft.view)
                raise
            self._precomputed = draft

    def send(
        self,
        words: PlainWords,
        spending: SpendRecord,
        record: Callable[[bytes], None],
        progress: Progress,
        into: Writable | None,
        before_spending: BeforeSpending | None = None,
    ) -> bytes:
        """Return the message, or write it `into` a file.

        Before either, `record` writes a token to the node's file, or raises if it may not leave.

        With `before_spending`, the whole message is made first, and that function is called with
        what this one will return. It and `into` must then keep the message where nobody can read
        it until this call has returned: a failure up to there spends nothing.
        """
        format = self._format
        if format.has_sum_tags:
            round_hash = tag_hash(self._group_key, format.digest, format.layout)
            words.tag_under(round_hash, self._keys.position)
        if into is None:
            message = self._whole(words, progress).message
            if before_spending is not None:
                before_spending(message)
            spending.commit(record)
            return message
        if self._precomputed:
            parts = _in_blocks(self._whole(words, progress).view)
        else:
            words.check_ranges()
            parts = self._streamed(words, progress)
        if before_spending is not None:
            for part in parts:
                write_all(into, part)
            before_spending(b"")
            spending.commit(record)
            return b""
        first = next(parts)
        spending.commit(record)
        spending.has_left = True
        self._write(into, first, parts)
        return b""

    def __del__(self) -> None:
        if unused := getattr(self, "_precomputed", None):
            wipe(unused.view)

    def _masks(self) -> tuple[list[Mask], bytes]:
        masks, shares = self._draw_masks()
        if self._format.scheme.masks_with_aggregator:
            masks.append(self._keys.mask(AGGREGATOR))
        return masks, shares

    def _whole(self, words: PlainWords, progress: Progress) -> Draft:
        format = self._format
        precomputed, self._precomputed = self._precomputed, None
        draft = precomputed or Draft(*allocate(format.size))
        view, header = draft.view, self._new_header()
        try:
            masks: Sequence[Mask] = ()
            if not precomputed:
                masks, view[format.shares] = self._masks()
            payload = view[format.payload]
            format.scheme.protect(payload, words, masks, progress, precomputed=bool(precomputed))
            view[format.header] = header.to_bytes()
            gmac.authenticate(
                view[format.tags], view[format.authenticated], self._key, header.nonce
            )
        except BaseException as error:
            if precomputed and isinstance(error, RangeError) and format.scheme.checks_range_first:
                self._precomputed = precomputed
            else:
                wipe(view)
            raise
        return draft

    def _streamed(self, words: PlainWords, progress: Progress) -> Iterator[Buffer]:
        header, (masks, shares) = self._new_header(), self._masks()
        tagger = Tagger(self._key, header.nonce)
        payload = self._format.scheme.stream(words, masks, progress)
        # The first part is made before the round is spent: under Joye-Libert it is all the work.
        first: list[Buffer] = [header.to_bytes() + next(payload)]
        for part in chain(first, payload):
            tagger.update(part)
            yield part
        tagger.update(shares)
        yield shares + tagger.finish()

    def _write(self, into: Writable, first: Buffer, rest: Iterator[Buffer]) -> None:
        try:
            write_all(into, first)
            for part in rest:
                write_all(into, part)
            flush(into)
        except OSError as error:
            raise StorageError(
                f"the {self._format.kind.label} was cut short: {error}. Part of it may have left, "
                "so it cannot be made again; this node sits the round out"
            ) from error

    @property
    def _key(self) -> bytes:
        return self._keys.message_key(self._format.kind, self._keys.position, AGGREGATOR)


def _in_blocks(message: memoryview) -> Iterator[Buffer]:
    return (message[at : at + BLOCK_BYTES] for at in range(0, len(message), BLOCK_BYTES))
