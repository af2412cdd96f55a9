import math

import numpy as np
import pytest
import torch
from sklearn import metrics
from torch import nn
from torch.utils.data import DataLoader, StackDataset, TensorDataset

from secagg import UsageError
from secagg.training import TrainingPlan
from secagg.training._fitting.loop import Runner
from secagg.training._scoring.scores import metric_direction
from secagg.training._scoring.validation import evaluate, predict_rows


class Echo(TrainingPlan):
    """Its outputs are its inputs."""

    init_optimizer = training_data = training_step = lambda self, *given: None

    def init_model(self):
        model = nn.PReLU(init=1.0)
        return model.double()


def plan_with(**members):
    return type("Plan", (Echo,), members)()


def scores(names, *columns, batch_size=4, **members):
    loader = DataLoader(TensorDataset(columns[0].double(), *columns[1:]), batch_size)
    return evaluate(plan_with(**members), loader, names, Runner()).scores


def drawn(*shape, classes=2, seed=0):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(classes, shape[:1] + shape[2:], generator=generator)
    return torch.randn(shape, generator=generator), labels


def test_arguments_reach_scikit_learn():
    output, labels = drawn(60, 3, classes=3)
    guess, chance = output.argmax(1), output.softmax(1)
    expected = {
        "f1(average='weighted')": metrics.f1_score(labels, guess, average="weighted"),
        "precision(average=micro)": metrics.precision_score(labels, guess, average="micro"),
        "recall(label=2)": metrics.recall_score(labels == 2, guess == 2),
        "f1(label=[0, 2])": metrics.f1_score(labels != 1, guess != 1),
        "roc_auc(label=0)": metrics.roc_auc_score(labels == 0, chance[:, 0]),
    }
    got = scores(expected, output, labels)
    assert {name: value for name, (value, _) in got.items()} == pytest.approx(expected)


@pytest.mark.parametrize("columns", [1, 2])
@pytest.mark.parametrize("kind", ["logits", "probabilities"])
def test_a_threshold_is_a_probability_whatever_the_outputs(kind, columns, caplog):
    output, labels = drawn(60, 1)
    chance = output.sigmoid()
    forms = {"logits": [1 + 0 * output, 1 + output], "probabilities": [1 - chance, chance]}
    given = torch.cat(forms[kind], 1) if columns == 2 else output if kind == "logits" else chance
    got = scores(["accuracy(threshold=0.3)", "roc_auc"], given, labels, output_kind=kind)
    expected = metrics.accuracy_score(labels, chance > 0.3), metrics.roc_auc_score(labels, chance)
    assert [value for value, _ in got.values()] == pytest.approx(expected)
    assert not caplog.text


def test_a_guess_about_the_outputs_is_told(caplog):
    output, labels = drawn(20, 1)
    right = scores(["accuracy"], output, labels)
    assert not caplog.text
    two_heads = {"predict": lambda self, x: (x.sigmoid(), (-x).sigmoid())[0]}
    assert scores(["accuracy"], output, labels, **two_heads) == right
    assert "guessed that Plan.predict gives probabilities" in caplog.text
    scores(["accuracy"], output.sigmoid(), labels)
    assert "gives logits, though all lie in [0, 1]" in caplog.text


@pytest.mark.parametrize("name", ["precision", "recall", "f1"])
def test_weighted_by_their_counts_the_nodes_scores_pool_exactly(name):
    output, labels = drawn(60, 1)
    labels[:20], output[40:] = 0, -1
    parts = [scores([name], output[n : n + 20], labels[n : n + 20])[name] for n in (0, 20, 40)]
    pooled = sum(value * count for value, count in parts) / sum(count for _, count in parts)
    assert pooled == pytest.approx(getattr(metrics, f"{name}_score")(labels, output > 0))


def test_regression_skips_unknown_targets():
    got = scores(["mae"], torch.tensor([1.0, 2, 3]), torch.tensor([2, math.nan, 6]))
    assert got == {"mae": (2, 2)}


@pytest.mark.parametrize(
    "name",
    [
        "f1(average=mean)",
        "f1(2)",
        "f1(label=9)",
        "f1(label=1, average=macro)",
        "mse(label=1)",
        "accuracy(threshold=1)",
        "dice(label=exit())",
        "dice(label=1)(label=1)",
        "dice(",
        "auc",
    ],
)
def test_a_wrong_metric_is_refused(name):
    with pytest.raises(UsageError, match="metric"):
        scores([name], *drawn(4, 2))


MONAI_SCORES = {
    "dice": 0.55155283,
    "dice(label=2)": 0.52648884,
    "dice(label=[1, 2])": 0.77521807,
    "hausdorff95(label=1, spacing=[1, 1, 2.5])": 3.3548317,
}


def volumes():
    output = nn.functional.interpolate(drawn(3, 3, 3, 3, 3)[0], size=9, mode="trilinear")
    return output, output.roll(2, -1).roll(1, -3).argmax(1)


def test_dice_and_hausdorff_match_monai():
    output, labels = volumes()
    for target in labels, labels[:, None]:
        got = scores(MONAI_SCORES, output, target, batch_size=2)
        assert got == {name: (pytest.approx(each), 3) for name, each in MONAI_SCORES.items()}


@pytest.mark.long
def test_the_stored_scores_are_monais():
    monai = pytest.importorskip("monai.metrics")
    output, labels = volumes()
    found, true = (nn.functional.one_hot(x, 3).movedim(-1, 1) for x in (output.argmax(1), labels))
    dice = monai.compute_dice(found, true)
    distance = monai.compute_hausdorff_distance(found, true, percentile=95, spacing=[1.0, 1.0, 2.5])
    expected = {
        "dice": dice[:, 1:].mean(),
        "dice(label=2)": dice[:, 2].mean(),
        "dice(label=[1, 2])": monai.compute_dice(1 - found[:, :1], 1 - true[:, :1]).mean(),
        "hausdorff95(label=1, spacing=[1, 1, 2.5])": distance[:, 0].mean(),
    }
    assert {name: float(each) for name, each in expected.items()} == pytest.approx(MONAI_SCORES)


@pytest.mark.parametrize("channel", [(), (1,)])
def test_an_empty_case_is_skipped_and_a_missed_one_is_not(channel):
    true, output = torch.zeros(3, 3, 4), -torch.ones(3, 3, 4)
    true[:2, 0, 0], output[0, 0, 3] = 1, 1
    shape = (3, *channel, 3, 4)
    got = scores(["dice", "hausdorff95"], output.view(shape), true.view(shape))
    assert got == {"dice": (0, 2), "hausdorff95": ((3 + 5) / 2, 2)}


@pytest.mark.parametrize("batch_size", [1, 2, 5])
@pytest.mark.parametrize("reduce", [torch.mean, torch.Tensor.tolist, lambda values: values])
def test_rows_where_a_metric_is_undefined_are_skipped(reduce, batch_size):
    def step(self, batch):
        return {"share": reduce(self.model(batch[0]) / batch[1])}

    columns = torch.tensor([1.0, 0, 3, 0, 8]), torch.tensor([1.0, 0, 1, 0, 1])
    got = scores(["share"], *columns, batch_size=batch_size, testing_step=step)
    assert got == {"share": (4, 3)}


def test_a_metric_that_no_row_defines_is_left_out_with_a_warning(caplog):
    assert not scores(["x"], torch.ones(3), testing_step=lambda self, batch: {"x": math.nan})
    assert "x is undefined" in caplog.text


@pytest.mark.parametrize("wild", [math.nan, math.inf])
def test_a_model_that_diverges_on_one_row_is_not_scored_on_the_rest(wild):
    def step(self, batch):
        return {"x": self.model(batch[0]) * 0}

    value, rows = scores(["x"], torch.tensor([1, wild, 1]), testing_step=step)["x"]
    assert (math.isnan(value), rows) == (True, 3)


def test_directions_are_known_or_said_to_be_guessed():
    plan = plan_with(higher_is_better={"gain_loss": True, "gap": False})
    names = ["dice(label=1)", "hausdorff95", "mae", "gain_loss", "gap", "val_loss", "rmse", "merry"]
    assert [metric_direction(plan, name) for name in names] == [
        *[(True, False), (False, False), (False, False), (True, False), (False, False)],
        *[(False, True), (False, True), (True, True)],
    ]


def test_dict_batches_are_scored_and_predicted():
    class Named(nn.Linear):
        def forward(self, image, mask=None):
            return super().forward(image)

    plan = plan_with(init_model=lambda self: Named(3, 2), batch_target=lambda self, b: b["label"])
    images, labels = drawn(37, 3)
    data = StackDataset(image=images, label=labels, subject=[f"p{n}" for n in range(37)])
    expected = plan.model(images).detach()
    accuracy = metrics.accuracy_score(labels, expected.argmax(1))
    found = evaluate(plan, DataLoader(data, 8), ["accuracy"], Runner())
    assert (found.scores, found.rows) == ({"accuracy": (pytest.approx(accuracy), 37)}, 37)
    as_numpy = [{"image": np.float64(row)} for row in images.numpy()]
    for inputs in data, as_numpy, DataLoader(data, 5, shuffle=True, drop_last=True):
        torch.testing.assert_close(predict_rows(plan, inputs), expected)


@pytest.mark.parametrize("members", [{"output_kind": "sigmoid"}, {"higher_is_better": ["dice"]}])
def test_a_wrong_setting_is_named(members):
    with pytest.raises(UsageError, match=next(iter(members))):
        plan_with(**members)


def one_hot(labels, classes=3):
    return nn.functional.one_hot(labels, classes).movedim(-1, 1)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.float32])
def test_one_hot_masks_are_scored_as_their_class_numbers(dtype):
    output, labels = volumes()
    for given in output, output.softmax(1), output.log_softmax(1):
        got = scores(MONAI_SCORES, given, one_hot(labels).to(dtype), batch_size=2)
        assert got == {name: (pytest.approx(each), 3) for name, each in MONAI_SCORES.items()}
    flat = output[..., 0], labels[..., 0]
    names = ["dice", "accuracy", "f1"]
    assert scores(names, flat[0], one_hot(flat[1]).to(dtype)) == scores(names, *flat)


def nested_regions():
    """Each channel lies within the one before it. The last two are missed."""
    true = torch.zeros(2, 3, 16, 16)
    true[:, 0, 2:14, 2:14] = true[:, 1, 6:10, 6:10] = true[:, 2, 7:9, 7:9] = 1
    found = true.clone()
    found[:, 1:] = 0
    return found, true


@pytest.mark.parametrize("kind", ["logits", "probabilities"])
def test_regions_are_scored_channel_by_channel(kind):
    found, true = nested_regions()
    output = 2 * found - 1 if kind == "logits" else 0.4 + 0.2 * found
    expected = {
        "dice(regions=True)": 1 / 3,
        "dice(regions=True, label=1)": 0,
        "dice(regions=True, label=[0, 1])": 1,
        "dice(regions=True, label=0, threshold=0.1)": 2 * 144 / (144 + 256),
        "hausdorff95(regions=True, label=0)": 0,
    }
    got = scores(expected, output, true, output_kind=kind)
    assert got == {name: (pytest.approx(each), 2) for name, each in expected.items()}


@pytest.mark.long
def test_overlapping_regions_match_monai():
    monai = pytest.importorskip("monai.metrics")
    output = volumes()[0]
    true = output.roll(2, -1) > 0
    got = scores(["dice(regions=True)", "hausdorff95(regions=True)"], output, true)
    distance = monai.compute_hausdorff_distance(output > 0, true, True, percentile=95)
    expected = [monai.compute_dice(output > 0, true).mean(), distance.mean()]
    assert [value for value, _ in got.values()] == pytest.approx(list(map(float, expected)))


@pytest.mark.parametrize(
    "true",
    [
        nested_regions()[1],
        nested_regions()[1][..., None].expand(-1, -1, -1, -1, 16),
        nested_regions()[1].movedim(1, -1),
        nested_regions()[1][:, :, 8],
        one_hot(volumes()[1][..., 0]).movedim(1, -1),
        one_hot(volumes()[1]) * 0.7 + 0.1,
        nested_regions()[1].repeat(1, 4, 1, 1),
    ],
    ids=["2-D", "3-D", "channels last", "1-D", "one-hot, channels last", "soft", "many"],
)
@pytest.mark.parametrize("name", ["dice", "accuracy"])
def test_channels_are_never_taken_for_an_axis_of_the_image(name, true):
    with pytest.raises(UsageError, match=r"dice\(regions=True\)"):
        scores([name], -torch.ones(true.shape), true)


@pytest.mark.parametrize("image", [(12, 12), (12, 12, 12), (4, 12, 12)])
def test_one_mask_gets_one_score_with_or_without_a_channel_axis(image):
    output = nn.functional.interpolate(drawn(3, 1, *[3] * len(image))[0], size=image)
    true, names = output.roll(1, -1) > 0, ["dice", "hausdorff95", "accuracy"]
    expected = scores(names, output, true, batch_size=2)
    squeezing = {"predict": lambda self, x: x.squeeze(), "batch_size": 2}
    assert scores(names, output, true[:, 0], batch_size=2) == expected
    assert scores(names, output, true, **squeezing) == expected
    assert scores(names, output, true[:, 0], **squeezing) == expected
    if len(image) == 2:  # Otherwise only the input or the model tells that these have no channels.
        assert scores(names, output[:, 0], true[:, 0]) == expected


@pytest.mark.parametrize(
    ("layer", "given", "true"),
    [
        (nn.Conv2d(1, 10, 1), (1, 16, 16), (10, 16, 16)),
        (nn.Conv2d(8, 8, 1), (8, 8, 8), (8, 8, 8)),
        (nn.Conv2d(3, 8, 3), (3, 10, 10), (8, 8, 8)),
        (nn.Conv1d(6, 6, 1), (6, 16), (6, 16)),
        (nn.Sequential(nn.Conv3d(1, 8, (4, 1, 1)), nn.Flatten(1, 2)), (1, 4, 8, 8), (8, 8, 8)),
    ],
    ids=["more channels", "as many", "cropped", "1-D", "from a video"],
)
def test_as_many_channels_as_an_image_has_rows_are_still_channels(layer, given, true):
    inputs, target = drawn(4, *given)[0], drawn(4, *true, seed=1)[0] > 0
    with pytest.raises(UsageError, match=r"dice\(regions=True\)"):
        scores(["dice"], inputs, target, init_model=lambda self: layer.double())


@pytest.mark.parametrize("image", [(6, 40), (4, 16, 16), (8, 8, 8)])
def test_convolutions_tell_that_a_mask_of_any_shape_has_no_channels(image):
    layer = (nn.Conv2d if len(image) == 2 else nn.Conv3d)(1, 1, 1).double()
    inputs, names = drawn(4, *image)[0], ["dice", "hausdorff95"]
    true, found = inputs.roll(1, -1) > 0, layer(inputs[:, None].double()).detach()
    model = nn.Sequential(nn.Unflatten(1, (1, -1)), layer, nn.Flatten(1, 2))
    got = scores(names, inputs, true, init_model=lambda self: model)
    assert got == scores(names, found, true[:, None])


def test_a_label_of_minus_100_is_left_out():
    output, labels = volumes()
    labels[:, :4] = -100
    names = ["dice", "accuracy", "f1", "roc_auc"]
    assert scores(names, output, labels) == scores(names, output[:, :, 4:], labels[:, 4:])
    with pytest.raises(UsageError, match="cannot leave pixels out"):
        scores(["hausdorff95"], output, labels)


@pytest.mark.parametrize(
    ("name", "output", "target", "message"),
    [
        ("dice", (4, 2, 5, 5), torch.full((4, 5, 5), 255), "or -100 for one to leave out"),
        ("dice", (4, 1, 5, 5), torch.full((4, 1, 5, 5), 0.3), "must be class numbers"),
        ("dice", (4, 2), torch.ones(4), "scores images"),
        ("dice", (4, 2, 5, 6), torch.ones(4, 6, 5), "do not fit"),
        ("dice(regions=True)", (4, 2, 5, 5), torch.ones(4, 5, 5), "in the outputs' shape"),
        ("f1", (4, 3), torch.ones(4, 3), "one-hot or multiple labels"),
        ("accuracy", (4, 7, 3), torch.ones(4, 7), "on axis 1"),
        ("accuracy", (4, 3, 3), torch.ones(4, 3), "either axis"),
        ("mse", (4, 3), torch.ones(4, 1), "one output for each target"),
        ("mse", (4, 2, 3), torch.ones(4, 3, 2), "in the same order"),
        ("pooled_roc_auc", (4, 3), torch.ones(4), r"pooled_roc_auc\(classes=3\)"),
        ("pooled_roc_auc(classes=4)", (4, 3), torch.ones(4), r"pooled_roc_auc\(classes=3\)"),
    ],
)
def test_outputs_and_targets_that_could_mislead_are_refused(name, output, target, message):
    with pytest.raises(UsageError, match=message):
        scores([name], drawn(*output)[0], target)


@pytest.mark.parametrize("columns", [1, 3])
def test_a_squeezed_last_batch_of_one_row_counts(columns):
    output, labels = drawn(9, columns, classes=max(columns, 2))
    got = scores(["accuracy"], output, labels[:, None], predict=lambda self, x: x.squeeze())
    assert got == scores(["accuracy"], output, labels)


def test_outputs_that_predict_has_flattened_count_in_batches_of_any_size():
    output, labels = drawn(9, 1, 5)
    got = scores(["accuracy"], output, labels, predict=lambda self, x: x.ravel())
    assert got == {"accuracy": (metrics.accuracy_score(labels.ravel(), output.ravel() > 0), 9)}


def test_a_lone_log_probability_is_not_taken_for_a_logit():
    output, labels = drawn(20, 1)
    got = scores(["accuracy"], output, labels, predict=lambda self, x: nn.functional.logsigmoid(x))
    assert got == {"accuracy": (metrics.accuracy_score(labels, output > 0), 20)}


def test_a_metric_may_first_come_in_a_late_batch_even_under_a_built_in_name():
    def step(self, batch):
        return {"dice": batch[0]} if batch[0].min() > 4 else {}

    assert scores(["dice"], torch.arange(10), testing_step=step) == {"dice": (8.5, 2)}


def test_leaving_a_metric_out_does_not_hide_that_the_model_has_diverged():
    def step(self, batch):
        output = self.model(batch[0])
        return {"x": output} if output.isfinite().all() else {}

    got = scores(["x"], torch.tensor([1, math.nan]), batch_size=1, testing_step=step)
    assert math.isnan(got["x"][0])
