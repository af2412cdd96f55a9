"""Throwaway sites for Flower's simulation runtime, whose nodes have no files of their own."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from flwr.app import ConfigRecord, Context

from ..._node.site_folder import SiteFolder

WARNING_TEXT = "secagg: this is a simulation with throwaway keys, and it protects nothing"
_FILES = "secagg-simulation"


def is_simulated(context: Context) -> bool:
    """Whether the node has the settings that the simulation runtime gives, and no others."""
    return context.node_config.keys() == {"partition-id", "num-partitions"}


@contextmanager
def simulated_site(context: Context) -> Iterator[SiteFolder]:
    """Any worker may get a node's next message, so its files travel in the node's context."""
    with TemporaryDirectory(prefix="secagg-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        for relative, data in context.state.pop(_FILES, {}).items():
            assert isinstance(data, bytes)
            (folder / relative).parent.mkdir(parents=True, exist_ok=True)
            (folder / relative).write_bytes(data)
        try:
            yield SiteFolder.throwaway(folder, f"site-{int(context.node_config['partition-id'])}")
        finally:
            files = [path for path in folder.rglob("*") if path.is_file()]
            context.state[_FILES] = ConfigRecord(
                {str(path.relative_to(folder)): path.read_bytes() for path in files}
            )
