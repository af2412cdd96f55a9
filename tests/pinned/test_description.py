"""A study's file: what it may say, and how terms hold it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from pinned_sites import COLUMNS, PLAN, on_plan, on_tables, write_study

from secagg import Identity, PeerError, Session, Study, Terms, UsageError
from secagg._codec import wire
from secagg._protocol.agreement import study_of
from secagg._study.agreed import AgreedStudy
from secagg._study.state import StudyState
from secagg._study.training.course import Course
from secagg._study.words import study_in_words

STORED = Path(__file__).parents[1] / "fixtures/v3/study"
KEYS = [Identity.generate(name).public for name in ("a", "b", "c", "server")]


def load(folder, text):
    write_study(folder, text, names=())
    return Study.load(folder / "study.toml")


def terms_for(study):
    return Terms(KEYS[:3], KEYS[3], study=study)


def with_column(entry):
    return on_tables().replace("[training]", f"x = {entry}\n[training]")


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("title = ", "not valid TOML"),
        ('title = "T"', "a study needs .training."),
        ("[training]", "'title' is missing"),
        ("titel = 1\n" + on_plan(), "'titel' is unknown"),
        ("description = 2024-01-01\n" + on_plan(), "no date"),
        ('title = "T"\ntraining = 1', "must be a table"),
        ('title = "T"\n[training]', "name a label"),
        (on_plan(more="round = 3"), r"\[training\]: the key 'round' is unknown"),
        (on_plan(more="args = { seed = 1 }"), "args: the key 'seed' is unknown"),
        (on_plan(more="args = { epochs = 0 }"), "epochs must be"),
        (on_plan(more="args = { metrics = [] }"), "needs a metric"),
        (on_plan(more="args = { validation_ratio = 1 }"), "leave rows to train on"),
        (on_plan(0), "rounds must be"),
        (on_plan(more="bits = 12"), "8, 16 or 32"),
        (on_plan(more='strategy = "fedsgd"'), "strategy must be one of"),
        (on_plan(more="strategy_args = { momentum = 0.5 }"), "'momentum' is unknown"),
        (on_plan(more='strategy = "clipped"'), "check_model = false"),
        (on_plan(more='check_model = "no"'), "of type bool"),
        (on_plan(more="rate_decay = 0.9"), "needs args.learning_rate"),
        (on_plan(more='label = "x"'), "label must name"),
        (on_plan().replace(":Net", ""), "a file and a class"),
        (on_plan(more="noise = { epsilon = 1 }"), "check_model = false"),
        (on_plan(more="noise = {}"), "'epsilon' is missing"),
        (on_plan(more='noise = { epsilon = 1, unit = "ward" }'), "unit must be"),
        (on_plan(more='noise = { epsilon = 1, unit = "site", sample_rate = 0.5 }'), "unknown"),
        (on_plan(more="noise = { epsilon = 1 }\nbits = 8"), "leave bits out"),
        (on_plan(more="noise = { epsilon = 1 }\nargs = { epochs = 2 }"), "leave epochs out"),
        (on_plan(more='noise = { epsilon = 1 }\nargs = { metrics = ["f1"] }'), "leave metrics out"),
        (on_plan(more='noise = { epsilon = 1 }\nstrategy = "scaffold"'), "with noise, strategy"),
        (with_column('{ type = "number" }') + "noise = { epsilon = 1 }", "'x' has none"),
        (on_tables(label="other"), "label must name"),
        (on_tables(more="model_args = { width = 1 }"), "takes no model_args"),
        (on_tables(more='plan = "plan.py:Net"\nmodel_args = { classes = 1 }'), "the columns set"),
        (with_column('"number"'), "column 'x': write"),
        (with_column('{ type = "number", levels = ["a"] }'), "'levels' is unknown"),
        (with_column('{ type = "number", range = [2, 1] }'), "least and the greatest"),
        (with_column('{ type = "number", range = [0, inf] }'), "an end of range"),
        (with_column('{ type = "number", missing = "0" }'), "must be a list"),
        (with_column('{ type = "category", levels = ["a", "A"] }'), "two levels or more"),
        (with_column('{ type = "category", levels = [true, false] }'), "list of texts"),
        (with_column('{ type = "category", levels = ["EU", "NA"] }'), "'NA' is read as missing"),
        (
            on_tables().replace("[training]", 'AGE = { type = "number" }\n[training]'),
            "tell it from",
        ),
    ],
    ids=lambda value: value[-40:],
)
def test_a_mistake_is_named(tmp_path, text, error):
    with pytest.raises(UsageError, match=error) as caught:
        load(tmp_path, text)
    assert "study.toml" in str(caught.value)


def test_a_file_as_windows_saves_it_is_the_same_study(tmp_path):
    text = on_tables().replace("Test", "Étude")
    clean = terms_for(load(tmp_path, text))
    path = tmp_path / "study.toml"
    path.write_bytes(f"# a comment\n{text}".replace("\n", "\r\n").encode("utf-8-sig"))
    assert terms_for(Study.load(path)) == clean
    for encoding in "cp1252", "utf-16":
        path.write_bytes(text.encode(encoding))
        with pytest.raises(UsageError, match="save it in that encoding"):
            Study.load(path)


def test_by_default_every_sum_of_a_study_needs_every_site(tmp_path):
    study, four = load(tmp_path, on_plan()), [*KEYS[:3], Identity.generate("d").public]
    for no_groups in None, [], iter(()):
        assert Terms(four, KEYS[3], study=study, groups=no_groups).min_nodes == 4
    assert Terms(four, KEYS[3], study=study, threshold=2 / 3).min_nodes == 3
    assert Terms(four, KEYS[3], study=study, min_nodes=3).min_nodes == 3
    assert Terms(four, KEYS[3]).min_nodes == 3


def test_a_model_that_dp_sgd_cannot_train_is_not_pinned(tmp_path):
    more = "check_model = false\nnoise = { epsilon = 3 }"
    write_study(tmp_path, on_plan(more=more), PLAN.replace("nn.ReLU()", "nn.BatchNorm1d(16)"), ())
    with pytest.raises(UsageError, match="BatchNorm"):
        terms_for(Study.load(tmp_path / "study.toml"))


def test_a_level_may_hold_a_joiner(tmp_path):
    study = load(tmp_path, with_column('{ type = "category", levels = ["a\\u200cb", "ab"] }'))
    assert Course(terms_for(study)).description.columns[-1].levels == ("a\u200cb", "ab")


def test_the_fingerprint_covers_the_file_the_plan_and_the_first_model(tmp_path):
    study = load(tmp_path, on_plan())
    all_terms = [Terms(KEYS[:3], KEYS[3], handshake=True), terms_for(study)]
    all_terms.append(terms_for(load(tmp_path, on_plan(4))))
    write_study(tmp_path, on_plan(), PLAN + "# more\n", names=())
    all_terms.append(terms_for(Study.load(tmp_path / "study.toml")))
    assert len(set(all_terms)) == 4
    seeds = [Course(terms_for(load(tmp_path, on_plan(more=f"seed = {n}")))) for n in (0, 0, 1)]
    assert seeds[0].first_model == seeds[1].first_model != seeds[2].first_model


def test_terms_and_sessions_keep_the_study_and_imply_a_handshake(tmp_path):
    terms = terms_for(load(tmp_path, on_plan()))
    session = Session.from_bytes(terms.new_session().to_bytes())
    assert session.handshake
    assert session.terms == Terms.from_bytes(terms.to_bytes()) == terms
    assert study_of(session.terms).title == "Test"
    terms.save(tmp_path / "t.terms")
    assert Study.load(tmp_path / "t.terms").title == "Test"
    (tmp_path / "plan.py").write_text(PLAN + "raise SystemExit")
    with pytest.raises(UsageError, match="is not the study's plan"):
        Study.load(tmp_path / "t.terms")
    with pytest.raises(UsageError, match="must be a Study"):
        terms_for("study.toml")


def test_terms_whose_study_is_damaged_are_refused(tmp_path):
    body = terms_for(load(tmp_path, on_plan())).to_bytes()[:-32]
    with pytest.raises(PeerError, match="no title"):
        Terms.from_bytes(wire.with_checksum(body.replace(b'"title"', b'"titel"')))


@pytest.mark.parametrize(
    ("plan", "error"),
    [("import beside", "is one file"), ("Net = 1", "no subclass of TrainingPlan named Net")],
)
def test_a_bad_plan_shows_when_the_study_is_pinned(tmp_path, plan, error):
    write_study(tmp_path, on_plan(), plan, names=())
    (tmp_path / "beside.py").write_text("")
    with pytest.raises(UsageError, match=error):
        terms_for(Study.load(tmp_path / "study.toml"))


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ("", "sent in 16 bits"),
        ("seed = 7", "seed 7"),
        ("retries = 9", "at most 9 times"),
        ("check_model = false", "caution: the study has check_model = false"),
        ('strategy = "scaffold"', "the sums of scaffold"),
        ('strategy = "fedadam"', "learning_rate=0.1, beta1=0.9"),
        ("args = { num_updates = 1, batch_size = 1 }", "1 steps, in batches of 1"),
        (
            "args = { epochs = 2, batch_maxnum = 3, fedprox_mu = 4 }",
            "2 passes over the rows, with at most 3 batches a pass, with FedProx at 4",
        ),
        (
            "args = { learning_rate = 0.5 }\nrate_decay = 0.9",
            "rate of 0.5, which is multiplied by 0.9",
        ),
        ('args = { metrics = ["pooled_roc_auc"] }', "each held-out row's score and label"),
        ("args = { validation_ratio = 0.001 }", "the 0.1% of its rows"),
        ('plan = "plan.py:Other"\nmodel_args = { width = 3 }', '{"width": 3}'),
        ("check_model = false\nnoise = { epsilon = 3 }", "every retry it would be 6."),
    ],
)
def test_every_setting_shows_in_the_plain_words(tmp_path, more, words):
    other = PLAN + "\nclass Other(Net): pass"
    write_study(tmp_path, on_tables(more=more), other, names=())
    assert words in "\n".join(
        study_in_words(AgreedStudy(terms_for(Study.load(tmp_path / "study.toml"))))
    )


def test_stored_terms_and_states_keep_their_meaning():
    course = Course(Terms.load(STORED / "terms"))
    expected = json.loads((STORED / "expected.json").read_text())
    state = StudyState.from_bytes((STORED / "state").read_bytes())
    assert course.terms.fingerprint == expected["fingerprint"]
    assert state.digest.hex() == expected["state"]
    assert (course.round_of(state), course.training.retries, course.training.bits) == (2, 3, 16)
    assert [column.name for column in course.description.columns] == [
        line.split()[0] for line in COLUMNS.strip().splitlines()[1:]
    ]
    assert (
        json.loads(json.dumps(course.preprocessing(state).as_json())) == expected["preprocessing"]
    )


def test_terms_with_a_study_open_without_torch():
    code = (
        "import sys, secagg; from secagg._cli import main; "
        f"main(['inspect', {str(STORED / 'terms')!r}]); assert 'torch' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "study: Test" in done.stdout
