"""A plan trains as it would in its author's own loop: modes, wrappers and state dicts."""

import pytest
import safetensors.torch
import torch
from digits_plan import Digits, digits
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils.parametrizations import weight_norm
from torch.utils.data import DataLoader, StackDataset, random_split

from secagg import UsageError
from secagg._torch.seeds import seeded
from secagg.federation import Experiment, Scaffold
from secagg.training import DifferentialPrivacy, JointPrivacy, TrainingArgs

LOCAL = DifferentialPrivacy(noise_multiplier=1, max_grad_norm=1)
JOINT = JointPrivacy(noise_multiplier=1e-3, max_grad_norm=1, max_rows=100)
DATA = digits({"a": 40, "b": 40, "c": 40})


def plan_of(build, **members):
    hooks = {
        "init_model": lambda self: build(),
        "training_data": lambda self, data: DataLoader(data, 20),
        "validation_data": lambda self, data: data,
    }
    return type("Plan", (Digits,), hooks | members)


def one_round(sites, plan, **fields):
    federation = sites(plan, data=DATA, policy="off")
    request = federation.request(**fields)
    reply = federation.a.run(request)
    assert reply.ok, federation.a.last_round.error
    assert federation.a.last_round.validation_error is None
    return request.parameters, federation.a.last_round.parameters


def by_hand(kind, start, set_modes=lambda model: model.train()):
    plan = kind()
    plan.load_shared_parameters(start)
    optimizer = plan.init_optimizer()
    set_modes(plan.model)
    for batch in plan.training_data(DATA["a"]):
        optimizer.zero_grad()
        plan.training_step(batch).backward()
        optimizer.step()
    return plan.shared_parameters()


class Body(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(64, 8), nn.BatchNorm1d(8), nn.Dropout(0))


class Loadable(Body):
    @classmethod
    def from_pretrained(cls):
        return cls().eval()


class KeepsItsNorm(Body):
    def train(self, mode=True):
        super().train(mode)
        self[1].eval()
        return self


def headed(body):
    return nn.Sequential(body, nn.Linear(8, 10))


def changed(model, change):
    change(model)
    return model


def frozen(module):
    return module.requires_grad_(False)


# The model, and the modules that are in eval mode while it trains.
BODY = {"0", "0.0", "0.1", "0.2"}
MODES = {
    "frozen backbone": (lambda: headed(frozen(Body()).eval()), BODY),
    "trained backbone": (lambda: headed(Body().eval()), BODY),
    "one norm": (lambda: changed(headed(Body()), lambda m: m[0][1].eval()), {"0.1"}),
    "dropout": (lambda: changed(headed(Body()), lambda m: m[0][2].eval()), {"0.2"}),
    "last stage": (
        lambda: changed(headed(Body().eval()), lambda m: m[0][1].train()),
        BODY - {"0.1"},
    ),
    "whole model": (lambda: headed(Body()).eval(), set()),
    "whole model, frozen norm": (lambda: headed(frozen(Body())).eval(), {"0.1"}),
    "loaded backbone": (lambda: headed(Loadable.from_pretrained()), set()),
    "loaded and frozen": (lambda: headed(frozen(Loadable.from_pretrained())), BODY),
    "overridden train": (lambda: headed(KeepsItsNorm()), {"0.1"}),
}


@pytest.mark.parametrize(("build", "in_eval"), MODES.values(), ids=MODES)
def test_modes_are_those_of_the_authors_loop(sites, build, in_eval):
    seen = []

    def step(self, batch):
        seen.append({name for name, each in self.model.named_modules() if not each.training})
        return Digits.training_step(self, batch)

    def set_modes(model):
        for name, each in model.named_modules():
            each.training = name not in in_eval

    plan = plan_of(build, training_step=step)
    start, end = one_round(sites, plan)
    assert seen == [in_eval] * 2
    torch.testing.assert_close(end, by_hand(plan, start, set_modes))


def test_a_loaded_backbone_that_the_optimizer_leaves_out_stays_in_eval_mode(sites):
    plan = plan_of(
        lambda: headed(Loadable.from_pretrained()),
        init_optimizer=lambda self: torch.optim.SGD(self.model[1].parameters(), lr=0.1),
    )
    assert one_round(sites, plan)[1]["0.1.num_batches_tracked"] == 0


@pytest.mark.parametrize("privacy", [LOCAL, JOINT])
def test_dp_sgd_takes_a_batch_norm_that_stays_in_eval_mode(privacy):
    plan = plan_of(lambda: headed(frozen(Body()).eval()))
    args = TrainingArgs(privacy=privacy)
    start, end = (Experiment(plan, DATA, args=args).run(n).parameters for n in (0, 1))
    assert not end["0.1.running_mean"].any()
    assert not torch.equal(start["1.weight"], end["1.weight"])


@pytest.mark.parametrize(
    "build",
    [
        lambda: headed(Body()).eval(),
        lambda: headed(
            nn.Sequential(nn.Linear(64, 8), nn.BatchNorm1d(8, 1, 1, True, False).eval())
        ),
    ],
)
def test_dp_sgd_refuses_a_batch_norm_that_uses_the_batch_after_all(sites, build):
    federation = sites(plan_of(build), policy="off")
    assert "mixes the rows" in federation.a.run(federation.request(args={"privacy": LOCAL})).reason


@pytest.mark.long
@pytest.mark.parametrize("method", ["lora", "prompt"])
def test_peft_trains_a_loaded_base_in_train_mode_and_is_scored_on_all_inputs(sites, method):
    import peft
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = BertConfig(vocab_size=20, num_hidden_layers=1, num_labels=10, **sizes)
    seen = []

    def build():
        base = BertForSequenceClassification(config).eval()
        base.bert.embeddings.register_forward_pre_hook(
            lambda layer, _, named: seen.append((layer.training, named["token_type_ids"])),
            with_kwargs=True,
        )
        if method == "lora":
            return peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS"))
        prompt = peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=2)
        return peft.get_peft_model(base, prompt)

    def rows(self, data):
        ids, labels = (data.tensors[0][:20, :9] * 16).long(), data.tensors[1][:20]
        ones = torch.ones_like(ids)
        return StackDataset(input_ids=ids, attention_mask=ones, token_type_ids=ones, labels=labels)

    plan = plan_of(
        build,
        persistent=["classifier"],
        training_data=rows,
        validation_data=rows,
        training_step=lambda self, batch: self.model(**batch).loss,
        batch_target=lambda self, batch: batch["labels"],
        predict=lambda self, batch: Digits.predict(self, batch | {"labels": None}),
    )
    start, _ = one_round(sites, plan)
    assert [mode for mode, _ in seen] == [False, True, False]
    assert all(types.any() for _, types in seen)
    assert not any("classifier" in name for name in start)


class Net(nn.Module):
    def __init__(self, wrap=lambda module: module):
        super().__init__()
        self.body, self.head = nn.Linear(64, 8), wrap(nn.Sequential(nn.Linear(8, 10)))

    def forward(self, images):
        return self.head(self.body(images).tanh())


def compiled(module):
    return torch.compile(module, backend="eager")


def dicts_plan(build, **members):
    def rows(self, data):
        return DataLoader(StackDataset(images=data.tensors[0], labels=data.tensors[1]), 20)

    def step(self, batch):
        return nn.functional.cross_entropy(self.model(images=batch["images"]), batch["labels"])

    hooks = {"training_data": rows, "validation_data": rows, "training_step": step}
    return plan_of(build, batch_target=lambda self, batch: batch["labels"], **hooks, **members)


@pytest.mark.parametrize(
    ("build", "wrapped_name"),
    [
        (lambda: nn.DataParallel(Net()), "module.head.0"),
        (lambda: Net(nn.DataParallel), "head.module.0"),
        pytest.param(lambda: compiled(Net()), "_orig_mod.head.0", marks=pytest.mark.long),
        pytest.param(
            lambda: compiled(nn.DataParallel(Net(compiled))),
            "_orig_mod.module.head._orig_mod.0",
            marks=pytest.mark.long,
        ),
    ],
)
def test_a_wrapped_model_acts_as_the_bare_one(sites, tmp_path, build, wrapped_name):
    bare = dicts_plan(Net)
    start, end = one_round(sites, bare)
    wrapped = dicts_plan(build)()
    wrapped.load_shared_parameters(start)
    _, wrapped_end = one_round(sites, type(wrapped), parameters=wrapped.shared_parameters())
    torch.testing.assert_close(wrapped_end[f"{wrapped_name}.weight"], end["head.0.weight"])

    safetensors.torch.save_file(end, tmp_path / "bare")
    wrapped.import_model(tmp_path / "bare")
    torch.testing.assert_close(wrapped.shared_parameters(), wrapped_end)
    for name in ("head.0", wrapped_name):
        shared = dicts_plan(build, persistent=[name])().shared_parameters()
        assert [each.split(".")[-2] for each in shared] == ["body", "body"]


def test_a_layer_that_is_merely_called_module_is_no_wrapper():
    plan = plan_of(lambda: nn.ModuleDict({"module": Net()}), local=["head"])
    with pytest.raises(UsageError, match="no such layer"):
        plan().shared_parameters()


class Packed(nn.Linear):
    """As the 4-bit layers of bitsandbytes, it saves a scale that it does not load."""

    def __init__(self, saved=lambda scale: scale):
        super().__init__(64, 8)
        self.scale, self.saved = torch.rand(8) + 0.5, saved
        self.requires_grad_(False)

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "weight.absmax"] = self.saved(self.scale)

    def forward(self, images):
        return super().forward(images) * self.scale


def test_an_entry_that_a_layer_saves_and_does_not_load_still_arrives(sites):
    plan = plan_of(lambda: headed(Packed()))
    start, end = one_round(sites, plan)
    assert torch.equal(end["0.weight.absmax"], start["0.weight.absmax"])
    torch.testing.assert_close(end, by_hand(plan, start))
    assert "0.weight.absmax" in start.frozen  # so that it gets no noise


def test_a_sized_round_bundles_no_scale_since_a_released_site_would_refuse_that(sites):
    federation = sites(plan_of(lambda: headed(Packed())), data=DATA, rules={})
    request = federation.request()
    collector = federation.open(request, bits=16)
    assert collector.request_for("a").packing.bundled == ("0.bias",)
    end = federation.drive(collector).parameters
    assert torch.equal(end["0.weight.absmax"], request.parameters["0.weight.absmax"])


@pytest.mark.parametrize("is_lenient", [False, True])
def test_an_entry_that_cannot_arrive_is_refused(sites, is_lenient):
    class Lenient(nn.Sequential):
        def load_state_dict(self, state):
            super().load_state_dict(state, strict=False)

    def build():
        return (Lenient if is_lenient else nn.Sequential)(Packed(torch.clone), nn.Linear(8, 10))

    federation = sites(plan_of(build), policy="off")
    assert "other values for '0.weight.absmax'" in federation.a.run(federation.request()).reason
    one_round(sites, plan_of(build, local=["0"]))


def test_a_copied_entry_that_is_the_same_everywhere_survives_the_sums_rounding():
    def build():
        with seeded(0):
            return headed(Packed(torch.clone))

    assert len(Experiment(plan_of(build), DATA, bits=None).run(2).table) == 3


def test_a_missing_scale_points_to_the_layers_quantization():
    plan = plan_of(lambda: headed(Packed()))()
    with pytest.raises(UsageError, match=r"absmax' is missing; .*call that in init_model"):
        plan.load_shared_parameters(headed(nn.Linear(64, 8)).state_dict())


def test_a_plan_made_in_inference_mode_loads():
    given = Digits().shared_parameters()
    with torch.inference_mode():
        plan = Digits()
        plan.load_shared_parameters(given)
    assert torch.equal(plan.model.head.weight, given["head.weight"])


def test_dp_sgd_gives_a_parameter_its_attributes_back(sites):
    class EightBit(nn.Linear):
        """As in bitsandbytes, the first batch moves the scale from the weight to the layer."""

        def forward(self, images):
            if self.weight.scale is not None:
                self.scale, self.weight.scale = self.weight.scale, None
            return super().forward(images) * self.scale

    def build():
        return changed(EightBit(64, 10), lambda layer: setattr(layer.weight, "scale", 2.0))

    def run(build):
        plan = plan_of(build, training_data=lambda self, data: DataLoader(data, 1))
        return Experiment(plan, DATA, args=TrainingArgs(privacy=JOINT)).run(1).parameters

    class Doubled(nn.Linear):
        def forward(self, images):
            return super().forward(images) * 2

    torch.testing.assert_close(run(build), run(lambda: Doubled(64, 10)), atol=1e-4, rtol=0)


def without(prefix):
    def drop(module, state, *_):
        for name in [name for name in state if name.startswith(prefix)]:
            del state[name]

    return lambda model: model.register_state_dict_post_hook(drop)


def renaming(module, state, *_):
    state["gamma"] = state.pop("body.weight")


class Counting(nn.Linear):
    steps = 0

    def forward(self, images):
        self.steps += self.training
        return super().forward(images)

    def get_extra_state(self):
        return torch.tensor(self.steps)

    def set_extra_state(self, state):
        self.steps = int(state)


def adapter_only():
    with seeded(0):
        return changed(headed(frozen(nn.Linear(64, 8))), without("0"))


STATES = {
    "frozen layer left out": adapter_only,
    "renamed": lambda: changed(Net(), lambda m: m.register_state_dict_post_hook(renaming)),
    "checkpointed": lambda: Net(checkpoint_wrapper),
    "parametrized": lambda: headed(weight_norm(nn.Linear(64, 8))),
    "extra state": lambda: headed(Counting(64, 8)),
}


@pytest.mark.parametrize("build", STATES.values(), ids=STATES)
def test_a_state_dict_may_differ_from_the_parameters(sites, build):
    plan = plan_of(build)
    start, end = one_round(sites, plan)
    torch.testing.assert_close(end, by_hand(plan, start))
    assert not any(torch.equal(start[name], end[name]) for name in start)


def test_a_renamed_parameter_is_trained_by_joint_dp_sgd():
    def run(build):
        return Experiment(plan_of(build), DATA, args=TrainingArgs(privacy=JOINT)).run(1).parameters

    gamma, weight = run(STATES["renamed"])["gamma"], run(Net)["body.weight"]
    torch.testing.assert_close(gamma, weight, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "options",
    [
        {"args": TrainingArgs(fedprox_mu=1)},
        {"args": TrainingArgs(privacy=JOINT)},
        {"strategy": Scaffold()},
    ],
)
def test_a_method_that_would_pass_over_a_renamed_copy_is_refused(options):
    def copying(module, state, *_):
        state["gamma"] = state.pop("body.weight").detach()

    plan = plan_of(lambda: changed(Net(), lambda m: m.register_state_dict_post_hook(copying)))
    with pytest.raises(UsageError, match=r"cannot tell which entry .* is 'body\.weight'"):
        Experiment(plan, DATA, **options).run(1)


def test_a_state_dict_that_takes_no_options_is_refused():
    class Bare(Net):
        def state_dict(self):
            return super().state_dict()

    with pytest.raises(UsageError, match="state_dict must take"):
        plan_of(Bare)()


@pytest.mark.parametrize("trains", [True, False])
def test_a_parameter_that_trains_outside_the_model_is_warned_of(caplog, trains):
    def optimizer(self):
        self.scale = nn.Parameter(torch.ones(()), requires_grad=trains)
        return torch.optim.SGD([*self.model.parameters(), self.scale], lr=0.1)

    Experiment(plan_of(Net, init_optimizer=optimizer), DATA).run(1)
    assert ("a site warns: the optimizer trains parameters outside" in caplog.text) == trains


def test_a_random_split_is_the_same_in_every_round():
    held_out = []

    def split(self, data):
        training, self.held_out = random_split(data, [30, 10])
        held_out.append(tuple(self.held_out.indices))
        return training

    plan = plan_of(Net, training_data=split, validation_data=lambda self, data: self.held_out)
    Experiment(plan, DATA).run(2)
    assert len(held_out) > len(set(held_out)) == len(DATA)


def test_training_that_the_state_dict_would_lose_is_refused(sites):
    federation = sites(plan_of(lambda: changed(Net(), without("body"))), policy="off")
    assert "leaves out 'body.weight'" in federation.a.run(federation.request()).reason


def test_state_that_is_no_tensor_must_be_local(sites, tmp_path):
    class Noted(nn.Linear):
        def get_extra_state(self):
            return None

        def set_extra_state(self, state):
            pass

    def build():
        return nn.Sequential(Noted(64, 8), Noted(8, 10))

    with pytest.raises(UsageError, match=r"'1\._extra_state' is none.*local"):
        plan_of(build, local=["0"])()
    plan = plan_of(build, local=["*._extra_state"])
    assert len(one_round(sites, plan)[1]) == 4
    with pytest.raises(UsageError, match="safetensors cannot hold"):
        plan().export_model(tmp_path / "model")
