import io
import json
import os
import shutil
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file

from secagg import Aggregator, Noise, StorageError, simulate
from secagg._cli import main
from secagg._node.accounting import Cost, epsilon_of
from secagg._study.tables import run_folder
from secagg._table_study import experiment, study
from secagg._table_study.settings import STRATEGY_NAMES
from secagg._tables import records, sums
from secagg._values import advice
from secagg.federation import STRATEGIES, Experiment, ExperimentResult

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
def train(secagg, monkeypatch):
    """Runs `secagg train` on t.csv. The plot costs as much as ten rounds, so it is left out."""
    monkeypatch.setattr(ExperimentResult, "plot", lambda *_, **__: None)
    write()
    return lambda options="", start=TRAIN: json.loads(secagg(f"{start} --json {options}"))


@pytest.fixture(scope="module")
def shared_run(tmp_path_factory):
    """A folder with t.csv and a run of three rounds on it, plot and all, and the run's facts."""
    folder = tmp_path_factory.mktemp("shared")
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(io.StringIO()) as printed:
        patch.chdir(folder)
        write()
        assert main(f"{TRAIN} --json --rounds 3 --epochs 3 --out run".split()) == 0
    return folder, json.loads(printed.getvalue())


@pytest.fixture
def finished(train, shared_run):
    """Copies the shared run to ./run, and gives its facts."""
    folder, facts = shared_run
    shutil.copytree(folder / "run", "run")
    return facts


@pytest.fixture(scope="module")
def one_round(tmp_path_factory):
    """The facts of one round on t.csv with every default."""
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(io.StringIO()) as printed:
        patch.chdir(tmp_path_factory.mktemp("clean"))
        write()
        assert main(f"{TRAIN} --json --rounds 1".split()) == 0
    return json.loads(printed.getvalue())


def predict(secagg, options="", file="t.csv"):
    return pd.read_csv(io.StringIO(secagg(f"predict run {file} {options}")))


def accuracy_of(predicted):
    return (predicted.prediction == predicted.ill).mean()


def change_table(change):
    change(pd.read_csv("t.csv")).to_csv("t.csv", index=False)


def test_it_offers_every_strategy():
    assert {*STRATEGY_NAMES} == {*STRATEGIES}


@pytest.mark.parametrize("strategy", STRATEGY_NAMES)
def test_each_strategy_learns(train, strategy):
    facts = train(f"--strategy {strategy} --rounds 2 --epochs 4")
    assert facts["accuracy"] >= 0.9
    assert facts["sites"]["site1"] == {"name": "Genève", "training_rows": 80, "held_out_rows": 20}


def test_schemes_agree_and_seeds_differ(train, one_round):
    jl, plain = (train(f"--rounds 1 --scheme {scheme}") for scheme in ("jl", "plain"))
    assert one_round["accuracy"] == jl["accuracy"] == plain["accuracy"]
    assert train("--rounds 1 --seed 1")["features"] != one_round["features"]
    lattice = train("--rounds 1 --scheme lattice")
    assert lattice["auc"] == pytest.approx(one_round["auc"], abs=0.005)


def test_rounds_use_format_3_and_their_warnings_are_noted_once(secagg, train, monkeypatch):
    open_round, versions = Aggregator.open_round, []

    def watched(*arguments, **options):
        if options.get("bits"):
            versions.append(options["format_version"])
        return open_round(*arguments, **options)

    monkeypatch.setattr(Aggregator, "open_round", watched)
    monkeypatch.setattr(advice.Advice, "give", lambda _: advice._warn("try bits=32"))
    facts = train("--rounds 2 --bits 16")
    assert set(versions) == {3}
    assert facts["notes"].count("try --bits 32") == secagg.err.count("bits") == 1


def test_bits_shrink_the_uploads_of_a_wide_table(train):
    values = np.random.default_rng(0).normal(size=(30, 200)).round(2)
    lines = [f"{n % 3},{n % 2}," + ",".join(map(str, row)) for n, row in enumerate(values)]
    Path("t.csv").write_text(
        "\n".join(["site,ill," + ",".join(f"x{n}" for n in range(200)), *lines])
    )
    train("--rounds 1 --out whole")
    train("--rounds 1 --out small --bits 8")
    whole, small = (pd.read_csv(f"{run}/scores.csv").upload_bytes[1] for run in ("whole", "small"))
    assert small < whole / 3


def test_a_file_from_a_spreadsheet_trains_like_the_clean_one(train, secagg, one_round):
    body = [row.replace(",", ";").replace(".", ",") for row in rows()]
    lines = ["Study 7;;;", "", " SITE;cost ;dose;Ill", "Lyon;?;0,1;1", ";;;", *body, "Lyon;1;1;NA"]
    Path("t.csv").write_bytes("\r\n".join(lines).encode("cp1252"))
    messy = train("--rounds 1")
    assert "dropped 2 of 302 rows" in secagg.err
    lost = {"Genève": 0, "Lyon": 2, "Zürich": 0}
    assert messy == one_round | {
        "dropped_rows": 2,
        "dropped_rows_by_site": lost,
        "notes": messy["notes"],
    }
    assert messy["columns"] == ["cost", "dose"]


def test_one_file_per_site_with_or_without_a_header(train, one_round):
    files = " ".join(f"{site}.csv" for site in reversed(SITES))
    for header, options in ((["cost,dose,ill"], "--label ill"), ([], "--label 3 --no-header")):
        for site in SITES:
            own = [row.partition(",")[2] for row in rows() if row.startswith(site)]
            Path(f"{site}.csv").write_text("\n".join(header + own))
        split = train(f"--rounds 1 {options}", start=f"train {files}")
        assert (split["accuracy"], split["sites"]) == (one_round["accuracy"], one_round["sites"])


def test_a_resumed_run_ends_like_an_unbroken_one(train, secagg, finished):
    train("--rounds 1 --epochs 3 --out parts")
    assert "--resume" in secagg.fails(f"{TRAIN} --rounds 3 --out parts")
    error = secagg.fails(f"{TRAIN} --rounds 3 --out parts --resume --epochs 2 --bits 16")
    assert "differs in --epochs; --bits;" in error
    assert train("--rounds 3 --epochs 3 --out parts --resume") == finished
    np.testing.assert_equal(*(load_file(f"{run}/last.safetensors") for run in ("run", "parts")))
    assert secagg("predict parts t.csv") == secagg("predict run t.csv")
    Path("t.csv").write_bytes(Path("t.csv").read_bytes() + b"\nLyon,1,1,1")
    assert "differs in its rows" in secagg.fails(f"{TRAIN} --epochs 3 --out parts --resume")


def test_a_run_keeps_its_plot(finished):
    assert Path("run/scores.png").read_bytes().startswith(b"\x89PNG")


def flip(path, position, bit=0):
    content = bytearray(Path(path).read_bytes())
    content[position] ^= 1 << bit
    Path(path).write_bytes(content)


@pytest.mark.parametrize(("model", "option"), [("last", ""), ("best", "--best")])
def test_a_damaged_model_is_refused_and_a_resume_mends_it(train, secagg, finished, model, option):
    line = f"predict run t.csv {option}"
    expected = secagg(line)
    flip(f"run/{model}.safetensors", -2)
    assert f"{model}.safetensors is not the model" in secagg.fails(line)
    train("--rounds 3 --epochs 3 --out run --resume")
    assert secagg(line) == expected


def test_a_flipped_bit_anywhere_in_the_features_is_refused_or_changes_no_value(secagg, finished):
    path = Path("run/features.json")
    whole = path.read_bytes()
    for position in range(len(whole)):
        flip(path, position, bit=position % 8)
        with suppress(StorageError):
            run_folder.read_features(Path("run"), "last.safetensors")
            assert json.loads(path.read_bytes()) == json.loads(whole)  # such as a 17th digit
        path.write_bytes(whole)
    flip(path, whole.index(b'"mean": ') + len(b'"mean": '))
    assert "features.json is damaged" in secagg.fails("predict run t.csv")


def test_features_with_another_layout_or_from_release_0_2_predict_alike(secagg, finished):
    expected = secagg("predict run t.csv")
    path = Path("run/features.json")
    content = json.loads(path.read_text())
    path.write_text(json.dumps(content, indent=4, sort_keys=True), newline="\r\n")
    assert secagg("predict run t.csv") == expected
    del content["sha256"], content["model_sha256"]
    path.write_text(json.dumps(content))
    assert secagg("predict run t.csv") == expected


def test_the_kept_files_are_enough_to_predict(finished):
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
    assert train("--plan plan.py --rounds 1 --epochs 3 --out run")["accuracy"] >= 0.9
    assert load_file("run/last.safetensors").keys() == {"weight", "bias"}
    Path("plan.py").write_text(PLAN.replace("print", "str") + "class Other(Mine): pass")
    assert "plan.py:CLASS" in secagg.fails(f"{TRAIN} --plan plan.py")
    assert "auc: " in secagg(f"{TRAIN} --plan plan.py:Other --rounds 1")
    assert "--plan" in secagg.fails("predict run t.csv")
    assert accuracy_of(predict(secagg, "--plan plan.py:Mine --keep ill")) >= 0.9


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
        (f"{TRAIN} --group ill", "different columns"),
        (f"{TRAIN} --missing-code cost=", "has no code"),
        (f"{TRAIN} --delta 1e-6", "goes with --epsilon"),
        (f"{TRAIN} --epsilon nan", "--epsilon"),
        (f"{TRAIN} --epsilon 1 --delta 1", "delta"),
        (f"{TRAIN} --epsilon 1 --bits 16", "--bits"),
        (f"{TRAIN} --epsilon 1 --epochs 2", "--epochs"),
        (f"{TRAIN} --epsilon 1 --scheme plain", "--scheme"),
        (f"{TRAIN} --epsilon 1 --strategy scaffold", "fedavg"),
        (f"{TRAIN} --epsilon 1 --out run --resume", "cannot be resumed"),
    ],
)
def test_mistakes(train, secagg, line, message):
    assert message in secagg.fails(line)


def test_two_sites_must_be_asked_for(train, secagg):
    write(("a", "b", "b"))
    assert "--min-nodes 2" in secagg.fails(TRAIN)
    assert len(train("--min-nodes 2 --rounds 1")["sites"]) == 2


def test_a_rare_outcome_shows_its_baseline(train, secagg):
    change_table(lambda table: table.assign(ill=(table.index % 25 == 0).astype(int)))
    facts = train("--rounds 2")
    assert facts["accuracy"] == pytest.approx(facts["baseline_accuracy"])
    assert facts["accuracy"] > 0.9 > facts["auc"]
    assert "as accurate as this model" in secagg.err


def test_a_workbook_trains_like_its_csv(train, one_round):
    pd.read_csv("t.csv").to_excel("t.xlsx", index=False)
    assert train("--rounds 1", start=TRAIN.replace("csv", "xlsx")) == one_round


def test_groups_keep_a_model_from_scoring_on_patients_that_it_knows(train):
    draw = np.random.default_rng(0)
    patients = pd.DataFrame(draw.normal(size=(90, 60)).round(2)).add_prefix("x")
    patients = patients.assign(site=SITES * 30, patient=range(90), ill=draw.integers(0, 2, 90))
    patients.loc[patients.index.repeat(6)].to_csv("t.csv", index=False)
    options = "--rounds 2 --epochs 3 --learning-rate 0.3"
    assert train(f"{options} --group patient")["accuracy"] < 0.8 < train(options)["accuracy"]


def test_gaps_are_imputed_in_training_and_in_predictions(train, secagg):
    change_table(lambda table: table.assign(cost=table.cost.mask(table.index % 4 == 0)))
    facts = train("--rounds 1 --missing impute --out run")
    assert (facts["rows"], facts["features"][0]["mean"]) == (300, pytest.approx(5000, abs=200))
    Path("new.csv").write_text(f"dose,cost\n0.004,\n0.004,{facts['features'][0]['mean']}\n?,?")
    chances = predict(secagg, file="new.csv").probability_1
    assert chances[0] == chances[1]
    assert np.isnan(chances[2])


def test_a_number_is_predicted_in_its_own_unit(train, secagg):
    change_table(lambda table: table.assign(ill=table.cost + 1e5 * table.dose + 1e6))
    facts = train("--rounds 3 --epochs 4 --out run")
    assert (facts["task"], facts["baseline_mae"]) == ("regression", pytest.approx(1130, rel=0.3))
    assert facts["mae"] < facts["rmse"] < 250
    assert facts["r2"] > 0.95
    assert pd.read_csv("run/scores.csv").mae.iloc[-1] == pytest.approx(facts["mae"])
    predicted = predict(secagg, "--keep ill")
    assert (predicted.prediction - predicted.ill).abs().mean() < 250


def test_predictions_say_what_they_could_not_use(train, secagg):
    wards, sexes = ["kuru", *["heart", "lung"] * 150][:300], ["f", "f", "m", "m"] * 75
    change_table(lambda table: table.assign(ward=wards, sex=sexes))
    train("--rounds 2 --epochs 3 --out run")
    assert not any(b"kuru" in path.read_bytes() for path in Path("run").glob("*.*"))
    assert accuracy_of(predict(secagg, "--keep ill --best")) > 0.9
    lines = ["=cmd(),LUNG,M,0.02,7000", "b,eye,f,-0.02,3000", "c,lung,male,0,5000", "d,lung,m,,1"]
    Path("new.csv").write_text("\n".join(["who,Ward,sex,dose,cost", *lines]))
    secagg("predict run new.csv --keep who -o out.csv")
    assert "took 'eye' (1 rows) as one of its rare" in secagg.err
    assert "took 'male' (1 rows) as missing" in secagg.err
    predicted = pd.read_csv("out.csv")
    np.testing.assert_array_equal(predicted.prediction, [1, 0, np.nan, np.nan])
    assert (predicted.line.tolist(), predicted.who[0]) == ([2, 3, 4, 5], "'=cmd()")
    assert "--force" in secagg.fails("predict run new.csv -o out.csv")
    Path("new.csv").write_text("ward,sex,dose,cost\nlung,m,10,5000")
    secagg("predict run new.csv")
    assert "'dose' is mostly far" in secagg.err
    Path("new.csv").write_text("ward,sex,dose\nlung,m,0")
    assert "no column 'cost'" in secagg.fails("predict run new.csv")
    assert "finished" in secagg.fails("predict . new.csv")
    for content, message in (('{"version": 4}', "later release"), ('{"version": 1}', "damaged")):
        Path("run/features.json").write_text(content)
        assert message in secagg.fails("predict run t.csv")


def test_what_was_declared_is_kept_with_the_model_and_reads_new_rows(train, secagg):
    change_table(lambda table: table.assign(dx=np.where(table.ill, "250.0", "250.00")))
    Path("t.csv").write_text(Path("t.csv").read_text() + "Lyon,999999,0,1,250.0\n")
    options = "--categorical dx --missing-code COST=999999 --missing-code -9"
    assert train(f"--rounds 1 --epochs 4 --out run {options}")["dropped_rows"] == 1
    assert json.loads(Path("run/features.json").read_text())["version"] == 3
    lines = ["5000,0,250.0", "5000,0,250.00", "999999.0,0,250.0", "5000,-9,250.0", "5000,99,250.0"]
    Path("new.csv").write_text("\n".join(["cost,dose,dx", *lines]))
    predicted = predict(secagg, "--keep cost", "new.csv")
    np.testing.assert_array_equal(predicted.prediction, [1, 0, np.nan, np.nan, 1])
    assert predicted.cost[2] == 999999
    assert "pass --missing-code dose=99" in secagg.err
    assert np.isnan(predict(secagg, "--missing-code dose=99", "new.csv").prediction[4])


def test_predict_notes_a_smaller_unit_and_nothing_on_the_training_rows(secagg, finished):
    predict(secagg)
    assert secagg.err == ""
    change_table(lambda table: table.assign(cost=table.cost / 2.2))
    predict(secagg)
    assert "'cost' is mostly far" in secagg.err


def test_kept_columns_never_repeat_a_name(secagg, finished):
    Path("new.csv").write_text("line,kept_line,Prediction,cost,dose\nA,B,C,9000,0\n")
    keep = "--keep line --keep kept_line --keep Prediction --keep cost --keep cost"
    header, row = secagg(f"predict run new.csv {keep}").splitlines()
    assert header.startswith("line,kept_kept_line,kept_line,kept_Prediction,cost,prediction,")
    assert row.startswith("2,A,B,C,9000,1,")
    assert "'line' as 'kept_kept_line'" in secagg.err


def test_one_column_cannot_stand_for_two_that_look_alike(train, secagg):
    change_table(lambda table: table.rename(columns={"cost": "Dose"}))
    train("--rounds 1 --out run")
    Path("new.csv").write_text("dose\n0\n")
    assert "uses both 'Dose' and 'dose'" in secagg.fails("predict run new.csv")


def test_a_private_run_compares_sites_on_standard_error_only(train, secagg):
    change_table(
        lambda table: table.assign(cost=table.cost.mask(table.site == "Lyon", table.cost / 90))
    )
    facts = train("--rounds 1 --epsilon 5 --out run")
    assert "'cost' is on another scale at site 'Lyon'" in secagg.err
    assert (facts["notes"], facts["columns"], facts["rows"]) == ([], ["cost", "dose"], 300)
    assert not any(b"Lyon" in path.read_bytes() for path in Path("run").glob("*.*"))


def test_a_run_of_the_first_release_predicts_and_resumes(train, secagg, monkeypatch):
    change_table(lambda table: table.assign(MRN=table.index, sex=["f", "m"] * 150))

    def gather_as_then(tables, roles):
        return records.gather_records(tables, replace(roles, as_first_release=True))

    with monkeypatch.context() as patch:
        patch.setattr(study, "gather_records", gather_as_then)
        train("--rounds 1 --out run")
    now = json.loads(Path("run/features.json").read_text())
    then = {"version": 1, "features": now["features"], "classes": now["classes"]}
    expected = predict(secagg)
    Path("run/features.json").write_text(json.dumps(then))
    assert predict(secagg).equals(expected)
    assert "MRN" in train("--rounds 2 --out run --resume")["columns"]


def test_a_run_of_the_second_release_resumes_with_its_columns_and_classes(train):
    """That release made of the second table what this one makes of the first."""
    table = pd.read_csv("t.csv").assign(form_complete=[0, 2] * 150, MRN=range(300))
    merged = table.assign(ill=["1", "1", "2.5"] * 100, dx=["250", "250", "4.1", "4.1"] * 75)
    merged.to_csv("t.csv", index=False)
    before = train("--rounds 1 --out run --categorical dx --numeric form_complete")
    apart = merged.assign(ill=["1", "1.0", "2.5"] * 100, dx=["250", "250.0", "4.1", "4.1"] * 75)
    apart.to_csv("t.csv", index=False)
    after = train("--rounds 2 --out run --categorical dx --resume")
    assert (after["features"], after["classes"]) == (before["features"], ["1", "2.5"])
    assert "form_complete" in after["columns"]


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_epsilon_counts_every_sum_of_a_private_run(train, secagg, monkeypatch, task):
    noises, runs = [], []

    def watched_sum(updates, *weights, noise=None, **options):
        noises.append(noise)
        return simulate(updates, *weights, noise=noise, **options)

    class Watched(Experiment):
        def __init__(self, plan, data, **options):
            super().__init__(plan, data, **options)
            self.privacy = options["args"].privacy

        def run(self, rounds, **options):
            runs.append((self.privacy, super().run(rounds, **options)))
            return runs[-1][1]

    monkeypatch.setattr(sums, "simulate", watched_sum)
    monkeypatch.setattr(experiment, "Experiment", Watched)
    facts = train(f"--rounds 8 --epsilon 30 --delta 1e-6 --out run --task {task}")
    ((privacy, result),) = runs
    assert all(isinstance(noise, Noise) for noise in noises)
    *moments, scores = (Cost("joint", noise.multiplier) for noise in noises)
    assert moments
    for costs in ([*moments, Cost("joint", privacy.noise_multiplier, 8)], [scores]):
        assert 29.9 < epsilon_of(costs, 1e-6) <= facts["epsilon"] + 1e-9 <= 30
    assert result.table[[result.metric, "best", "train_loss"]].isna().all(axis=None)
    assert b"digest" not in Path("run/checkpoint.bin").read_bytes()
    assert facts["notes"] == []
    assert "best_round" not in facts
    predicted = predict(secagg, "--keep ill")
    assert (predicted.prediction.round() == predicted.ill).mean() > 0.85
