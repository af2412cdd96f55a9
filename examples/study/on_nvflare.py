"""The study as an NVFlare job: see docs/guides/nvflare.md.

    python examples/study/on_nvflare.py FOLDER                # on the simulator
    python examples/study/on_nvflare.py ADMIN_KIT --user NAME  # on provisioned machines

Provisioned parties have this folder's modules installed, and their files in `local/secagg`.
"""

import argparse
from pathlib import Path

from nvflare.recipe import ProdEnv, SimEnv
from study import SITES, TERMS_FILE, open_site, run_study, set_up

from secagg.integrations.nvflare.study import StudyController, StudyExecutor, StudyRecipe


class Hub(StudyController):
    def run_study(self, sites, folder):
        run_study(sites, folder / "run")


class Clinic(StudyExecutor):
    def open_site(self, config, fl_ctx):
        return open_site(config.parent, config.stem)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "folder", type=Path, help="a new workspace or, with --user, that user's kit"
    )
    parser.add_argument("--user", help="an admin's name, such as admin@example.org")
    arguments = parser.parse_args()
    folder = arguments.folder.absolute()
    if arguments.user:
        installed = ["on_nvflare"]
        place = ProdEnv(str(folder), login_timeout=60, username=arguments.user)
    else:
        set_up(folder / "study/local/secagg")
        installed, place = [], SimEnv(clients=list(SITES), workspace_root=str(folder))
    recipe = StudyRecipe(Hub(terms=TERMS_FILE), Clinic(), min_clients=3, installed=installed)
    recipe.execute(place).get_result()
    print("The job has ended. Its models are in the server's local/secagg/run.")


if __name__ == "__main__":
    main()
