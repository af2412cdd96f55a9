"""The example's NVFlare job, with sites that stop in mid-round, so that a test can kill there."""

import os
import shutil
import threading
from pathlib import Path

import on_nvflare
from plan import Segmenter
from study import run_study
from volumes import site_data

from secagg.federation import StudySite

SHARED = Path(os.environ["SHARED_FOLDER"])
HELD_AFTER = {"west": 1, "north": 2}  # rounds


class Hub(on_nvflare.Hub):
    def run_study(self, sites, folder):
        for rounds in (1, 2, 3):
            run_study(sites, folder / "run", rounds)
            shutil.copy(folder / "run/last.safetensors", SHARED / f"after-{rounds}")


class HeldData:
    def __init__(self, name):
        self._name = name

    def __iter__(self):
        if (SHARED / f"after-{HELD_AFTER.get(self._name)}").exists():
            (SHARED / f"{self._name}-is-held").touch()
            threading.Event().wait()
        return iter(site_data(self._name))


class Clinic(on_nvflare.Clinic):
    def open_site(self, config, fl_ctx):
        return StudySite(config, HeldData(config.stem), plans=[Segmenter])
