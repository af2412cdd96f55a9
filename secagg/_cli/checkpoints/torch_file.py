"""PyTorch's files, read as weights only. They alone need torch."""

import pickletools
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, BinaryIO

from numpy.typing import NDArray

from ..._base.checks import quoted
from ..._base.errors import UsageError
from ..._base.limits import MAX_NESTING
from ..._values import tensors as _tensors
from ..terminal import warn
from . import stand_ins
from .checkpoint import Checkpoint, Contents, Packing, check_memory, numpy_dtype

_USUAL_KEYS = ("state_dict", "model_state_dict", "model")
_PICKLES_BEFORE_CONTENT = 3  # in the format before torch 1.6: a mark, a version, the platform


def read(path: str, key: str | None, *, zipped: bool) -> Checkpoint:
    torch = import_torch(path)
    state = _state_dict(_load(torch, path, zipped), path, key, torch)
    tensors, ties = {}, {}
    firsts: dict[object, str] = {}
    for name, tensor in state.items():
        if not torch.is_tensor(tensor):
            warn(f"note: {name!r} in {path} is no tensor, and is left out")
            continue
        tensors[name] = _as_numpy(torch, name, tensor)
        place = _tensors.storage_key(tensor)
        if place is not None and firsts.setdefault(place, name) != name:
            ties[name] = firsts[place]
    return Checkpoint(tensors, Packing(ties))


def _load(torch: Any, path: str, zipped: bool) -> object:
    mappable = False
    if zipped:
        with zipfile.ZipFile(path) as archive:
            packed = [each for each in archive.infolist() if each.compress_type]
            check_memory(path, sum(each.file_size for each in packed))
            mappable = not packed and not path.endswith(".safetensors")
            content = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
            if content.removesuffix("data.pkl") + "constants.pkl" in archive.namelist():
                raise _not_weights(path)  # TorchScript
            with archive.open(content) as member:
                harmless = stand_ins.for_names_in(member, torch.Tensor)
    else:
        with open(path, "rb") as file:
            for _ in range(_PICKLES_BEFORE_CONTENT):
                if any(code.name.endswith("GLOBAL") for code, _, _ in pickletools.genops(file)):
                    raise _not_weights(path)
            harmless = stand_ins.for_names_in(file, torch.Tensor)
    with open(path, "rb") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            with _allowing_only(torch.serialization, harmless):
                source = path if mappable else file
                return torch.load(source, map_location="cpu", weights_only=True, mmap=mappable)
        except Exception as error:
            if not re.search("weights.only", str(error), re.IGNORECASE):
                raise
            raise _not_weights(path) from error


@contextmanager
def _allowing_only(serialization: Any, harmless: list[tuple[type, str]]) -> Iterator[None]:
    """A class that another library has allowed could otherwise win over its stand-in."""
    others = serialization.get_safe_globals()
    serialization.clear_safe_globals()
    try:
        with serialization.safe_globals(harmless):
            yield
    finally:
        serialization.add_safe_globals(others)


def _not_weights(path: str) -> UsageError:
    return UsageError(
        f"{path} is damaged or holds more than weights, and loading that could run code; "
        "write it with torch.save(model.state_dict(), ...)"
    )


def _as_numpy(torch: Any, name: str, tensor: Any) -> NDArray[Any]:
    dtype = str(tensor.dtype).removeprefix("torch.")
    if dtype.startswith("float8"):  # no round takes it, but `inspect` shows it
        return tensor.detach().view(torch.uint8).numpy().view(numpy_dtype(dtype))  # type: ignore[no-any-return]
    info = _tensors.describe(name, tensor)
    return _tensors.as_array(name, tensor, info).view(numpy_dtype(dtype))


def _state_dict(content: object, path: str, key: str | None, torch: Any) -> Mapping[str, Any]:
    """Find the one state dict in a .pt file; never pick a part of a model in silence."""

    def belongs(name: object, value: object) -> bool:
        # A layer's `get_extra_state` may return anything.
        return isinstance(name, str) and (torch.is_tensor(value) or name.endswith("_extra_state"))

    def is_state(value: object) -> bool:
        return isinstance(value, Mapping) and all(belongs(*item) for item in value.items())

    seen: set[int] = set()

    def states(holder: Mapping[Any, Any], depth: int) -> Iterator[tuple[str, Any]]:
        """By their keys, joined with '/'. An optimizer's state holds none."""
        if depth < MAX_NESTING and id(holder) not in seen and "param_groups" not in holder:
            seen.add(id(holder))
            for name, value in holder.items():
                if is_state(value) and value:
                    yield str(name), value
                elif isinstance(value, Mapping):
                    yield from ((f"{name}/{n}", state) for n, state in states(value, depth + 1))

    if isinstance(content, stand_ins.Unread):
        raise _not_weights(path)
    if not isinstance(content, Mapping):
        raise UsageError(f"{path} holds a {type(content).__name__}, not a state dict")
    if is_state(content):
        return content
    found: dict[str, Mapping[str, Any]] = dict(states(content, 0))
    if key in found:
        return found[key]
    outermost = {name: state for name, state in found.items() if name in map(str, content)}
    # Where the model's own entry is no state dict, what lies beside it is not the model.
    odd_model = [name for name in _USUAL_KEYS if name in content and name not in found]
    odd_model = [name for name in odd_model if isinstance(content[name], stand_ins.Unread)]
    if not found:
        odd = odd_model or [name for name, value in content.items() if not belongs(name, value)]
        raise UsageError(
            f"{path} holds no state dict: {odd[0]!r} is not a tensor; save model.state_dict()"
        )
    (name, state), *others = (outermost or found).items()
    tensors_beside = any(torch.is_tensor(value) and value.ndim for value in content.values())
    usual = name.rpartition("/")[2] in _USUAL_KEYS
    plain_guess = outermost and not tensors_beside and not odd_model
    if key is None and not others and (usual or plain_guess):
        return state
    raise UsageError(f"say which entry of {path} is the model, with --key: {quoted(found)}")


def write(file: BinaryIO, contents: Contents, ties: Mapping[str, str]) -> None:
    torch = import_torch("a .pt file")
    state = {}

    def add(name: str, values: NDArray[Any]) -> None:
        info = _tensors.describe(name, values)
        bits = _tensors.as_array(name, values, info)
        writable = bits if bits.flags.writeable else bits.copy()
        state[name] = _tensors.restore(writable, info.dtype, "torch:cpu")

    contents.feed(add)
    torch.save(state | {name: state[first] for name, first in ties.items()}, file)


def import_torch(path: str) -> Any:
    try:
        import torch
    except ImportError:
        raise UsageError(
            f'{path} needs torch: pip install ".[torch]", or use safetensors'
        ) from None
    if torch.__version__ < "2.6":  # a TorchVersion, which compares as a version
        raise UsageError(f'{path} needs torch 2.6 or later to be safe: pip install ".[torch]"')
    return torch
