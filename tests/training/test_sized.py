"""Sized rounds, and the models whose tensors are frozen, tied or infinite."""

import io
import math

import pytest
import torch
from digits_plan import Digits, digits, same
from torch import nn

from secagg import DropoutError
from secagg.training import zero_controls

WIDE = {"model_args": {"width": 300}}


def exact_mean(federation):
    records = [node.last_round for node in federation.nodes.values()]
    total = sum(each.samples for each in records)
    return {
        name: (sum(r.parameters[name].double() * r.samples for r in records) / total).to(t.dtype)
        for name, t in records[0].parameters.items()
    }


@pytest.mark.parametrize("rules", [None, {"sums": ["scaffold"]}])
def test_bits_is_all_that_is_set_and_any_process_answers_the_second_sum(sites, rules):
    sized, exact = sites(rules=rules), sites()
    aux = zero_controls(Digits(WIDE["model_args"]))
    first = sized.drive(sized.open(sized.request(aux=aux, **WIDE), bits=16), restart=True)
    expected = exact.round(exact.request(aux=aux, **WIDE))
    torch.testing.assert_close(first.parameters, expected.parameters, rtol=0, atol=2e-4)
    torch.testing.assert_close(first.aux, expected.aux, rtol=0, atol=2e-4)
    assert first.metrics == pytest.approx(expected.metrics)
    assert sized.uploaded["a"] < 0.28 * exact.uploaded["a"]

    request = sized.request(2, **WIDE)
    collector = sized.open(request, bits=16, scales=first.scales, state_ids=first.state_ids)
    for name, message in collector.pending_messages().items():
        collector.add(sized.nodes[name].handle(message))
    assert not collector.follow_ups()  # The scales have spared it the second sum.
    torch.testing.assert_close(collector.finish().parameters, exact_mean(sized), rtol=0, atol=4e-4)


@pytest.mark.parametrize(
    ("session", "options"),
    [
        ({"scheme": "lattice"}, {}),
        ({"scheme": "lattice"}, {"bits": 16}),
        ({"threshold": 0.5}, {"bits": 32}),
    ],
)
def test_other_sessions_give_the_same_mean(sites, session, options):
    federation = sites(session=session)
    result = federation.round(federation.request(args={"validation_ratio": 0.2}, **WIDE), **options)
    tolerance = 4e-4 if options.get("bits") == 16 else 1e-6
    torch.testing.assert_close(result.parameters, exact_mean(federation), rtol=0, atol=tolerance)
    request = federation.request(args={"validation_ratio": 0.2}, train=False, **WIDE)
    scored = federation.round(request, scales=result.scales, **options)
    assert scored.metrics["global/accuracy"] == pytest.approx(result.metrics["global/accuracy"])
    assert scored.scales == result.scales


def test_a_node_gone_before_the_second_sum_leaves_those_tensors_as_they_were(sites):
    federation = sites()
    request = federation.request(**WIDE)
    collector = federation.open(request, bits=16)
    for name, message in collector.pending_messages().items():
        collector.add(federation.nodes[name].handle(message))
    assert collector.follow_ups()
    with pytest.raises(DropoutError):
        federation.drive(collector, silent="c")
    result = collector.finish(partial=True)
    assert result.skipped == ("body.weight", "body.bias", "head.weight")
    assert all(torch.equal(result.parameters[n], request.parameters[n]) for n in result.skipped)
    assert result.scales


def test_aux_vars_that_miss_their_second_sum_are_named(sites):
    federation, aux = sites(), zero_controls(Digits())
    scales = {"body.weight": 1e3}
    collector = federation.open(federation.request(aux=aux), bits=16, scales=scales)
    for name, message in collector.pending_messages().items():
        collector.add(federation.nodes[name].handle(message))
    assert collector.finish(partial=True).skipped == ("scaffold/body.weight",)


class Adapted(Digits):
    """Many frozen layers, large and small, around two trained ones that share their weight."""

    def init_model(self):
        frozen = [layer for _ in range(8) for layer in (nn.Linear(64, 64), nn.LayerNorm(64))]
        model = nn.Sequential(*frozen, nn.Linear(64, 10)).requires_grad_(False)
        model.insert(16, nn.Linear(64, 64, bias=False))
        model.insert(17, nn.Linear(64, 64, bias=False))
        if self.model_args.get("tied", True):
            model[17].weight = model[16].weight
        return model


def test_frozen_tensors_cost_nothing_and_tied_ones_travel_once(sites):
    federation = sites(Adapted)
    request = federation.request()
    result = federation.round(request, bits=16)
    assert federation.uploaded["a"] < 2 * 64 * 64 + 2000
    torch.testing.assert_close(result.parameters, exact_mean(federation), rtol=0, atol=1e-4)
    changed = {n for n, t in result.parameters.items() if not torch.equal(t, request.parameters[n])}
    assert changed == {"16.weight", "17.weight"}

    federation.round(federation.request(2, parameters=result.parameters), bits=16)
    assert federation.uploaded["a"] < 2 * 64 * 64 + 2000
    file = io.BytesIO()
    torch.save(result.parameters, file)
    assert same(torch.load(io.BytesIO(file.getvalue()), weights_only=True), result.parameters)


def test_a_state_dict_shows_its_ties_and_a_false_tie_is_refused(sites):
    federation, state = sites(Adapted), Adapted().model.state_dict()
    assert (
        federation.open(federation.request(parameters=state), bits=16).request_for("a").packing.tied
    )
    untied = federation.request(parameters=state, model_args={"tied": False})
    assert federation.reply(untied, bits=16).step == "merge_parameters"


def test_a_frozen_tensor_that_changes_all_the_same_is_averaged(sites):
    class Teacher(Adapted):
        def training_step(self, batch):
            self.model[1].bias.data += batch[0].mean()
            return super().training_step(batch)

    federation = sites(Teacher)
    result = federation.round(federation.request(), bits=16)
    assert result.parameters["1.bias"].min() > 0.5
    torch.testing.assert_close(result.parameters, exact_mean(federation), rtol=0, atol=2e-4)


class Masked(Digits):
    def init_model(self):
        model = super().init_model()
        for name, value in {"inf": -math.inf, "least": torch.finfo().min, "billion": -1e9}.items():
            model.register_buffer(name, torch.full((70, 70), value).triu(1))
        model.register_buffer("nan", torch.tensor([math.nan, 1.0]))
        model.register_buffer("observed", torch.tensor(math.inf))  # as quantization starts
        return model

    def training_step(self, batch):
        self.model.observed = torch.minimum(self.model.observed, batch[0].mean())
        return super().training_step(batch)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("options", [{"secure": False}, {}, {"bits": 16}])
def test_constant_buffers_of_any_size_come_back_as_they_were(sites, options):
    federation = sites(Masked, policy="allowed", sums={"model": lambda update: update.parameters})
    request = federation.request()
    collector = federation.open(request, **options)
    trained = federation.drive(collector).parameters
    later = federation.drive(collector.open_sum("model", bits=options.get("bits"))).mean
    for model in trained, later:
        for name in ("inf", "least", "billion", "nan"):
            torch.testing.assert_close(
                model[name], request.parameters[name], rtol=0, atol=0, equal_nan=True
            )
        torch.testing.assert_close(model["observed"], exact_mean(federation)["observed"])


def test_many_metrics_stay_exact_in_a_sized_round(sites):
    class Many(Digits):
        def testing_step(self, batch):
            return {f"m{i}": 10.0 ** (i % 12 - 6) for i in range(100)}

    federation = sites(Many, data=digits(dict.fromkeys("abc", 10)), rules={"validation_ratio": 0.2})
    args = {"validation_ratio": 0.2, "metrics": [f"m{i}" for i in range(100)]}
    metrics = federation.round(federation.request(args=args), bits=8).metrics
    assert all(metrics[f"local/m{i}"] == pytest.approx(10.0 ** (i % 12 - 6)) for i in range(100))
