"""A pinned study as a ready-made NVFlare job. `examples/pinned/nvflare` names its two halves."""

from pathlib import Path

from nvflare.apis.fl_context import FLContext

from ..._base.files import read_file
from ..._link.remote import RemoteSites
from ..._study.site import PinnedSite
from ..._study.study import Study
from .study import StudyController, StudyExecutor

__all__ = ["PinnedController", "PinnedExecutor"]


class PinnedController(StudyController):
    """Runs the study that the terms pin, or resumes it. Paths start at the server's `local/secagg`.

    Args:
        terms: the terms file that the sites have accepted. A plan's file is found from its folder.
        out: the folder for the results and the server's state.
        identity: the server's private key file.
        timeout: the wait, in seconds, for each exchange. A slower site counts as dropped.
    """

    def __init__(
        self, *, terms: str, out: str, identity: str = "server.key", timeout: float = 3600
    ) -> None:
        super().__init__(terms=terms, identity=identity, timeout=timeout)
        self._out = str(out)

    def run_study(self, sites: RemoteSites, folder: Path) -> None:
        """Run the study to its end, with its progress in the server's log."""
        assert self._terms is not None
        Study.load(folder / self._terms).run(sites, out=folder / self._out)
        self.info(f"the study has ended, and its results are in {folder / self._out}")


class PinnedExecutor(StudyExecutor):
    """Serves the study that the site's operator has accepted. It takes nothing from the job.

    It trains on the CPU, unless the site's `local/secagg/device` names another device, as `cuda`.
    """

    def open_site(self, config: Path, fl_ctx: FLContext) -> PinnedSite:
        """Return the site, on its own device."""
        choice = config.with_name("device")
        device = read_file(choice).decode().strip() if choice.exists() else "cpu"
        return PinnedSite(config, device=device)
