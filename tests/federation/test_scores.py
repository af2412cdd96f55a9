"""What a score covers, which way it is better, and predictions."""

import math
import re

import numpy as np
import pytest
import torch
from digits_plan import Digits, digits
from torch.utils.data import Subset

from secagg import StorageError, UsageError
from secagg.federation import Experiment, write_predictions, write_subject_predictions
from secagg.training import TrainingArgs

DATA = digits({"a": 50, "b": 40, "c": 30})


def scored_by(plan, metric, rounds=2, **options):
    args = TrainingArgs(validation_ratio=0.2, metrics=metric)
    return Experiment(plan, DATA, args=args, **options).run(rounds)


class Losing(Digits):
    higher_is_better = {"regret": False}  # noqa: RUF012

    def testing_step(self, batch):
        return dict.fromkeys(
            ("hausdorff95", "regret", "oddness", "odd_loss"), self.training_step(batch)
        )


@pytest.mark.parametrize(
    ("metric", "maximize", "best_round", "guess"),
    [
        ("hausdorff95", None, 2, None),
        ("odd_loss", None, 2, "lower"),
        ("oddness", None, 0, "higher"),
        ("oddness", False, 2, None),
        ("regret", None, 2, None),
    ],
)
def test_a_guessed_direction_says_so(caplog, metric, maximize, best_round, guess):
    result = scored_by(Losing, metric, maximize=maximize)
    assert (result.best_round, result.maximize) == (best_round, best_round == 0)
    assert re.findall(r"guessed from its name that a (\w+)", caplog.text) == [guess] * bool(guess)


@pytest.mark.parametrize("scheme", ["lom", "plain"])
@pytest.mark.parametrize("fault", ["no rows", "raises"])
def test_a_site_that_is_not_scored_is_named_once_and_counted_out(caplog, scheme, fault):
    class Patchy(Digits):
        def validation_data(self, data):
            self.is_b = data is DATA["b"]
            return Subset(data, range(0 if self.is_b and fault == "no rows" else 7))

        def predict(self, inputs):
            return 1 / 0 if self.is_b else self.model(inputs)

    table = scored_by(Patchy, "accuracy", scheme=scheme).table
    assert table[["nodes", "scored_nodes", "scored_rows"]].loc[2].tolist() == [3, 2, 14]
    assert caplog.text.count("node 'b' is left out of the validation score") == 1
    assert ("ZeroDivisionError" in caplog.text) == (fault == "raises")


def test_a_fault_in_every_validation_is_raised_with_its_cause():
    class Faulty(Digits):
        def predict(self, inputs):
            return {}["typo"]

    with pytest.raises(UsageError, match=r"'accuracy': KeyError: 'typo'$") as caught:
        scored_by(Faulty, "accuracy")
    assert isinstance(caught.value.__cause__, KeyError)


def test_rows_where_a_metric_is_undefined_are_left_out_and_counted():
    class OddOnly(Digits):
        def validation_data(self, data):
            return data

        def testing_step(self, batch):
            return {"digit": batch[1].float().where(batch[1] % 2 == 1, math.nan)}

    labels = torch.cat([each.tensors[1] for each in DATA.values()]).float()
    row = scored_by(OddOnly, "digit", rounds=0, maximize=True).table.loc[0]
    assert row["digit"] == pytest.approx(labels[labels % 2 == 1].mean())
    assert row["scored_rows"] == (labels % 2 == 1).sum()


def test_a_score_that_is_undefined_at_first_does_not_end_the_run(tmp_path):
    class Late(Digits):
        def testing_step(self, batch):
            return {"late": torch.full((len(batch[1]),), 0.5 if trained else math.nan)}

        def training_step(self, batch):
            trained.append(True)
            return super().training_step(batch)

    trained = []
    scored_by(Late, "late", rounds=0, maximize=True, out=tmp_path)
    args = TrainingArgs(validation_ratio=0.2, metrics="late")
    result = Experiment(Late, DATA, args=args, maximize=True, out=tmp_path).run(2, resume=True)
    assert (result.best_round, result.best_score, result.convergence_score) == (1, 0.5, 0.5)


def test_an_empty_validation_hook_is_not_advised_to_set_the_ratio():
    class Empty(Digits):
        def validation_data(self, data):
            return Subset(data, [])

    with pytest.raises(UsageError, match="TrainOrVal"):
        scored_by(Empty, "accuracy")


class Predicting(Digits):
    def predict(self, inputs):
        return self.model(inputs["pixels"] if isinstance(inputs, dict) else inputs)

    def write_prediction(self, subject, data, folder):
        np.save(folder / subject, self.model(data))


def test_predictions_for_dict_rows_and_by_subject(tmp_path):
    result, images = Experiment(Predicting, DATA).run(1), DATA["a"].tensors[0]
    rows = [{"pixels": image} for image in images]
    outputs = write_predictions(Predicting(), result, rows, tmp_path / "p.npy")
    write_subject_predictions(Predicting(), result, {"s1": images}, tmp_path / "out")
    np.testing.assert_allclose(np.load(tmp_path / "out/s1.npy"), outputs, atol=1e-6)
    with pytest.raises(StorageError, match="holds files"):
        write_subject_predictions(Predicting(), result, {"s1": images}, tmp_path / "out")
    with pytest.raises(UsageError, match="name a file"):
        write_subject_predictions(Predicting(), result, {"../s1": images}, tmp_path / "new")
    with pytest.raises(UsageError, match="must define write_prediction"):
        write_subject_predictions(Digits(), result, {"s1": images}, tmp_path / "new")
