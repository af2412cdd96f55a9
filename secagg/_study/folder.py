"""A study's messages as files in one folder, which may be shared or synchronised in any way.

Only whole files are written and read. Each has one writer, which is also the one to remove it, so
nothing rests on locks. A file gets its name by a rename. A program that synchronises may still show
a part of one, so each ends with a checksum, and is passed over until that fits.

    <terms>-<site>-<id>.message   from the server
    <terms>-<site>-<id>.reply     from the site, which removes it once the message is gone
    <terms>.finished              from the server: the study is over
"""

import logging
import os
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from .._base.checks import quoted
from .._base.errors import PeerError, StorageError
from .._base.files import make_folder, patiently, remove_file
from .._codec import wire
from .._codec.kinds import Kind
from .._link.messages import wait_for
from .._parties.abandoned import unless_abandoned
from .._protocol.session import Terms

server_log, site_log = logging.getLogger("secagg.study"), logging.getLogger("secagg.site")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 1.0  # seconds between two looks into the folder
_FIRST_NOTICE, _NOTICE_EVERY = 5, 60  # seconds of waiting


class ExchangeFolder:
    """Several studies can share one."""

    def __init__(self, folder: Path, terms: Terms) -> None:
        make_folder(folder, private=False)
        self._folder, self._prefix = folder, terms.fingerprint[:16]
        # A site's name is the user's text, so its number stands for it.
        names = sorted(node.name for node in terms.nodes)
        self._stems = {name: f"{self._prefix}-{number}" for number, name in enumerate(names, 1)}
        self._finished = folder / f"{self._prefix}.finished"

    def finish(self) -> None:
        _write(self._finished, b"")

    def exchange(
        self, messages: Mapping[str, bytes], timeout: float
    ) -> Iterator[tuple[str, bytes]]:
        """For the server: yield the replies that come in time."""
        for pattern in (f"{self._prefix}-*.message*", f"{self._prefix}.finished*"):
            for path in list(self._folder.glob(pattern)):  # An earlier server has left it.
                remove_file(path)
        timeout = wait_for(messages, timeout)
        # The time keeps a site's messages in order, and the rest keeps a stale reply from fitting.
        label = f"{time.time_ns():020}{secrets.token_hex(8)}"
        waiting = {name: self._folder / f"{self._stems[name]}-{label}.message" for name in messages}
        wait = _Wait()
        try:
            for name, path in waiting.items():
                _write(path, messages[name])
            while True:
                for name, path in list(waiting.items()):
                    if (reply := _read(path.with_suffix(".reply"))) is not None:
                        remove_file(waiting.pop(name))
                        yield name, reply
                if not waiting or wait.seconds >= timeout:
                    return
                wait.pause(server_log, quoted(waiting))
        finally:
            for path in waiting.values():
                remove_file(path)

    def serve(self, name: str, handle: Callable[[bytes], bytes]) -> None:
        """For a site: answer each of its messages, until the study is over."""
        wait = _Wait()
        while True:
            is_over = _exists(self._finished)  # Looked at first, so that no message is missed.
            if self._answer_next(self._stems[name], handle):
                wait = _Wait()
            elif is_over:
                return
            else:
                wait.pause(site_log, "the server")

    def _answer_next(self, stem: str, handle: Callable[[bytes], bytes]) -> bool:
        for reply in list(self._folder.glob(f"{stem}-*.reply")):
            if not _exists(reply.with_suffix(".message")):
                with suppress(StorageError):  # It may be another writer's.
                    remove_file(reply)
        for path in sorted(self._folder.glob(f"{stem}-*.message")):
            reply = path.with_suffix(".reply")
            if not _exists(reply) and (message := _read(path)) is not None:
                with unless_abandoned(lambda: not _exists(path)):  # noqa: B023 (it ends the loop)
                    _write(reply, handle(message))
                return True
        return False


class _Wait:
    """Pauses that grow, and now and then a line that says what for."""

    def __init__(self) -> None:
        self._start, self._pause, self._next_notice = time.monotonic(), _FIRST_PAUSE, _FIRST_NOTICE

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start

    def pause(self, log: logging.Logger, whom: str) -> None:
        if self.seconds >= self._next_notice:
            log.info("waiting for %s, for %d s so far", whom, self.seconds)
            self._next_notice = int(self.seconds) + _NOTICE_EVERY
        time.sleep(self._pause)
        self._pause = min(1.2 * self._pause, _LONGEST_PAUSE)


def _exists(path: Path) -> bool:
    return patiently(path.exists)  # A Windows share denies access to a file that is being removed.


def _write(path: Path, content: bytes) -> None:
    """Not by `write_file`, which clears away drafts that it takes for abandoned by their locks."""
    draft = path.with_name(f"{path.name}.part")
    try:
        with draft.open("wb") as file:
            file.writelines(wire.checksummed([Kind.EXCHANGE_FILE.prefix(), content]))
            file.flush()
            os.fsync(file.fileno())
        patiently(draft.replace, path)
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror}") from error


def _read(path: Path) -> bytes | None:
    """None until the file is there, and whole."""
    try:
        reader = wire.open_checksummed(patiently(path.read_bytes), Kind.EXCHANGE_FILE)
    except (FileNotFoundError, PeerError):
        return None
    except OSError as error:
        raise StorageError(f"cannot read {path}: {error.strerror}") from error
    return reader.raw(reader.remaining)
