"""The tutorial's own blocks, with the installed commands, over a folder and on a SuperLink.

It reads the four hospitals' real files if the clone has them beside it, and else made-up ones.
"""

import shutil

import numpy as np
import pytest

pytestmark = pytest.mark.runtime
pytest.importorskip("flwr")
pytest.importorskip("torch")

import pandas as pd  # noqa: E402
from integrations.flower_deployment import QUIET  # noqa: E402
from integrations.pinned_runs import assert_sites_hold_the_last_model  # noqa: E402
from integrations.processes import EXAMPLES, Process, loopback_namespace  # noqa: E402
from integrations.sites import key_holders  # noqa: E402
from snippets import BLOCK, runnable_blocks  # noqa: E402

PAGE = EXAMPLES.parent / "docs/start/tutorial.md"
REAL_FILES = EXAMPLES.parents[1] / "shared/data/heart-disease"
ROWS = {"cleveland": 303, "hungarian": 294, "switzerland": 123, "va": 200}


def write_made_up(path, rows):
    """The 14 fields of a `processed.*.data` file, with its two codes for a missing value."""
    draw, lines = np.random.default_rng(rows), []
    for _ in range(rows):
        age, sex, pain = draw.integers(30, 78), draw.integers(2), draw.integers(1, 5)
        pulse = draw.integers(80, 190)
        risk = (age - 54) / 14 + sex - 1 + 2 * (pain == 4) - (pulse - 135) / 30 + draw.normal()
        pressure = "?" if draw.random() < 0.1 else draw.integers(100, 180)
        chol = 0 if draw.random() < 0.2 else draw.integers(150, 350)
        angina, depression = draw.choice(["0", "1.0", "?"]), round(draw.uniform(0, 3), 1)
        disease = draw.integers(1, 5) if risk > 0 else 0
        fields = [age, sex, pain, pressure, chol, 0, 0, pulse, angina, depression, *"???", disease]
        lines.append(",".join(map(str, fields)))
    path.write_text("\n".join(lines) + "\n")


def follow_the_page(demo):
    """Run its blocks in one shell, which stops at the first error. Return all that it printed."""
    script = "".join(code for _, code in runnable_blocks(PAGE))
    with loopback_namespace() as enter:
        if not enter:
            pytest.skip("the page's fixed ports need a network namespace")
        command = [*enter, "sh", "-ec", script]
        with Process(command, log=demo.parent / "shell.log", cwd=demo, **QUIET) as shell:
            shell.wait()
    return shell.output


def assert_shown_as_on_the_page(output):
    for _, language, sample in BLOCK.findall(PAGE.read_text()):
        if language == "text":
            for line in sample.splitlines():
                assert line.removesuffix("...") in output


def test_the_tutorial_trains_over_a_folder_and_on_a_superlink(tmp_path):
    demo = tmp_path / "demo"
    demo.mkdir()
    shutil.copytree(EXAMPLES / "pinned", tmp_path / "examples/pinned")
    for site, rows in ROWS.items():
        name = f"processed.{site}.data"
        if REAL_FILES.exists():
            shutil.copy(REAL_FILES / name, demo)
        else:
            write_made_up(demo / name, rows)

    output = follow_the_page(demo)

    server, configs = demo / "server", [demo / f"sites/{site}/{site}.json" for site in ROWS]
    assert "column 'pressure'" in output.partition("\nrefused\n")[0].splitlines()[-1]
    if REAL_FILES.exists():
        assert_shown_as_on_the_page(output)

    assert_sites_hold_the_last_model(configs, server / "heart.terms", server / "run")
    accuracy = pd.read_csv(server / "run/scores.csv")["accuracy"]
    assert len(accuracy) == 1 + 20
    assert accuracy.iloc[-1] > 0.75
    for config in configs:
        log = config.with_name("serve.log").read_text()
        assert "the model of round 20 is checked" in log
        assert "the study has ended" in log
    predictions = pd.read_csv(demo / "predictions.csv")
    assert len(predictions) == ROWS["va"]
    assert (predictions["prediction"] == predictions["disease"]).mean() > 0.7

    assert "the study has ended, and its results are in" in output, output
    assert "Calibration plot" in (server / "flower-run/report.html").read_text()
    assert "secagg: round 1 of 1 is done, by 4 of 4 sites" in output
    assert_sites_hold_the_last_model(configs, server / "flower.terms", server / "flower-run")
    on_flower = pd.read_csv(server / "flower-run/scores.csv")["accuracy"]
    assert on_flower[0] == accuracy[0]  # the same first model, rows and scaling
    assert on_flower[1] > on_flower[0]
    for config in configs:
        log = config.with_name("node.log").read_text()
        assert "the model of round 1 is checked" in log
        assert "insecure" not in log.lower()
    assert key_holders(demo) == []
