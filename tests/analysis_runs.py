"""Studies of statistics on data frames: as a rehearsal, or with every sum laid open."""

import json
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd

from secagg import Study
from secagg._study.description import Description
from secagg._study.statistics.analyses import Analyses

YES_OR_NO = ["no", "yes"]


def shipped(package, file):
    return pd.read_csv(Path(find_spec(package).origin).parent / file)


def dealt(frame, sites=3):
    """The rows go to the sites in turn."""
    return frame.assign(site=np.arange(len(frame)) % sites)


def patients(rows=600, seed=0, sites=3):
    draw = np.random.default_rng(seed)
    site, age = np.arange(rows) % sites, draw.normal(60, 12, rows).clip(18, 100).round(1)
    sex, ward = draw.choice(["female", "male"], rows), draw.choice([*"abc"], rows)
    risk = (age - 60) / 20 + 0.5 * (sex == "male") + 0.3 * site - 0.5
    death, last_seen = draw.exponential(400, rows) / np.exp(risk), draw.uniform(0, 900, rows)
    return pd.DataFrame(
        {
            "site": site,
            "age": age,
            "sex": sex,
            "ward": ward,
            "weight": draw.normal(70 + 9 * (sex == "male") + 2 * site, 11),
            "ill": np.where(draw.logistic(size=rows) < risk, "yes", "no"),
            "days": np.minimum(death, last_seen).round(),
            "died": np.where(death < last_seen, "yes", "no"),
        }
    )


def describe(by=None):
    return {"kind": "describe"} | ({"by": by} if by else {})


def logistic(outcome, *terms):
    return {"kind": "glm", "family": "binomial", "outcome": outcome, "terms": [*terms]}


def linear(outcome, *terms):
    return logistic(outcome, *terms) | {"family": "gaussian"}


def cox(*terms, time="days", event="died"):
    return {"kind": "cox", "time": time, "event": event, "terms": [*terms]}


def curves(by=None, every=90, time="days", event="died"):
    return describe(by) | {"kind": "survival", "time": time, "event": event, "every": every}


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{toml(key)} = {toml(each)}" for key, each in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False)


def study_text(frame, analyses, columns=None, **more):
    """Columns of text are categories, with their levels in sorted order."""
    declared = {}
    for name, values in frame.drop(columns="site").items():
        declared[name] = {"type": "number"}
        if not pd.api.types.is_numeric_dtype(values):
            declared[name] = {"type": "category", "levels": sorted(values.dropna().unique())}
        declared[name] |= (columns or {}).get(name, {})
    file = {"title": "Test", "columns": declared, **more} | (analyses and {"analyses": analyses})
    return "".join(f"{key} = {toml(value)}\n" for key, value in file.items())


def write_files(folder, frame, analyses, columns=None, **more):
    """Return the study's path, and each site's."""
    (folder / "study.toml").write_text(study_text(frame, analyses, columns, **more), "utf-8")
    paths = {}
    for site, rows in frame.groupby("site"):
        paths[f"site{site}"] = folder / f"site{site}.csv"
        rows.drop(columns="site").to_csv(paths[f"site{site}"], index=False)
    return folder / "study.toml", paths


def rehearsed(folder, frame, analyses, columns=None, out=None, **more):
    study, paths = write_files(folder, frame, analyses, columns, **more)
    return Study.load(study).run(paths, out=out)


class OpenSums:
    """The same steps without masks. `sums` is all that a server would see."""

    def __init__(self, folder, frame, analyses, columns=None, **more):
        study, paths = write_files(folder, frame, analyses, columns, **more)
        self._analyses = Analyses(Description.load(study))
        self.sites = [self._analyses.rows(path, {}) for path in paths.values()]
        self.sums = []

    def run(self):
        findings = self.follow(self._analyses.steps(), self.sites)
        findings.check_complete(None)
        return findings.tables

    def follow(self, steps, sites):
        try:
            question = next(steps)
            while True:
                self.sums.append(sum(np.ravel(question.answer(rows)) for rows in sites))
                question = steps.send(self.sums[-1].astype(float))
        except StopIteration as end:
            return end.value
