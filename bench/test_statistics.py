"""A study of one model at ten sites, against pandas and statsmodels on the pooled rows.

Both sides start from the same CSV files, on one thread. The study is a rehearsal, so its time is
that of all parties together. It is given for the run, in which each site reads its file and the
server writes the report, and also with `accept`, in which each site has read and checked it before.
"""

import time
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from analysis_runs import cox, linear, logistic, write_files
from threadpoolctl import threadpool_limits

from secagg import Study
from secagg._study import rehearsal

pytestmark = pytest.mark.usefixtures("one_thread")

SITES, ROWS = 10, 100_000
NUMBERS, CATEGORIES = [f"x{n}" for n in range(20)], [f"has{n}" for n in range(10)]
TERMS = [*NUMBERS, *CATEGORIES]
MODELS = {
    "linear": linear("days", *TERMS),
    "logistic": logistic("died", *TERMS),
    "Cox": cox(*TERMS),
}


def patients(rows):
    """Numbers have two decimals, and times are whole days, as in a registry."""
    draw, site = np.random.default_rng(0), np.arange(SITES * rows) % SITES
    numbers = draw.normal(100, 15, (len(site), len(NUMBERS))).round(2)
    has = draw.random((len(site), len(CATEGORIES))) < 0.3
    risk = (numbers - 100) @ draw.normal(0, 0.01, len(NUMBERS)) + has @ draw.normal(0, 0.2, 10)
    death = draw.exponential(2000, len(site)) / np.exp(risk + site / 20)
    last_seen = draw.uniform(0, 1800, len(site))
    frame = pd.DataFrame(numbers, columns=NUMBERS)
    frame[CATEGORIES] = np.where(has, "yes", "no")
    days, died = np.ceil(np.minimum(death, last_seen)), np.where(death < last_seen, "yes", "no")
    return frame.assign(site=site, days=days, died=died)


def pooled(model, paths):
    frame = pd.concat(pd.read_csv(path).assign(site=site) for site, path in enumerate(paths))
    x = np.column_stack([frame[NUMBERS], frame[CATEGORIES] == "yes"])
    days, died, site = (each.to_numpy() for each in (frame.days, frame.died == "yes", frame.site))
    if model == "Cox":
        fit = sm.PHReg(days, x, died, strata=site, ties="efron").fit()
    elif model == "logistic":
        fit = sm.Logit(died, np.column_stack([x, np.eye(SITES)[site]])).fit(disp=0)
    else:
        fit = sm.OLS(days, np.column_stack([x, np.eye(SITES)[site]])).fit()
    return np.column_stack([fit.params, fit.bse])[: len(TERMS)]


def secure(study, paths):
    """Return the estimates, and the time from the first message on."""
    with mock.patch.object(rehearsal, "run_stages", wraps=rehearsal.run_stages) as run_stages:
        marks = []
        run_stages.side_effect = lambda *given: marks.append(time.process_time()) or mock.DEFAULT
        table = Study.load(study).run(paths, out=study.with_name("run"))["model"]
    return table[["estimate", "std_error"]].to_numpy(), time.process_time() - marks[0]


def timed(call, *arguments):
    with threadpool_limits(1):
        start = time.process_time()
        return call(*arguments), time.process_time() - start


@pytest.mark.parametrize("model", MODELS)
def test_one_model(report, tmp_path_factory, model):
    seconds, ranges = {}, {name: {"range": [0, 200]} for name in NUMBERS}
    for rows in ROWS // 2, ROWS:
        folder = tmp_path_factory.mktemp("study")
        study, paths = write_files(folder, patients(rows), {"model": MODELS[model]}, ranges)
        (found, of_run), seconds[rows] = timed(secure, study, paths)
    expected, pooled_seconds = timed(pooled, model, paths.values())
    np.testing.assert_allclose(found, expected, rtol=1e-6)
    report(f"{model}: the run", of_run, "s")
    report(f"{model}: pandas and statsmodels", pooled_seconds, "s")
    report(f"{model}: the run / pooled", of_run / pooled_seconds, at_most=5)
    report(f"{model}: accept and the run / pooled", seconds[ROWS] / pooled_seconds, at_most=5)
    report(f"{model}: twice the rows", seconds[ROWS] / seconds[ROWS // 2], at_most=2.2)
