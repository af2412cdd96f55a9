import numpy as np
import pytest
from sklearn import metrics

from secagg._tables.moments import noisy_moments, secure_moments
from secagg._tables.scores import Scored, class_figures, number_figures
from secagg._tables.sums import ExactSums, NoisySums


def by_site(rows):
    return np.split(rows, [1, len(rows) // 3])


def scored(outputs, labels):
    return [Scored(*pair) for pair in zip(by_site(outputs), by_site(labels), strict=True)]


@pytest.mark.parametrize("gaps", [0, 0.3])
def test_secure_moments_match_the_pooled_rows_at_any_scale(gaps):
    draw = np.random.default_rng(0)
    rows = draw.normal(size=(60, 5)) * [1, 1e9, 1e-11, 100, 0] + [0, 1.7e12, 0, 1e8, 0.5]
    rows[draw.random(rows.shape) < gaps] = np.nan
    mean, scale = secure_moments(by_site(rows), ExactSums())
    np.testing.assert_allclose(mean, np.nanmean(rows, 0), rtol=1e-6)
    np.testing.assert_allclose(scale, [*np.nanstd(rows, 0)[:4], 1], rtol=1e-6)


def test_noisy_moments_find_ordinary_columns_without_any_bound():
    draw = np.random.default_rng(0)
    rows = draw.normal(size=(3000, 6)) * [1, 10, 1e-6, 1e9, 0.5, 8] + [0, 55, 0, -4e9, 37, 2000]
    rows[::5, 1] = np.nan
    centre, spread, hidden = noisy_moments(by_site(rows), NoisySums(1.0, 3000))
    assert not hidden.any()
    assert (np.abs(centre - np.nanmean(rows, 0)) < 0.7 * np.nanstd(rows, 0)).all(), centre
    assert (np.abs(np.log2(spread / np.nanstd(rows, 0))) < 1.3).all(), spread
    assert noisy_moments(by_site(rows[:9]), NoisySums(100.0, 9))[2].sum() > 3


class Unnoised(NoisySums):
    """Keeps what would be summed, and answers alike whatever that is."""

    def total(self, per_site, norm, share):
        self.costs.append((sum(per_site), norm))
        return np.ones_like(per_site[0]), 1.0


@pytest.mark.parametrize("extreme", [0, 1e300, -1e300, 1e-300, np.nan, np.inf])
@pytest.mark.parametrize(
    "release",
    [
        lambda x, y, sums: noisy_moments(by_site(x), sums),
        lambda x, y, sums: class_figures(scored(x, y), sums, np.eye(3)),
        lambda x, y, sums: class_figures(scored(x[:, :2], y % 2), sums, np.eye(2)),
        lambda x, y, sums: number_figures(scored(x, 1e9 * y), sums, 1),
    ],
)
def test_one_row_moves_no_noisy_sum_by_more_than_its_norm(release, extreme):
    rows = np.vstack([np.random.default_rng(0).normal(size=(3000, 3)), [[extreme] * 3]])
    labels = np.arange(3001) % 3 + np.arange(3001) // 3000
    with_row, without = Unnoised(1, 9), Unnoised(1, 9)
    release(rows, labels, with_row)
    release(rows[:-1], labels[:-1], without)
    # Later ranges depend on the count of rows, which is public, and is not the same here.
    for (one, norm), (other, _) in list(zip(with_row.costs, without.costs, strict=True))[:2]:
        assert np.linalg.norm(one - other) <= norm + 1e-6


def test_a_noisy_sum_has_the_deviation_that_is_counted():
    sums = NoisySums(2.0, 10)
    total, deviation = sums.total([np.zeros(20000)] * 3, 3.0, 0.25)
    assert (deviation, sums.costs[0].multiplier, sums.left) == (pytest.approx(12), 4, 0.75)
    assert 0.97 < total.std() / deviation < 1.3


@pytest.mark.parametrize("classes", [2, 4])
def test_figures_are_those_of_the_pooled_rows(classes):
    draw = np.random.default_rng(0)
    labels = np.sort(draw.integers(0, classes, 400))  # so that most sites lack some class
    outputs = draw.normal(size=(400, classes)) + np.eye(classes)[labels]
    areas = [metrics.roc_auc_score(labels == n, outputs[:, n]) for n in range(classes)]
    expected = {
        "accuracy": (outputs.argmax(1) == labels).mean(),
        "baseline_accuracy": np.bincount(labels).max() / 400,
        "auc": areas[1] if classes == 2 else np.mean(areas),
    }
    sites = scored(outputs, labels)
    assert class_figures(sites, ExactSums(), outputs)[0] == pytest.approx(expected, abs=2e-4)
    assert class_figures(sites, NoisySums(0.05, 400), outputs)[0] == pytest.approx(
        expected, abs=0.03
    )
    assert class_figures(scored(outputs, 0 * labels), ExactSums(), outputs)[0]["auc"] is None


def test_the_stated_noise_of_each_figure_is_its_real_one():
    draw = np.random.default_rng(0)
    labels = draw.integers(0, 2, 2000)
    outputs = draw.normal(size=(2000, 2)) + np.eye(2)[labels]

    class Seeded(NoisySums):
        def total(self, per_site, norm, share):
            return sum(per_site) + draw.normal(0, 9, per_site[0].shape), 9

    runs = [class_figures(scored(outputs, labels), Seeded(1, 9), outputs) for _ in range(300)]
    for name in ("accuracy", "auc"):
        assert np.std([run[name] for run, _ in runs]) == pytest.approx(runs[0][1][name], rel=0.2)


def test_errors_are_those_of_the_pooled_rows():
    labels, noise = np.random.default_rng(0).normal(size=(2, 300))
    outputs = labels + noise / 2
    expected = {
        "mae": 10 * metrics.mean_absolute_error(labels, outputs),
        "baseline_mae": 10 * np.abs(labels).mean(),
        "rmse": 10 * metrics.mean_squared_error(labels, outputs) ** 0.5,
        "r2": metrics.r2_score(labels, outputs),
    }
    sites = scored(outputs[:, None], labels)
    assert number_figures(sites, ExactSums(), 10)[0] == pytest.approx(expected)
    noisy, _ = number_figures(sites, NoisySums(0.05, 300), 10)
    assert noisy == pytest.approx({name: expected[name] for name in noisy}, abs=0.05)
