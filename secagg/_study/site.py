"""A site that serves the study which its operator has accepted."""

from typing import Any

from .._base.files import PathLike, as_path
from .._node.site_folder import SiteFolder


class PinnedSite:
    """One site of a `Study`, for a transport of your own. `secagg serve` runs one over a folder.

    Its operator has run `secagg accept` with the site's data, so it needs nothing more. It computes
    only what the study says, on models that it has checked. Each message may go to a new process.
    Progress is logged to "secagg.site", at level INFO.

    Args:
        config: the site's JSON file.
        device: where it trains, as torch names it.

    Raises:
        UsageError: the file has a bad setting, the site has accepted no study, or torch cannot
            use the device.
        StorageError: the file, the key or the privacy ledger is missing or damaged.
    """

    def __init__(self, config: PathLike, *, device: Any = "cpu") -> None:
        from .worker import PinnedWorker

        site = SiteFolder.load(config)
        self._worker = PinnedWorker(as_path(config).absolute(), device)
        self._worker.check_ready(site)

    def handle(self, message: bytes) -> bytes:
        """Do what a message asks, and return the reply. A repeated message gets the same reply.

        It never raises: a refusal or a failure, too, comes back as a reply.
        """
        return self._worker.handle(message)

    def abort(self) -> None:
        """From any thread: stop the running task before its next batch."""
        self._worker.abort.set()
