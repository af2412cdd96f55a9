"""A pinned study as a ready-made Flower app. `examples/pinned/flower` names its two halves.

The run's configuration gives `server` the absolute paths `terms`, `identity` and `out`, and a
`timeout` in seconds for each exchange. `client` takes its settings only from its own SuperNode:
`--node-config "secagg='/path/site.json' secagg-device='cuda'"`. The default device is the CPU.
"""

import logging
from collections.abc import Iterator
from pathlib import Path

from flwr.app import Context
from flwr.common import log
from flwr.serverapp import Grid, ServerApp

from ..._base.checks import real
from ..._base.errors import UsageError
from ..._study.logs import progress_to
from ..._study.site import PinnedSite
from ..._study.study import Study
from .study import GridSites, StudyApp

__all__ = ["client", "server"]


def _open_site(config: Path, context: Context) -> PinnedSite:
    return PinnedSite(config, device=context.node_config.get("secagg-device", "cpu"))


client = StudyApp(_open_site)
server = ServerApp()


@client.lifespan()
def _show_site_progress(context: Context) -> Iterator[None]:
    with progress_to(_ToFlower(), "secagg.site"):
        yield


@server.main()
def _run_study(grid: Grid, context: Context) -> None:
    terms, identity, out = (_path(context, name) for name in ("terms", "identity", "out"))
    timeout = real("timeout", context.run_config.get("timeout", 3600), above=True)
    study = Study.load(terms)
    with progress_to(_ToFlower(), "secagg.study"):
        study.run(GridSites(grid, identity=identity, terms=terms, timeout=timeout), out=out)
    log(logging.INFO, "secagg: the study has ended, and its results are in %s", out)


def _path(context: Context, name: str) -> Path:
    """Flower chooses the folder that an app runs in, where a resumed run might not look again."""
    path = context.run_config.get(name)
    if not (isinstance(path, str) and Path(path).is_absolute()):
        raise UsageError(
            f"the run's configuration needs {name}='/an/absolute/path', on the SuperLink's machine"
        )
    return Path(path)


class _ToFlower(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        log(record.levelno, "secagg: %s", self.format(record).removeprefix("secagg: "))
