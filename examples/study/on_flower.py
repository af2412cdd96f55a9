"""The study as a Flower app: see docs/guides/flower.md. pyproject.toml names its two halves."""

from pathlib import Path

from flwr.serverapp import ServerApp
from study import keys, open_site, run_study

from secagg.integrations.flower.study import GridSites, StudyApp

server = ServerApp()
client = StudyApp(lambda config, context: open_site(config.parent, config.stem))


@server.main()
def main(grid, context):
    folder = Path(context.run_config["folder"])
    run_study(GridSites(grid, **keys(folder)), folder / "flower-run", context.run_config["rounds"])
