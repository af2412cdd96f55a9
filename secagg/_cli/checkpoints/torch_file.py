"""PyTorch's files, read as weights only. They alone need torch."""

import pickle
import pickletools
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

from numpy.typing import NDArray

from ..._base.checks import quoted
from ..._base.errors import UsageError
from ..._base.limits import MAX_NESTING
from ..._values import tensors as _tensors
from ..terminal import warn
from . import stand_ins
from .checkpoint import Contents, ModelPacking, StoredModel, check_memory, numpy_dtype

_USUAL_KEYS = ("state_dict", "model_state_dict", "model")
_PICKLES_BEFORE_CONTENT = 3  # in the format before torch 1.6: a mark, a version, the platform


def read(path: str, key: str | None, *, zipped: bool) -> StoredModel:
    torch = import_torch(path)
    content = _load(torch, path, zipped)
    state = _state_dict(content, path, key, torch)
    tensors, ties = {}, {}
    first_name_at: dict[object, str] = {}
    for name, tensor in state.items():
        if not torch.is_tensor(tensor):
            warn(f"note: {name!r} in {path} is no tensor, and is left out")
            continue
        if tensor.is_quantized:
            raise _not_floats(path)
        tensors[name] = _as_numpy(torch, name, tensor)
        place = _tensors.storage_key(tensor)
        if place in first_name_at:
            ties[name] = first_name_at[place]
        elif place is not None:
            first_name_at[place] = name
    return StoredModel(tensors, ModelPacking(ties, left_out=_entries_beside(state, content)))


def _entries_beside(state: object, content: Any) -> list[str]:
    """The keys of a training checkpoint, less the one that is the state dict."""
    if state is content:
        return []
    names = []
    for name, value in content.items():
        if isinstance(value, Mapping) and any(each is state for each in value.values()):
            names += [f"{name}/{inner}" for inner in _entries_beside(state, value)]
        elif value is not state:
            names.append(str(name))
    return names


def _load(torch: Any, path: str, zipped: bool) -> object:
    if zipped:
        with zipfile.ZipFile(path) as archive:
            compressed = [entry for entry in archive.infolist() if entry.compress_type]
            check_memory(path, sum(entry.file_size for entry in compressed))
            content = _pickle_in_zip(archive, path)
        # Given such a path, torch would take the file for what its name says.
        mappable = not compressed and not path.endswith(".safetensors")
    else:
        content, mappable = _pickle_in_old_format(path), False
    _check_tensors_are_whole(content, path)

    def load() -> object:
        with open(path, "rb") as file:
            source = path if mappable else file
            return torch.load(source, map_location="cpu", weights_only=True, mmap=mappable)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return stand_ins.load_with_stand_ins(torch, content, load)
        except pickle.UnpicklingError as error:
            raise _not_weights(path) from error


def _pickle_in_zip(archive: zipfile.ZipFile, path: str) -> bytes:
    names = archive.namelist()
    content = next(name for name in names if name.endswith("/data.pkl"))
    is_torchscript = content.removesuffix("data.pkl") + "constants.pkl" in names
    if is_torchscript:
        raise _not_weights(path)
    return archive.read(content)


def _pickle_in_old_format(path: str) -> bytes:
    """The pickles follow one another with no lengths. pickletools finds each one's end, unrun."""
    with open(path, "rb") as file:
        for _ in range(_PICKLES_BEFORE_CONTENT):
            if any(code.name.endswith("GLOBAL") for code, _, _ in pickletools.genops(file)):
                raise _not_weights(path)  # a pickle that torch.save did not write
        start = file.tell()
        for _ in pickletools.genops(file):
            pass
        size = file.tell() - start
        file.seek(start)
        return file.read(size)


def _check_tensors_are_whole(content: bytes, path: str) -> None:
    """Some classes of tensor keep their values elsewhere, and would be read as empty or wrong."""
    # A pickle names a class or function on a line of its own.
    if b"\nDTensor\n" in content or b"\nShardedTensor\n" in content:
        raise UsageError(
            f"{path} holds one GPU's slices of sharded tensors; save the model's full state dict "
            "alone, as get_model_state_dict gives it with StateDictOptions(full_state_dict=True)"
        )
    if b"\n_rebuild_wrapper_subclass\n" in content:
        raise _not_floats(path)


def _not_floats(path: str) -> UsageError:
    return UsageError(
        f"{path} holds quantized or wrapped tensors, which have no mean; save the model's float "
        "weights alone, and quantize the mean"
    )


def _not_weights(path: str) -> UsageError:
    return UsageError(
        f"{path} is damaged or holds more than weights, and loading that could run code; "
        "write it with torch.save(model.state_dict(), ...)"
    )


def _as_numpy(torch: Any, name: str, tensor: Any) -> NDArray[Any]:
    dtype = str(tensor.dtype).removeprefix("torch.")
    if dtype.startswith("float8"):  # no round takes it, but `inspect` shows it
        bits: NDArray[Any] = tensor.detach().view(torch.uint8).numpy()
        return bits.view(numpy_dtype(dtype))
    info = _tensors.describe(name, tensor)
    return _tensors.as_array(name, tensor, info).view(numpy_dtype(dtype))


def _state_dict(content: object, path: str, key: str | None, torch: Any) -> Mapping[str, Any]:
    """Find the one state dict in a .pt file; never pick a part of a model in silence."""
    if isinstance(content, stand_ins.Unread):
        raise _not_weights(path)
    if not isinstance(content, Mapping):
        raise UsageError(f"{path} holds a {type(content).__name__}, not a state dict")
    if _is_state_dict(content, torch):
        return content
    found = dict(_state_dicts_in(content, torch, depth=0, seen=set()))
    if key in found:
        return found[key]
    whole_models = [name for name in _USUAL_KEYS if isinstance(content.get(name), stand_ins.Unread)]
    if not found:
        strangers = [name for name, value in content.items() if not _is_state(name, value, torch)]
        example = (whole_models or strangers)[0]
        raise UsageError(
            f"{path} holds no state dict: {example!r} is not a tensor; save model.state_dict()"
        )
    outer_keys = {str(name) for name in content}
    outermost = [name for name in found if name in outer_keys]
    candidates = outermost or list(found)
    if key is None and len(candidates) == 1:
        (name,) = candidates
        if name.rpartition("/")[2] in _USUAL_KEYS:
            return found[name]
        # Beside loose tensors or a whole model, a state dict may be only a part, such as a loss's.
        has_loose_tensors = any(torch.is_tensor(value) and value.ndim for value in content.values())
        if outermost and not has_loose_tensors and not whole_models:
            return found[name]
    raise UsageError(f"say which entry of {path} is the model, with --key: {quoted(found)}")


def _is_state(name: object, value: object, torch: Any) -> bool:
    # A layer's `get_extra_state` may return anything.
    return isinstance(name, str) and (torch.is_tensor(value) or name.endswith("_extra_state"))


def _is_state_dict(mapping: Mapping[Any, Any], torch: Any) -> bool:
    return all(_is_state(name, value, torch) for name, value in mapping.items())


def _state_dicts_in(
    holder: Mapping[Any, Any], torch: Any, *, depth: int, seen: set[int]
) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Each with its keys, joined with '/'. A file can make a dict hold itself, hence `seen`."""
    is_optimizer_state = "param_groups" in holder
    if is_optimizer_state or depth >= MAX_NESTING or id(holder) in seen:
        return
    seen.add(id(holder))
    for name, value in holder.items():
        if not isinstance(value, Mapping) or not value:
            continue
        if _is_state_dict(value, torch):
            yield str(name), value
        else:
            for inner, state in _state_dicts_in(value, torch, depth=depth + 1, seen=seen):
                yield f"{name}/{inner}", state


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
