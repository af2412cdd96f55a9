"""One array, tensor or number: what it is, its bytes in place, and the way back."""

import re
import sys
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._base.errors import RangeError, UsageError
from .._native.vectors import DTYPES, STORAGE

_NUMBERS = {bool: "bool", int: "int64", float: "float64"}
_NUMPY_NAMES = {STORAGE[name]: name for name in DTYPES if name != "bfloat16"}


class TensorInfo(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    library: str  # "numpy", "numpy-scalar", "python", or "torch:" and the device


def describe(name: str, leaf: Any) -> TensorInfo:
    torch = sys.modules.get("torch")  # if it is not loaded, nobody holds a tensor
    if isinstance(leaf, np.ndarray | np.generic) and not hasattr(leaf, "mask"):
        library = "numpy" if isinstance(leaf, np.ndarray) else "numpy-scalar"
        info = TensorInfo(_NUMPY_NAMES.get(leaf.dtype) or leaf.dtype.name, leaf.shape, library)
    elif torch and isinstance(leaf, torch.Tensor):
        if leaf.layout != torch.strided or leaf.is_nested:
            raise UsageError(f"tensor {name!r} is not dense; convert it with .to_dense()")
        if torch.nn.parameter.is_lazy(leaf):
            raise UsageError(f"tensor {name!r} has no shape yet; run the model once")
        device = "cpu" if leaf.is_meta else leaf.device
        dtype = str(leaf.dtype).removeprefix("torch.")
        info = TensorInfo(dtype, tuple(leaf.shape), f"torch:{device}")
    elif type(leaf) in _NUMBERS:
        info = TensorInfo(_NUMBERS[type(leaf)], (), "python")
    else:
        raise UsageError(
            f"{name!r} is a {type(leaf).__name__}; pass a plain NumPy array, a PyTorch tensor or "
            "a number, or leave it out"
        )
    if info.dtype not in DTYPES:
        raise UsageError(
            f"tensor {name!r} has dtype {info.dtype}; convert it to one of {', '.join(DTYPES)}"
        )
    return info


def can_restore(library: str, shape: tuple[int, ...]) -> bool:
    if library in ("python", "numpy-scalar"):
        return shape == ()
    return re.fullmatch(r"numpy|torch:[a-z_]+(:[0-9]+)?", library) is not None


def as_array(name: str, leaf: Any, info: TensorInfo) -> NDArray[Any]:
    """Return the values in their `STORAGE` dtype, without a copy if they are in main memory."""
    if info.library.startswith("torch"):
        tensor = leaf.detach()
        if info.dtype == "bfloat16":
            tensor = tensor.resolve_neg().view(sys.modules["torch"].int16)
        try:
            leaf = tensor.numpy(force=True)
        except (RuntimeError, TypeError) as error:
            raise UsageError(f"cannot read the values of tensor {name!r}: {error}") from None
    if info.dtype == "bfloat16":
        return np.asarray(leaf).view(STORAGE["bfloat16"])
    try:
        return np.asarray(leaf, STORAGE[info.dtype])
    except OverflowError:
        raise RangeError(f"{name!r} does not fit in {info.dtype}; scale it down") from None


def restore(values: NDArray[Any], dtype: str, library: str) -> Any:
    """The inverse of `as_array`. Values that are Python integers stay in NumPy."""
    if library == "python":
        return values.item()
    if library.startswith("torch") and values.dtype != object:
        try:
            torch = import_module("torch")
        except ImportError:
            raise UsageError('this round returns tensors: pip install ".[torch]"') from None
        if dtype == "bfloat16":
            tensor = torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
        else:
            tensor = torch.from_numpy(values)
        try:
            return tensor.to(library.removeprefix("torch:"))
        except (RuntimeError, AssertionError):
            return tensor  # the round was resumed on a machine without that device
    if dtype == "bfloat16":
        values = values.view(import_module("ml_dtypes").bfloat16)
    return values[()] if library == "numpy-scalar" else values


def is_finite(values: NDArray[Any], dtype: str) -> bool:
    if dtype == "bfloat16":
        return bool((values & 0x7FFF).max() < 0x7F80)
    return bool(np.isfinite(values).all())
