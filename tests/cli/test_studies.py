"""A pinned study from the command line: draft, rehearse, accept, run, predict and audit."""

import csv
import io
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pinned_sites import NAMES, PLAN, clinic_lines, on_plan, on_tables, write_study
from safetensors.numpy import load_file

from secagg import PinnedSite, Study, Terms, UsageError
from secagg._base.openssl import new_sha256
from secagg._protocol.agreement import study_of
from secagg._protocol.pinned_study import PinnedStudy
from secagg._study.data_digest import digest_data
from secagg._study.state import StudyState
from secagg._study.tables.plans import TablePlan
from secagg._study.training import server
from secagg._study.training.course import Course
from secagg._study.training.rows import TableRows, extract_for
from secagg.federation import Experiment

TABLES = "a.csv b.csv c.csv"


def set_up(secagg, text, rules="", plan=PLAN):
    """Return the start of the command with which site `a` accepts."""
    write_study(Path(), text, plan)
    for name in NAMES:
        secagg(f"site {name} {rules}")
    secagg("identity server -o server.key")
    secagg("terms a.pub b.pub c.pub --aggregator server.pub --study study.toml -o s.terms")
    return f"accept s.terms --fingerprint {Terms.load('s.terms').fingerprint} --site a.json"


def predictions(secagg, more=""):
    return list(csv.DictReader(io.StringIO(secagg(f"predict run a.csv {more}"))))


def test_a_draft_quotes_only_common_levels_and_runs(secagg):
    for seed, name in enumerate(NAMES):
        table = pd.read_csv(io.StringIO("\n".join(clinic_lines(seed))))
        table.insert(0, "patient id", range(7001, 7061))
        table.insert(1, "remark", [f"seen by Dr Secret{row}" for row in range(60)])
        table.insert(2, 'the "größe", cm', 150.25 + table.index)
        table.insert(3, "smoker", table.index % 2)
        table.insert(4, "pain", table.index % 4)
        table.to_csv(f"{name}.csv", index=False)
    table.loc[:3, "ward"] = "leprosy"
    table.to_csv("rare.csv", index=False)
    text = secagg("draft rare.csv")
    for private in "leprosy", "Secret", "7001", "150.25", str(table["pressure"].max()):
        assert private not in text
    assert 'levels = ["a", "b", "c"] }  # it has rarer levels too' in text
    assert '# "patient id" is left out' in text
    assert [line.split()[0] for line in text.splitlines() if "are codes" in line] == ["pain"]
    Path("study.toml").write_text(text.replace("rounds = 20", "rounds = 1"))
    assert "accuracy" in secagg(f"run study.toml {TABLES} --out run")
    used = {
        each["column"] for each in json.loads(Path("run/features.json").read_text())["features"]
    }
    assert used == {'the "größe", cm', "smoker", "pain", "age", "pressure", "sex", "ward"}


@pytest.mark.parametrize("first", ["Mary Major,63,female,x", "Mary Major,old,female,x"])
def test_a_draft_does_not_take_a_patient_for_the_header(secagg, first):
    rows = [f"P{row},{40 + row},{('female', 'male')[row % 2]},{'yz'[row % 2]}" for row in range(20)]
    Path("a.csv").write_text("\n".join([first, *rows]))
    assert "--no-header" in secagg.fails("draft a.csv")
    assert "Mary" not in secagg.out + secagg.err + secagg("draft a.csv --no-header")


def test_a_rehearsal_learns_what_the_same_study_learns_unprotected(secagg):
    data = write_study(Path(), on_tables(8))
    said = secagg(f"run study.toml {TABLES} --out run")
    assert "round 8 of 8 is done, by 3 of 3 sites" in secagg.err
    assert sorted(path.name for path in Path("run").iterdir()) == [
        *(
            "best.safetensors",
            "calibration.csv",
            "features.json",
            "last.safetensors",
            "report.html",
            "scores.csv",
            "scores.png",
            "states",
        )
    ]
    set_up(secagg, on_tables(8))
    course = Course(Terms.load("s.terms"))
    rows = {n: TableRows.of(course, extract_for(course, data[n], {}), n) for n in NAMES}
    pooled = np.concatenate([each.features[each.is_training] for each in rows.values()])
    scaling = {"mean": pooled.mean(0).tolist(), "scale": pooled.std(0).tolist()}
    state = StudyState.of(1, {"scaling": scaling}, {})
    plain = Experiment(
        TablePlan,
        {name: each.scaled(course, state) for name, each in rows.items()},
        model_args=course.model_args,
        scheme="plain",
    ).run(8, progress=False)
    assert f"accuracy: {plain.score:.4g}" in said
    for name, values in load_file("run/last.safetensors").items():
        np.testing.assert_allclose(values, plain.parameters[name], atol=1e-4)
    right = [row["prediction"] == row["ill"] for row in predictions(secagg, "--keep ill")]
    assert np.mean(right) > 0.85
    assert "holds another run" in secagg.fails(f"run study.toml {TABLES} --out run")
    Path("new.csv").write_text("age,pressure,sex,ward\n50,120,male,a\n50,16,male,a\n")
    secagg("predict run new.csv")
    assert "range of 60 to 260 in 1 rows, the first on line 3" in secagg.err


def test_a_number_is_predicted_and_scored_in_its_own_unit(secagg):
    write_study(Path(), on_tables(15, label="pressure"))
    said = secagg(f"run study.toml {TABLES} --out run")
    rows = predictions(secagg, "--keep pressure")
    error = np.mean([abs(float(row["prediction"]) - float(row["pressure"])) for row in rows])
    score = pd.read_csv("run/scores.csv")["mae"].iloc[-1]
    assert 3 < error < 6
    assert 3 < score < 6
    assert f"mae: {score:.4g}" in said


def test_a_plan_of_ones_own_gets_the_columns_and_its_model_args(secagg):
    plan = """
import torch
from secagg.training import TrainingPlan

class Net(TrainingPlan):
    output_kind = "logits"

    def init_model(self):
        features, width, classes = (self.model_args[n] for n in ("features", "width", "classes"))
        layers = torch.nn.Linear(features, width), torch.nn.Linear(width, classes)
        return torch.nn.Sequential(*layers)

    def init_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), lr=0.3)

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.model(batch[0]), batch[1])
"""
    write_study(Path(), on_tables(8, 'plan = "plan.py:Net"\nmodel_args = { width = 3 }'), plan)
    secagg(f"run study.toml {TABLES} --out run")
    assert "pass it as --plan" in secagg.fails("predict run a.csv")
    rows = predictions(secagg, "--keep ill --plan plan.py")
    assert np.mean([row["prediction"] == row["ill"] for row in rows]) > 0.85


def test_a_rehearsal_resumes_on_the_same_data_only(secagg, monkeypatch):
    write_study(Path(), on_tables(3))
    assert "cannot read" in secagg.fails("run study.toml a.csv b.csv typo.csv --out whole")
    secagg(f"run study.toml {TABLES} --out whole")
    train = server.PinnedLoop._train

    def interrupted(self, number):
        if number == 3:
            raise KeyboardInterrupt
        return train(self, number)

    with monkeypatch.context() as patched:
        patched.setattr(server.PinnedLoop, "_train", interrupted)
        assert secagg.run(f"run study.toml {TABLES} --out run") == 130
    lines = Path("a.csv").read_text()
    Path("a.csv").write_text(lines + "50,120,male,a,no\n")
    assert "on other data" in secagg.fails(f"run study.toml {TABLES} --out run")
    Path("a.csv").write_text(lines)
    secagg(f"run study.toml {TABLES} --out run")
    assert "round 2 of 3" not in secagg.err
    for name, values in load_file("run/last.safetensors").items():
        np.testing.assert_allclose(values, load_file("whole/last.safetensors")[name], atol=1e-4)


def test_a_rehearsal_shows_a_plans_own_error_and_leaves_its_folder_free(tmp_path):
    data = write_study(tmp_path, on_plan(), PLAN.replace("batch[1])", "batch[2])"))
    with pytest.raises(UsageError, match="site 'a' failed: IndexError"):
        Study.load(tmp_path / "study.toml").run(data, out=tmp_path / "run")
    write_study(tmp_path, on_plan())
    result = Study.load(tmp_path / "study.toml").run(data, out=tmp_path / "run")
    assert len(result.training.table) == 4


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ("study.toml", "name each site's data"),
        ("study.toml a.csv b.csv", "needs three sites"),
        ("study.toml a.csv b.csv ./a.csv", "given twice"),
        (f"study.toml {TABLES} --folder x", "no --identity"),
        ("s.terms --identity server.key --folder x", "needs --identity, --folder and --out"),
        ("s.terms --identity a.key --folder x --out run", "not the session's aggregator"),
    ],
)
def test_run_names_what_is_wrong(secagg, arguments, error):
    set_up(secagg, on_tables())
    assert error in secagg.fails(f"run {arguments}")


def test_accept_shows_the_study_and_the_sites_own_figures_and_sets_its_rules(secagg):
    more = 'strategy = "scaffold"\nargs = { validation_ratio = 0.25, metrics = ["pooled_roc_auc"] }'
    accept = set_up(secagg, on_tables(more=more))
    Path("a.csv").write_text(
        "Name;ILL;Age;pressure;sex;ward\nAnn;yes;40;0;Female;a\nBo;no;61,5;120;male;?\n"
        "Cy;no;70;140;male;c\nDi;;80;150;male;c\n"
    )
    said = secagg(f"{accept} --data a.csv")
    for line in (
        "pressure: a number from 60 to 260, in mmHg; '0' means missing",
        "rows: 3",
        "age: median 61.5",
        "pressure: median 130; 1 missing",
        "ward: 1 'a', 0 'b', 1 'c'; 1 missing",
        "note: 1 rows lack the label 'ill'",
    ):
        assert line in said
    assert "Ann" not in said
    config = json.loads(Path("a.json").read_text())
    assert (config["validation_ratio"], config["sums"]) == (0.25, ["scaffold", "pooled_roc_auc"])
    assert "other data" not in secagg(f"{accept} --data a.csv")
    assert "accepted these terms with other data" in secagg(f"{accept} --data b.csv")
    with pd.ExcelWriter("a.xlsx") as book:
        pd.read_csv("b.csv").to_excel(book, sheet_name="all", index=False)
        pd.read_csv("b.csv")[1:].to_excel(book, sheet_name="less", index=False)
    secagg(f"{accept} --data a.xlsx --sheet all")
    assert "with other data" in secagg(f"{accept} --data a.xlsx --sheet less")
    assert "sheet: less" in secagg("audit a.json")


@pytest.mark.parametrize(
    ("column", "more", "scale", "said"),
    [
        ('{ type = "number" }', "", 1e-9, "too narrow to be scaled"),
        ('{ type = "number" }', "", 1e12, "It needs a range"),
        ('{ type = "number", range = [0, 1e6] }', "noise = { epsilon = 3 }", 1, "learn little"),
        (
            '{ type = "number", range = [0, 99] }',
            "noise = { epsilon = 3, max_rows = 9 }",
            1,
            "higher max_rows",
        ),
    ],
)
def test_accept_says_when_a_column_does_not_suit_its_study(secagg, column, more, scale, said):
    text = on_tables(more=f"check_model = false\n{more}")
    accept = set_up(secagg, text.replace("[training]", f"x = {column}\n[training]"))
    pd.read_csv("a.csv").assign(x=lambda table: table["age"] * scale).to_csv("a.csv", index=False)
    status = secagg.run(f"{accept} --data a.csv")
    assert said in (secagg.err if status else secagg.out)
    assert status == (said != "learn little")


@pytest.mark.parametrize(
    ("rules", "error"),
    [("--epsilon 2", "past its budget of 2"), ("--epsilon 9 --unit site", "protects rows only")],
)
def test_a_site_accepts_no_study_that_its_budget_cannot_pay_for(secagg, rules, error):
    accept = set_up(secagg, on_tables(more="check_model = false\nnoise = { epsilon = 3 }"), rules)
    assert error in secagg.fails(f"{accept} --data a.csv")


@pytest.mark.parametrize(
    ("line", "error"),
    [
        (
            "50,16.2,male,a,no",
            "line 3, column 'pressure': 16.2 is not a number from 60 to 260, in mmHg",
        ),
        ("999,120,male,a,no", "line 3, column 'age': 999 is not"),
        ("old,120,male,a,no", "line 3, column 'age': 'old' is no number"),
        ("50,120,M,a,no", "line 3, column 'sex': 'M' is none of the study's levels"),
    ],
)
def test_accept_refuses_a_value_that_the_study_does_not_allow(secagg, line, error):
    accept = set_up(secagg, on_tables())
    lines = clinic_lines(0)
    Path("a.csv").write_text("\n".join([*lines[:2], line, *lines[2:]]))
    assert error in secagg.fails(f"{accept} --data a.csv")
    assert "terms" not in json.loads(Path("a.json").read_text())
    assert "has accepted no study" in secagg.fails("serve a.json --folder x")


def test_accept_needs_the_data_and_the_very_plan_and_runs_that_only_after_consent(secagg):
    plan = PLAN + "\nimport os\nif 'ACCEPTING' in os.listdir(): os.mkdir('ran')"
    accept = set_up(secagg, on_plan(), plan=plan)
    sys.modules.pop(f"secagg_plan_{new_sha256(plan.encode()).hexdigest()}")
    Path("ACCEPTING").touch()
    Path("other.py").write_text(plan + "\n")
    assert "--data" in secagg.fails(accept)
    assert "pass it as --plan" in secagg.fails(f"{accept} --data a.pt")
    assert "is not the study's plan" in secagg.fails(f"{accept} --data a.pt --plan other.py")
    assert "holds the site's state" in secagg.fails(f"{accept} --data . --plan plan.py")
    assert "nothing was accepted" in secagg.fails(
        "accept s.terms --site a.json --data a.pt --plan plan.py"
    )
    assert not Path("ran").exists()
    secagg(f"{accept} --data a.pt --plan plan.py")
    assert Path("ran").exists()


def test_a_folder_of_data_is_covered_file_by_file(secagg):
    folder = Path("images")
    (folder / "more").mkdir(parents=True)
    (folder / "more" / "one").write_bytes(b"1")
    digests = [digest_data(folder)]
    time.sleep(0.02)
    written = (folder / "more" / "one").stat().st_mtime_ns

    def rewrite_with_the_old_time():
        (folder / "more" / "one").write_bytes(b"2")
        os.utime(folder / "more" / "one", ns=(written, written))

    for change in (
        rewrite_with_the_old_time,
        lambda: (folder / "more" / "one").rename(folder / "one"),
        lambda: (folder / "two").touch(),
    ):
        change()
        digests.append(digest_data(folder, digests[-1]))
    assert len({each.sha256 for each in digests}) == 4


def test_a_budget_needs_noise_and_the_noise_must_give_the_stated_epsilon(secagg):
    accept = set_up(secagg, on_tables(), "--epsilon 3")
    assert "joins no study without noise" in secagg.fails(f"{accept} --data a.csv")
    Path("study.toml").write_text(on_tables(more="check_model = false\nnoise = { epsilon = 3 }"))
    terms = Terms.load("s.terms")
    pins = json.loads(
        study_of(Terms(terms.nodes, terms.aggregator, study=Study.load("study.toml"))).text
    )
    pins["noise_multiplier"] *= 0.9
    Terms(terms.nodes, terms.aggregator, study=PinnedStudy(json.dumps(pins))).save("lying.terms")
    assert "too little" in secagg.fails("accept lying.terms --site a.json --data a.csv")


def test_audit_lists_the_study_the_data_and_each_refusal(secagg):
    secagg(f"{set_up(secagg, on_tables())} --data a.csv")
    for message in b"nonsense", b"more":
        PinnedSite("a.json").handle(message)
    facts = json.loads(secagg("audit a.json --json"))
    assert facts["study"] == "Test"
    assert facts["data"] == str(Path("a.csv").absolute())
    assert facts["data_sha256"] == new_sha256(Path("a.csv").read_bytes()).hexdigest()
    assert [each["request"] for each in facts["refusals"]] == ["a message"] * 2
    assert secagg("audit a.json").count("cannot read the study's message") == 2


@pytest.mark.long
def test_a_study_over_a_folder_resumes_after_each_party_is_killed(secagg):
    accept = set_up(secagg, on_tables(12))
    for name in NAMES:
        secagg(f"{accept.replace('a.json', f'{name}.json')} --data {name}.csv")
    commands = {name: f"serve {name}.json --folder exchange" for name in NAMES}
    commands["server"] = "run s.terms --identity server.key --folder exchange --out run"
    running = {}

    def start(party):
        with open(f"{party}.log", "a") as log:
            command = [sys.executable, "-m", "secagg", *commands[party].split()]
            running[party] = subprocess.Popen(command, stdout=log, stderr=log)

    def wait_for(party, words):
        deadline = time.monotonic() + 200
        while words not in Path(f"{party}.log").read_text():
            assert time.monotonic() < deadline, Path(f"{party}.log").read_text()
            time.sleep(0.02)

    def kill(party):
        running[party].send_signal(signal.SIGKILL)
        running[party].wait()

    try:
        for party in commands:
            start(party)
        wait_for("b", "training in round 2 of")
        kill("b")
        wait_for("server", "waiting for 'b', for")
        start("b")
        wait_for("server", "round 5 of 12 is done")
        kill("server")
        wait_for("a", "waiting for the server")
        start("server")
        assert [each.wait(200) for each in running.values()] == [0] * 4, Path(
            "server.log"
        ).read_text()
    finally:
        for party in running:
            kill(party)
    assert pd.read_csv("run/scores.csv")["nodes"].tolist() == [0] + [3] * 12
    audits = [json.loads(secagg(f"audit {name}.json --json")) for name in NAMES]
    assert [each["training"] for each in audits] == [audits[0]["training"] | {"step": 13}] * 3
    assert [each["refusals"] for each in audits] == [[]] * 3
