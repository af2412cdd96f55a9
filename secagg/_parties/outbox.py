"""The replies that a site has made, on disk, so that a repeated message gets the same bytes.

A node makes one upload for each round, and a transport can lose it. Making another is never safe,
but sending the same bytes again tells the server nothing new. A reply is stored in three steps:

1. It is written to a draft that has no name, and all else that the round must keep is stored. If
   the disk is full, nothing has been spent.
2. The budget is debited, and the round is spent in the node's file.
3. The draft gets its name. From here on the round is never taken back.

Only named files are served. A crash between the last two steps leaves a spent round with no reply,
and that request is refused from then on.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import BinaryIO

from .._base.files import locked, make_folder, new_stream
from .._codec import wire
from .._node.node import Node, file_of
from .run_files import RunFiles, run_of

FOLDER = "secagg-outbox"  # beside the node's file


class Outbox:
    def __init__(self, node: Node) -> None:
        folder = file_of(node).parent / FOLDER
        self.replies = RunFiles(folder, run_of(node), ".reply")
        # A node's name is the user's text, so it never becomes a path.
        self._lock = folder / f"{wire.sha256(node.name.encode()).hex()[:16]}.lock"
        self._run_lock = folder / f"{run_of(node)}.lock"

    def path(self, request_id: str, part: str = "") -> Path:
        """Where the reply is, if there is one."""
        return self.replies.path(request_id, part)

    @contextmanager
    def one_at_a_time(self) -> Iterator[None]:
        """Hold this while a request of the run is worked on.

        A copy of the request that arrives meanwhile then waits for the reply. It trains nothing,
        and pays nothing. Other runs go on.
        """
        make_folder(self.replies.folder)
        with locked(self._run_lock):
            yield

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold this from looking for a reply until a new one has its name.

        Of two copies of a message that were both admitted, the second then finds the first one's
        reply. The node's file alone is what keeps a round to one upload.
        """
        make_folder(self.replies.folder)
        with locked(self._lock):
            yield

    def draft(self, path: Path) -> AbstractContextManager[BinaryIO]:
        """A file that takes the name `path` if the block ends without an error."""
        return new_stream(path, private=True)
