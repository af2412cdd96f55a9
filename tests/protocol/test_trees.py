"""Trees and leaves as people hold them come back in the same form, or are refused in our words."""

import array
import enum
import json
import pickle
from collections import defaultdict, deque, namedtuple
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
import torch
from parties import Parties

from secagg import Collector, UsageError, simulate
from secagg._values import tensors, tree

Layer = namedtuple("Layer", "weight bias")
Reversed = namedtuple("Reversed", "bias weight")
Mode = enum.IntEnum("Mode", "TRAIN TEST")


@dataclass(frozen=True, slots=True)
class State:
    layer: Layer
    name: str


def mean_of(make, **options):
    return simulate([make(value) for value in (1.0, 2.0, 6.0)], **options).mean


@pytest.mark.parametrize(
    "make",
    [
        lambda v: Layer(v, 2 * v),
        lambda v: State(Layer(v, None), "first"),
        lambda v: SimpleNamespace(w=v, inner=[Layer(v, "text")]),
        lambda v: deque([v, v], maxlen=2),
        lambda v: defaultdict(list, w=v),
        lambda v: {("dense", "kernel"): v, np.int64(3): v},
        lambda v: {"w": v, "of": [None, b"\0", Path("p"), Mode.TEST, torch.float16, torch.relu]},
    ],
)
def test_containers_and_constants_come_back_as_they_were(make):
    mean = mean_of(make)
    assert (type(mean), mean) == (type(make(3.0)), make(3.0))


def test_a_saved_round_keeps_the_structure_and_names_no_class(tmp_path):
    def make(v):
        state = torch.nn.BatchNorm1d(1).state_dict()
        return {("a", 0): State(Layer(v, None), "first"), "bn": state, "raw": b"\1", "f": len}

    parties = Parties(tmp_path)
    parties.hub.open_round(1, like=make(0.0)).save(tmp_path / "saved")
    assert __name__.encode() not in (tmp_path / "saved").read_bytes()
    collector = Collector.load(tmp_path / "saved", parties.hub)
    for name, value in zip("abc", (1.0, 2.0, 6.0), strict=True):
        collector.add(parties.upload(name, collector, make(value)))
    mean = pickle.loads(pickle.dumps(collector.finish().mean))
    assert (mean["a", 0].layer.weight, mean["a", 0].layer.bias) == (3, None)
    assert (mean["a", 0].name, mean["raw"], mean["f"]) == ("first", b"\1", "len")
    assert mean["bn"]._metadata == make(0.0)["bn"]._metadata


def test_what_a_file_names_is_never_run():
    outline = ["named-tuple", [[0, ["leaf", "w"]]], ["print(1)", "x=print(1)"]]
    assert tree.rebuild(outline, lambda name: 5)._fields == ("_0",)
    with pytest.raises(ValueError, match="no container"):
        tree.rebuild(["os.system", [], "true"], str)


def test_plain_trees_keep_the_outline_and_names_of_version_1():
    leaves, outline = tree.flatten({"a": [1.0], 2: (1,)})
    assert json.loads(json.dumps(outline)) == [
        "dict",
        [["a", ["list", [[0, ["leaf", "a/0"]]]]], [2, ["tuple", [[0, ["leaf", "2/0"]]]]]],
    ]
    assert list(tree.flatten(Layer(1, leaves))[0]) == ["0", "1/a/0", "1/2/0"]
    assert list(tree.flatten(Layer(1, 2), by_field=True)[0]) == ["weight", "bias"]


def test_an_optimizer_takes_its_mean_state_back():
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(2)).backward()
    optimizer.step()
    state = optimizer.state_dict()
    mean = simulate([state] * 3).mean
    optimizer.load_state_dict(mean)
    assert (mean["param_groups"][0]["foreach"], mean["param_groups"][0]["params"]) == (None, [0, 1])
    torch.testing.assert_close(mean["state"], state["state"])


def test_a_models_constants_are_bound_too():
    digests = {tree.model_digest({"w": 1.0, "c": each}) for each in (None, "a", "b", b"a", "None")}
    assert len(digests) == 5


class OnlyArray:
    def __init__(self, values):
        self._values = values

    def __array__(self, dtype=None, copy=None):
        return self._values


class OnlyDLPack:
    def __init__(self, values):
        self.__dlpack__, self.__dlpack_device__ = values.__dlpack__, values.__dlpack_device__


@pytest.mark.parametrize(
    ("make", "dtype"),
    [
        (lambda v: OnlyArray(np.full(2, v, "f2")), "float16"),
        (lambda v: OnlyDLPack(np.full(2, v, "f4")), "float32"),
        (lambda v: OnlyDLPack(torch.full((2,), v, dtype=torch.bfloat16)), "bfloat16"),
        (lambda v: array.array("f", [v, v]), "float32"),
        (lambda v: pd.Series([v, v]), "float64"),
    ],
)
def test_any_array_is_averaged_into_a_numpy_one(make, dtype):
    mean = mean_of(make)
    assert (mean.dtype.name, mean.astype(float).tolist()) == (dtype, [3, 3])


def test_other_real_numbers_become_floats():
    assert mean_of(lambda v: Fraction(int(v), 4)) == 0.75


def test_jax_trees():
    jax = pytest.importorskip("jax")

    @jax.tree_util.register_pytree_node_class
    class Box:
        def __init__(self, value):
            self.value = value

        def tree_flatten(self):
            return (self.value,), None

        @classmethod
        def tree_unflatten(cls, _, children):
            return cls(*children)

    updates = [{"box": Box(jax.numpy.full(2, v, "bfloat16"))} for v in (1, 2, 6)]
    result = simulate(updates, like=jax.eval_shape(lambda: updates[0]))
    mean, total = result.mean["box"].value, result.sum["box"].value
    assert isinstance(mean, jax.Array)
    assert (mean.dtype.name, mean.tolist()) == ("bfloat16", [3, 3])
    assert (total.dtype, total.tolist()) == (np.float64, [9, 9])
    with pytest.raises(UsageError, match="has dtype key"):
        simulate([jax.random.key(0)] * 3)


def test_bfloat16_in_the_other_byte_order():
    values = np.array([1, 2, 3], ml_dtypes.bfloat16)
    swapped = values.view("u2").byteswap().view(values.dtype.newbyteorder(">"))
    assert simulate([swapped] * 3).mean.astype(float).tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("leaf", "message"),
    [
        (torch.nn.Linear(1, 1), "is a Linear.*state_dict"),
        ({1.5}, "is a set"),
        (1j, "is a complex"),
        (np.ones(2, ml_dtypes.float8_e4m3fn), "float8_e4m3fn; convert"),
        (torch.ones(2).to(torch.float8_e5m2), "float8_e5m2; convert"),
        (np.array([None]), "dtype object"),
        (OnlyArray("no array"), "cannot read the values"),
        ({1.5: 1.0}, "keys.*not float"),
    ],
)
def test_what_may_hold_numbers_is_never_taken_for_a_constant(leaf, message):
    with pytest.raises(UsageError, match=message):
        simulate([{"w": 1.0, "odd": leaf}] * 3)


def test_a_constant_alone_is_nothing_to_average():
    with pytest.raises(UsageError, match="is a str"):
        simulate(["a.pt", "b.pt", "c.pt"])


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_tied_tensors_share_a_key(device):
    model = torch.nn.Sequential(*(torch.nn.Linear(3, 3, device=device) for _ in range(3)))
    model[1].weight = model[0].weight
    state = model.state_dict()
    state |= {"turned": state["0.weight"].T, "row 0": state["0.weight"][0]}
    state |= {"row 1": state["0.weight"][1]}
    keys = {name: tensors.storage_key(leaf) for name, leaf in state.items()}
    assert keys["0.weight"] == keys["1.weight"]
    assert len(set(keys.values()) - {None}) == len(state) - 1


def test_only_real_memory_has_a_key():
    values = np.ones((2, 2), "f4")
    assert tensors.storage_key(values) == tensors.storage_key(values[:])
    assert tensors.storage_key(values) != tensors.storage_key(values.view("i4"))
    spread = np.broadcast_to(values[0, 0], (5,)), torch.ones(1).expand(5)
    for leaf in (1.0, np.float32(1), values[:0], torch.eye(2).to_sparse(), *spread):
        assert tensors.storage_key(leaf) is None


@pytest.mark.parametrize("dtype", ["f4", ml_dtypes.bfloat16])
def test_mapped_arrays_are_read_in_place(tmp_path, dtype):
    (tmp_path / "file").write_bytes(bytes(64))
    mapped = np.memmap(tmp_path / "file", dtype, "r")
    assert np.shares_memory(tensors.as_array("w", mapped, tensors.describe("w", mapped)), mapped)
