import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from secagg.federation import Experiment
from secagg.training import TrainingArgs

ROOT = Path(__file__).parents[2]
DATA = ROOT.parent / "shared" / "data" / "heart-disease"
EXAMPLE = ROOT / "examples" / "heart_disease.py"

pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="needs the four hospitals' files")


def test_one_round_on_the_hospitals_rows_learns():
    example = runpy.run_path(EXAMPLE)
    hospitals = {name: example["load_hospital"](DATA, name) for name in example["HOSPITALS"]}
    rows = [len(each["train"]) + len(each["test"]) for each in hospitals.values()]
    assert rows == [303, 261, 46, 130]
    args = TrainingArgs(num_updates=20, batch_size=16, learning_rate=0.1)
    assert Experiment(example["LogisticRegression"], hospitals, args=args).run(1).score > 0.65


@pytest.mark.long
def test_the_benchmark_matches_the_published_accuracy_under_each_scheme():
    command = [sys.executable, EXAMPLE, DATA]
    out = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    rows = np.array(re.findall(r"(\d+) training rows, (\d+) test", out), int)
    assert rows.sum(1).tolist() == [303, 261, 46, 130]

    scores = np.array(re.findall(r"^ +\d+ (\S+) (\S+) (\S+)$", out, re.MULTILINE), float)
    assert scores.shape == (5, 3)
    assert all(0.70 <= mean <= 0.79 for mean in scores.mean(0))
    right = np.round(scores * rows[:, 1].sum())
    assert np.abs(right[:, 1:] - right[:, :1]).max() <= 1
