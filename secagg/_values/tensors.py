"""One array, tensor or number: what it is, its bytes in place, and the way back."""

import array
import numbers
import re
import sys
from collections.abc import Hashable, Mapping
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._base.errors import RangeError, SecaggError, UsageError
from .._native.vectors import DTYPES, STORAGE

_NUMBERS = {bool: "bool", int: "int64", numbers.Real: "float64"}
_NUMPY_NAMES = {STORAGE[name]: name for name in DTYPES if name != "bfloat16"}
_ARRAY_PROTOCOLS = ("__array__", "__array_interface__", "__dlpack__")
_VALUES_AT_ONCE = 1 << 18
_SAMPLE = 4096

# Each float's binary digits, and the exponent of its smallest step.
PRECISION = {
    "float16": (11, -24),
    "bfloat16": (8, -133),
    "float32": (24, -149),
    "float64": (53, -1074),
}


class TensorInfo(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    library: str  # "numpy", "numpy-scalar", "python", "jax", or "torch:" and the device


def is_array(leaf: Any) -> bool:
    """Whether NumPy can be asked for its values."""
    return isinstance(leaf, array.array) or any(hasattr(leaf, each) for each in _ARRAY_PROTOCOLS)


def describe(name: str, leaf: Any) -> TensorInfo:
    # If a library is not loaded, nobody holds its tensors.
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if isinstance(leaf, np.ndarray | np.generic):
        if hasattr(leaf, "mask"):
            raise UsageError(f"tensor {name!r} is a MaskedArray; fill its gaps with .filled()")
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
    elif jax and isinstance(leaf, jax.Array | jax.ShapeDtypeStruct):
        info = TensorInfo(leaf.dtype.name, tuple(leaf.shape), "jax")
    elif kinds := [dtype for kind, dtype in _NUMBERS.items() if isinstance(leaf, kind)]:
        info = TensorInfo(kinds[0], (), "python")
    elif is_array(leaf):
        # An array on a disk or a device is not fetched just to learn its shape.
        known = isinstance(getattr(leaf, "dtype", None), np.dtype) and hasattr(leaf, "shape")
        seen = leaf if known else _fetch(name, leaf)
        info = TensorInfo(seen.dtype.name, tuple(seen.shape), "numpy")
    else:
        raise UsageError(
            f"{name!r} is a {type(leaf).__name__}; pass an array, a tensor, a number, or a mapping "
            "of them such as a state_dict(), or leave it out"
        )
    if info.dtype not in DTYPES:
        raise UsageError(
            f"tensor {name!r} has dtype {info.dtype}; convert it to one of {', '.join(DTYPES)}"
        )
    return info


def storage_key(leaf: Any) -> Hashable | None:
    """A key that is equal for tied leaves: the same memory, shape, strides and dtype.

    It holds while the leaves live. Numbers, empty arrays and broadcast ones have none: a
    broadcast zero that stands for many tensors ties nothing.
    """
    torch = sys.modules.get("torch")
    place: Hashable
    if isinstance(leaf, np.ndarray):
        place, strides = leaf.ctypes.data, leaf.strides
    elif torch and isinstance(leaf, torch.Tensor):
        try:
            # A tensor without memory has no address, but its storage is one object.
            memory = leaf.data_ptr() or (leaf.untyped_storage(), leaf.storage_offset())
            place, strides = (leaf.device, memory, leaf.is_neg()), leaf.stride()
        except (RuntimeError, ValueError):  # sparse, lazy or wrapped: there is no one storage
            return None
    else:
        return None
    shape = tuple(leaf.shape)
    steps = tuple(stride for size, stride in zip(shape, strides, strict=True) if size > 1)
    return None if 0 in shape or 0 in steps else (place, shape, steps, leaf.dtype)


def first_names(leaves: Mapping[str, Any]) -> dict[str, str]:
    """For each leaf, the first of the names under which its storage appears. Often its own."""
    by_storage: dict[Hashable, str] = {}
    firsts = {}
    for name, leaf in leaves.items():
        key = storage_key(leaf)
        firsts[name] = name if key is None else by_storage.setdefault(key, name)
    return firsts


def can_restore(library: str, shape: tuple[int, ...]) -> bool:
    if library in ("python", "numpy-scalar"):
        return shape == ()
    return re.fullmatch(r"numpy|jax|torch:[a-z_]+(:[0-9]+)?", library) is not None


def as_array(name: str, leaf: Any, info: TensorInfo) -> NDArray[Any]:
    """Return the values in their `STORAGE` dtype, without a copy if they are in main memory."""
    if info.library.startswith("torch"):
        try:
            tensor = leaf.detach()
            if info.dtype == "bfloat16":
                tensor = tensor.resolve_neg().view(sys.modules["torch"].int16)
            leaf = tensor.numpy(force=True)
        except (RuntimeError, TypeError) as error:
            raise UsageError(f"cannot read the values of tensor {name!r}: {error}") from None
    elif info.library != "python" and not isinstance(leaf, np.ndarray | np.generic):
        leaf = _fetch(name, leaf)
        if (leaf.dtype.name, leaf.shape) != (info.dtype, info.shape):
            raise UsageError(
                f"tensor {name!r} does not hold the {info.dtype} values of shape {info.shape} "
                "that it declares; pass a NumPy array"
            )
    if info.dtype == "bfloat16":
        leaf = np.asarray(leaf)
        leaf = leaf.view(STORAGE["bfloat16"].newbyteorder(leaf.dtype.byteorder))
    try:
        return np.asarray(leaf, STORAGE[info.dtype])
    except OverflowError:
        raise RangeError(f"{name!r} does not fit in {info.dtype}; scale it down") from None


def _fetch(name: str, leaf: Any) -> NDArray[Any]:
    """Ask another library's array for its values, in each way that it offers."""
    ways: list[Any] = []
    if not hasattr(leaf, "__dlpack__") or hasattr(leaf, "__array__"):
        ways.append(np.asarray)
    if hasattr(leaf, "__dlpack__"):
        ways += [np.from_dlpack, lambda leaf: np.from_dlpack(leaf, device="cpu")]
        if "torch" in sys.modules:
            ways.append(_fetch_through_torch)
    failures = []
    for way in ways:
        try:
            return way(leaf)  # type: ignore[no-any-return]
        except (SecaggError, MemoryError):
            raise
        except Exception as error:  # each library has errors of its own
            failures.append(error)
    raise UsageError(
        f"cannot read the values of tensor {name!r} ({failures[0]}); pass a NumPy array"
    )


def _fetch_through_torch(leaf: Any) -> Any:
    """NumPy's DLPack knows no bfloat16."""
    tensor = sys.modules["torch"].from_dlpack(leaf)
    info = describe("", tensor)
    return restore(as_array("", tensor, info), info.dtype, "numpy")


def restore(values: NDArray[Any], dtype: str, library: str) -> Any:
    """The inverse of `as_array`. Values that the library cannot hold stay in NumPy."""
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
    if library == "jax" and values.dtype != object:
        try:
            jax = import_module("jax")
        except ImportError:
            raise UsageError("this round returns JAX arrays: pip install jax") from None
        # Unless told otherwise, JAX would cut a 64-bit sum to 32 bits.
        if jax.dtypes.canonicalize_dtype(values.dtype) == values.dtype:
            return jax.numpy.asarray(values)
    return values[()] if library == "numpy-scalar" else values


def is_finite(values: NDArray[Any], dtype: str) -> bool:
    if dtype == "bfloat16":
        return bool((values & 0x7FFF).max(initial=0) < 0x7F80)
    return bool(np.isfinite(values).all())


def as_float64(values: NDArray[Any], dtype: str) -> NDArray[np.float64]:
    """A copy of floats in their `STORAGE` dtype, which is exact."""
    if dtype == "bfloat16":
        values = np.asarray(values.astype(np.uint32) << np.uint32(16)).view(np.float32)
    with np.errstate(invalid="ignore"):
        return values.astype(np.float64)


def cast(values: NDArray[Any], dtype: str, to: str) -> NDArray[Any]:
    """Floats from one `STORAGE` dtype to another, each rounded once."""
    if dtype == to:
        return values
    exact = as_float64(values, dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        if to != "bfloat16":
            return exact.astype(STORAGE[to])
        # A plain cast would round to float32 first.
        digits, least_exponent = PRECISION[to]
        step = np.maximum(np.frexp(exact)[1] - digits, least_exponent)
        single = np.asarray(np.ldexp(np.rint(np.ldexp(exact, -step)), step), np.float32)
    return np.asarray(single.view(np.uint32) >> np.uint32(16), np.uint16)


def wide_dtype(dtype: str) -> str:
    """The dtype in which a tensor's mean change is given."""
    return "float32" if dtype in ("float16", "bfloat16", "float32") else "float64"


def widened(base: NDArray[Any], like: NDArray[Any]) -> NDArray[Any]:
    """A base in the dtype of a node's values, which may be float32 where the base has 16 bits."""
    if base.dtype == like.dtype:
        return base
    if base.dtype == STORAGE["bfloat16"]:
        return np.asarray(np.left_shift(base, 16, dtype=np.uint32)).view(np.float32)
    return base.astype(np.float32)


def sample(values: NDArray[Any]) -> NDArray[Any]:
    """A few thousand of some flat values. The stride is odd, as a tensor's rows mostly are not."""
    return values[:: values.size // _SAMPLE | 1]


def largest_finite(values: NDArray[Any], dtype: str) -> float:
    """The greatest magnitude among floats in their `STORAGE` dtype, in bounded memory."""
    # Without its sign, a float's bits are in the order of its magnitude.
    bits = values.reshape(-1).view(f"u{values.itemsize}")
    unsigned = bits.dtype.type((1 << (8 * values.itemsize - 1)) - 1)
    infinity = unsigned ^ bits.dtype.type((1 << (PRECISION[dtype][0] - 1)) - 1)
    top = np.zeros(1, bits.dtype)
    for start in range(0, bits.size, _VALUES_AT_ONCE):
        part = bits[start : start + _VALUES_AT_ONCE] & unsigned
        most = part.max()
        top[0] = max(top[0], most if most < infinity else part[part < infinity].max(initial=0))
    return float(as_float64(top.view(values.dtype), dtype)[0])
