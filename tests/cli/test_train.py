import json
import os
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from secagg._cli.train import STRATEGY_NAMES
from secagg.federation import STRATEGIES

SITES = ("Genève", "Lyon", "Zürich")
TRAIN = "train t.csv --site site --label ill"
PLAN = """
import torch
from secagg.training import TrainingPlan

class Mine(TrainingPlan):
    def init_model(self):
        print("building")
        return torch.nn.Linear(self.model_args["features"], self.model_args["classes"])

    def init_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), lr=0.5)

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.model(batch[0]), batch[1])
"""


def rows(sites=SITES):
    """Separable, but only after standardising: the columns' scales are far apart."""
    for number, (a, b) in enumerate(np.random.default_rng(0).normal(size=(300, 2))):
        yield f"{sites[number % 3]},{5000 + 1000 * a:.2f},{b / 100:.5f},{int(a + b > 0)}"


def write(sites=SITES):
    Path("t.csv").write_text("\n".join(["site,cost,dose,ill", *rows(sites)]), encoding="utf-8")


@pytest.fixture
def train(secagg):
    write()
    return lambda options="", start=TRAIN: json.loads(secagg(f"{start} --json {options}"))


def test_it_offers_every_strategy():
    assert {*STRATEGY_NAMES} == {*STRATEGIES}


@pytest.mark.parametrize("strategy", STRATEGY_NAMES)
def test_each_strategy_learns(train, strategy):
    facts = train(f"--strategy {strategy} --rounds 8")
    assert facts["accuracy"] >= 0.9
    assert facts["sites"]["site1"] == {"name": "Genève", "training_rows": 80, "held_out_rows": 20}


def test_schemes_agree_and_seeds_differ(train):
    lom, jl, plain = (train(f"--rounds 2 --scheme {scheme}") for scheme in ("lom", "jl", "plain"))
    assert lom["accuracy"] == jl["accuracy"] == plain["accuracy"]
    assert train("--rounds 2 --seed 1")["features"] != lom["features"]


def test_a_file_from_a_spreadsheet_trains_like_the_clean_one(train, secagg):
    clean = train("--rounds 2")
    body = [row.replace(",", ";").replace(".", ",") for row in rows()]
    lines = ["Study 7;;;", "", " SITE;cost ;dose;Ill", "Lyon;?;0,1;1", ";;;", *body, "Lyon;1;1;NA"]
    Path("t.csv").write_bytes("\r\n".join(lines).encode("cp1252"))
    messy = train("--rounds 2")
    assert "dropped 2 of 302 rows" in secagg.err
    assert messy == clean | {"dropped_rows": 2, "notes": messy["notes"]}
    assert messy["columns"] == ["cost", "dose"]


def test_one_file_per_site_with_or_without_a_header(train):
    whole = train("--rounds 2")
    files = " ".join(f"{site}.csv" for site in reversed(SITES))
    for header, options in ((["cost,dose,ill"], "--label ill"), ([], "--label 3 --no-header")):
        for site in SITES:
            own = [row.partition(",")[2] for row in rows() if row.startswith(site)]
            Path(f"{site}.csv").write_text("\n".join(header + own))
        split = train(f"--rounds 2 {options}", start=f"train {files}")
        assert (split["accuracy"], split["sites"]) == (whole["accuracy"], whole["sites"])


def test_a_resumed_run_ends_like_an_unbroken_one(train, secagg):
    unbroken = train("--rounds 4 --out whole")
    train("--rounds 2 --out parts")
    assert "--resume" in secagg.fails(f"{TRAIN} --rounds 4 --out parts")
    secagg.fails(f"{TRAIN} --rounds 4 --out parts --resume --seed 1")
    assert train("--rounds 4 --out parts --resume") == unbroken
    np.testing.assert_equal(*(load_file(f"{run}/last.safetensors") for run in ("whole", "parts")))
    Path("t.csv").write_bytes(Path("t.csv").read_bytes() + b"\nLyon,1,1,1")
    assert "differs in its rows" in secagg.fails(f"{TRAIN} --rounds 5 --out parts --resume")


def test_the_kept_files_are_enough_to_predict(train):
    train("--rounds 8 --out run")
    recipe = json.loads(Path("run/features.json").read_text())
    model = load_file("run/best.safetensors")
    table = np.array([row.split(",")[1:] for row in rows()], float)
    mean, scale = ([feature[key] for feature in recipe["features"]] for key in ("mean", "scale"))
    x = (table[:, :2] - mean) / scale
    hidden = np.maximum(x @ model["hidden.weight"].T + model["hidden.bias"], 0)
    outputs = (
        x @ model["linear.weight"].T + model["linear.bias"] + hidden @ model["output.weight"].T
    )
    assert (np.array(recipe["classes"], float)[outputs.argmax(1)] == table[:, 2]).mean() > 0.9


def test_a_site_name_is_never_a_path_or_a_formula(train):
    write(("../../escape", "=cmd()", "x" * 300))
    facts = train("--rounds 1 --out deep/er/run")
    assert facts["sites"]["site2"]["name"] == "=cmd()"
    written = [path for path in Path().rglob("*") if path.is_file() and path.name != "t.csv"]
    assert Path("deep/er/run/scores.csv") in written
    for path in written:
        assert path.is_relative_to("deep/er/run")
        assert not any(
            name in os.fsencode(path) + path.read_bytes() for name in (b"=cmd", b"escape")
        )


def test_the_users_own_plan(train, secagg):
    Path("plan.py").write_text(PLAN)
    assert train("--plan plan.py --rounds 3 --out run")["accuracy"] >= 0.9
    assert load_file("run/last.safetensors").keys() == {"weight", "bias"}
    Path("plan.py").write_text(PLAN.replace("print", "str") + "class Other(Mine): pass")
    assert "plan.py:CLASS" in secagg.fails(f"{TRAIN} --plan plan.py")
    assert "accuracy: " in secagg(f"{TRAIN} --plan plan.py:Other --rounds 1")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def", "SyntaxError"),
        ("", "defines no subclass"),
        (PLAN.replace('print("building")', "return 3"), "init_model"),
        (PLAN.replace("print", "str").replace("batch[0]", "batch[7]"), "IndexError"),
    ],
)
def test_a_broken_plan_is_one_line(train, secagg, source, message):
    Path("plan.py").write_text(source)
    assert message in secagg.fails(f"{TRAIN} --plan plan.py")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train t.csv --label ill", "--site"),
        ("train t.csv ./t.csv --label ill", "twice"),
        ("train t.csv --site site --label sick", "no column 'sick'"),
        (f"{TRAIN} --resume", "--out"),
        (f"{TRAIN} --rounds 0", "--rounds"),
        (f"{TRAIN} --held-out 20", "--held-out"),
        (f"{TRAIN} --min-nodes 4", "the data has 3"),
        (f"{TRAIN} --out t.csv", "t.csv"),
    ],
)
def test_mistakes(train, secagg, line, message):
    assert message in secagg.fails(line)


def test_two_sites_must_be_asked_for(train, secagg):
    write(("a", "b", "b"))
    assert "--min-nodes 2" in secagg.fails(TRAIN)
    assert len(train("--min-nodes 2 --rounds 1")["sites"]) == 2
