"""A study's analyses in its file, and the files that a run writes."""

import base64
import re
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from analysis_runs import cox, curves, describe, linear, logistic, patients, rehearsed, study_text

from secagg import Study, UsageError
from secagg._cli import main

EXAMPLE = Path(__file__).parents[2] / "examples" / "statistics"


@pytest.mark.parametrize(
    ("analyses", "error"),
    [
        ({"a": {"kind": "anova"}}, "one of describe, glm, cox, survival"),
        ({"a": 3}, "it needs a kind"),
        ({"../a": describe()}, "it names a file, so use"),
        ({"Scores": describe()}, "that name is taken"),
        ({"a": describe(), "A": describe()}, "that name is taken"),
        ({"a": describe() | {"by_": "sex"}}, "the key 'by_' is unknown"),
        ({"a": describe() | {"min_cell": 1}}, "write it before any table"),
        ({"a": describe("age")}, "by must be a category, and 'age' is a number"),
        ({"a": describe("height")}, "'height' is none of them"),
        ({"a": logistic("ward", "age")}, "a category with two levels"),
        ({"a": linear("ill", "age")}, "outcome of a gaussian model must be a number"),
        ({"a": linear("age", "sex") | {"family": "poisson"}}, "family must be"),
        ({"a": linear("age")}, "terms must list columns"),
        ({"a": linear("age", "age")}, "'age' is what the model explains"),
        ({"a": cox("age", "age:sex")}, "'age:sex' needs the term 'sex' too"),
        ({"a": cox("age", "sex", "age:sex", "sex:age")}, "'sex:age' is there twice"),
        ({"a": cox("age", "age:age")}, "repeats a column"),
        ({"a": cox("__import__('os').abort()")}, "is none of them"),
        ({"a": cox("age", event="weight")}, "event must be a category with two levels"),
        ({"a": cox("age", time="weight")}, "a time cannot be negative"),
        ({"a": curves(every=0)}, "every must be"),
    ],
)
def test_a_mistake_is_named(tmp_path, analyses, error):
    path = tmp_path / "study.toml"
    path.write_text(study_text(patients(), analyses, {"weight": {"range": [-1, 200]}}))
    with pytest.raises(UsageError, match=f"study.toml: analysis '.*{re.escape(error)}"):
        Study.load(path)


def test_analyses_do_not_go_with_noise(tmp_path):
    training = {"label": "ill", "check_model": False, "noise": {"epsilon": 3}}
    with pytest.raises(UsageError, match="they would undo the noise"):
        rehearsed(tmp_path, patients(), {"one": describe()}, training=training)


@pytest.mark.parametrize("ends", [[-1e100, 1e100], [0, 1e-300]])
def test_a_range_that_no_sum_can_resolve_is_refused(tmp_path, ends):
    with pytest.raises(UsageError, match="the range of 'age' must reach a size"):
        rehearsed(tmp_path, patients(), {"one": describe()}, {"age": {"range": ends}})


def test_no_group_can_pass_for_all_rows(tmp_path):
    with pytest.raises(UsageError, match="no level of by can be that"):
        rehearsed(tmp_path, patients().replace({"ward": {"a": "(all)"}}), {"one": describe("ward")})


def test_a_negative_time_is_refused_with_its_line(tmp_path):
    frame = patients()
    frame.loc[3, "days"] = -2
    with pytest.raises(UsageError, match=r"line 3.*-2 is not a number from 0"):
        rehearsed(tmp_path, frame, {"c": curves()})


class Page(HTMLParser):
    """Its tags, its texts, and the texts in its figures."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.drawn = set(), [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        assert {name for name, _ in attributes} <= {
            *("lang", "charset", "name", "content", "http-equiv", "class", "alt", "src")
        }
        if tag == "img":
            content = dict(attributes)["src"].removeprefix("data:image/svg+xml;base64,")
            self.drawn += ElementTree.fromstring(base64.b64decode(content)).itertext()

    def handle_data(self, data):
        self.texts.append(data)


def test_users_text_stays_text(tmp_path, recwarn):
    markup, formula, mathematics = '<script>"&{{1}}', "=cmd|x", r"_$\oops$ 病棟"
    frame = patients().rename(columns={"age": formula, "sex": "a:b"})
    frame["ward"] = frame["ward"].map({"a": markup, "b": "@SUM(1)", "c": mathematics})
    analyses = {"one": describe("ward"), "m": cox(formula, "ward", "a:b"), "c": curves("ward")}
    out, units = tmp_path / "run", {"days": {"unit": markup}}
    result = rehearsed(tmp_path, frame, analyses, units, out, title=markup, description=markup)
    page = Page(out / "report.html")
    assert "script" not in page.tags
    assert page.texts.count(markup) == 3
    assert {markup, mathematics, formula, f"ward={mathematics}"} <= set(page.drawn)
    assert result["m"]["term"][0] == formula
    files = {name: pd.read_csv(out / f"{name}.csv") for name in analyses}
    assert files["m"]["term"][0] == files["one"]["column"][0] == f"'{formula}"
    assert set(files["c"]["group"]) == {markup, "'@SUM(1)", mathematics}
    assert "'@SUM(1)" in set(files["one"]["level"])
    assert [str(each.message) for each in recwarn if each.category is UserWarning] == []


def test_the_page_has_ratios_where_the_tables_have_their_logs(tmp_path):
    frame, out = patients(), tmp_path / "run"
    analyses = {
        "odds": logistic("ill", "sex"),
        "hazard": cox("sex"),
        "line": linear("weight", "sex"),
    }
    result = rehearsed(tmp_path, frame, analyses | {"c": curves("sex")}, out=out)
    page = Page(out / "report.html")
    for name, shown in ("odds", np.exp), ("hazard", np.exp), ("line", np.array):
        value, low, high = shown(result[name].loc[0, ["estimate", "lower", "upper"]].tolist())
        at = page.texts.index(f"{low:.2f} to {high:.2f}")
        assert page.texts[at - 2 : at] == ["sex=male", f"{value:.2f}"]
        pd.testing.assert_frame_equal(pd.read_csv(out / f"{name}.csv"), result[name], rtol=1e-15)
    assert {"Odds ratio", "Hazard ratio", "Coefficient"} <= set(page.texts)
    at_risk = [(frame[frame["sex"] == "male"]["days"] >= day).sum() for day in (0, 180, 360)]
    assert " ".join(map(str, at_risk)) in " ".join(" ".join(page.drawn).split())
    with pytest.raises(UsageError, match="no analysis 'risk'; it has 'odds', 'hazard'"):
        result["risk"]


WITHOUT_TORCH = """
import sys
sys.modules["torch"] = sys.modules["sklearn"] = None
from secagg._cli import main
sys.exit(main(sys.argv[1:]))
"""


def test_the_example_runs_over_a_folder_with_no_torch_on_either_side(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    command, names = [sys.executable, "-c", WITHOUT_TORCH], ["north", "south", "east", "west"]
    subprocess.run([sys.executable, EXAMPLE / "make_data.py"], check=True)
    for name in names:
        assert main(["site", name]) == 0
    assert main(["identity", "server", "-o", "server.key"]) == 0
    keys = [*(f"{name}.pub" for name in names), "--aggregator", "server.pub"]
    terms = [*command, "terms", *keys, "--study", EXAMPLE / "study.toml", "-o", "s.terms"]
    agreed = subprocess.run(terms, check=True, capture_output=True, text=True).stdout.split()[-1]
    for name in names:
        accept = "accept", "s.terms", "--site", f"{name}.json", "--data", f"{name}.csv"
        subprocess.run([*command, *accept, "--fingerprint", agreed], check=True)
    sites = [subprocess.Popen([*command, "serve", f"{n}.json", "--folder", "x"]) for n in names]
    try:
        run = "run", "s.terms", "--identity", "server.key", "--folder", "x", "--out", "run"
        subprocess.run([*command, *run], check=True, timeout=300)
        assert [site.wait(60) for site in sites] == [0] * 4
    finally:
        for site in sites:
            site.kill()
    capsys.readouterr()
    assert main(["run", str(EXAMPLE / "study.toml"), *(f"{name}.csv" for name in names)]) == 0
    estimate = pd.read_csv("run/mortality.csv")["estimate"][1]
    assert re.search(rf"^age +{estimate:.4g} ", capsys.readouterr().out, re.MULTILINE)
    assert "rehearsal" not in Path("run/report.html").read_text()


@pytest.mark.parametrize(("runtime", "package"), [("flower", "flwr"), ("nvflare", "nvflare")])
def test_the_ready_made_apps_load_no_torch(runtime, package):
    pytest.importorskip(package)
    code = f"import sys, secagg.integrations.{runtime}.pinned; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
