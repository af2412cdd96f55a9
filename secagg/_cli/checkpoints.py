"""Checkpoints as NumPy arrays by name. No file is ever run as code, and only .pt needs torch."""

import re
import warnings
import zipfile
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .._base.errors import SecaggError, StorageError, UsageError
from .._base.files import new_file

Arrays: TypeAlias = dict[str, NDArray[Any]]

# What DataParallel and torch.compile put before every name.
_WRAPPER_PREFIXES = ("module.", "_orig_mod.")
_ZIP_MARKS = (b"PK\x03\x04", b"PK\x05\x06")
_USUAL_KEYS = ("state_dict", "model_state_dict", "model")


def read_checkpoint(path: str, *, key: str | None = None) -> Arrays:
    """Read a checkpoint, whatever its file is called. `key` picks one of several state dicts."""
    try:
        arrays = _read(path, key)
    except (SecaggError, MemoryError):
        raise
    except Exception as error:  # three foreign parsers, each with errors of its own
        reason = getattr(error, "strerror", None) or str(error).split("\n")[0].split(". ")[0]
        raise StorageError(f"cannot read {path}: {reason or 'it is cut short'}") from error
    if not arrays:
        raise UsageError(f"{path} holds no tensors")
    return dict(zip(bare_names(arrays), arrays.values(), strict=True))


def is_checkpoint(head: bytes) -> bool:
    """Tell from a file's first bytes: a zip, safetensors' JSON, or torch's pickle before 1.6."""
    return head.startswith((*_ZIP_MARKS, b"\x80")) or head[8:9] == b"{"


def bare_names(names: Collection[str]) -> list[str]:
    """Return the names without a wrapper's prefix, if all have it."""
    for prefix in _WRAPPER_PREFIXES:
        if names and all(name.startswith(prefix) for name in names):
            return bare_names([name.removeprefix(prefix) for name in names])
    return list(names)


def check_format(path: str) -> None:
    """Raise unless `write_checkpoint` can write the format that the file's name asks for."""
    if _writer(path) is _write_torch:
        _import_torch(path)


def write_checkpoint(path: str, arrays: Mapping[str, NDArray[Any]], *, overwrite: bool) -> None:
    dense = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    with new_file(path, overwrite=overwrite) as draft:
        _writer(path)(draft, dense)


def _read(path: str, key: str | None) -> Arrays:
    with open(path, "rb") as file:
        head = file.read(9)
    if not is_checkpoint(head):
        raise UsageError(f"{path} is not a safetensors, .npz or .pt checkpoint")
    if head.startswith(_ZIP_MARKS):
        with zipfile.ZipFile(path) as archive:
            pickled = any(name.endswith("/data.pkl") for name in archive.namelist())
        return _read_torch(path, key) if pickled else _read_npz(path)
    if head[8:] == b"{":
        return _read_safetensors(path)
    return _read_torch(path, key)


def _read_safetensors(path: str) -> Arrays:
    from safetensors import safe_open

    with safe_open(path, "np") as file:
        names = file.keys()
        if any(file.get_slice(name).get_dtype() == "BF16" for name in names):
            _bfloat16()  # safetensors asks NumPy for the type by name
        return {name: file.get_tensor(name) for name in names}


def _read_npz(path: str) -> Arrays:
    with np.load(path, allow_pickle=False) as archive:
        arrays = dict(archive)
    for name, array in arrays.items():
        if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf":
            raise UsageError(
                f"{name!r} in {path} is not an array of real numbers; remove it or, if it is "
                "bfloat16, which .npz cannot hold, use safetensors"
            )
    return {name: a.astype(a.dtype.newbyteorder("="), copy=False) for name, a in arrays.items()}


def _read_torch(path: str, key: str | None) -> Arrays:
    torch = _import_torch(path)
    with open(path, "rb") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            content = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:
            if not re.search("weights.only", str(error), re.IGNORECASE):
                raise
            raise UsageError(
                f"{path} is damaged or holds more than weights, and loading that could run code; "
                "write it with torch.save(model.state_dict(), ...)"
            ) from error
    arrays = {}
    for name, tensor in _state_dict(content, path, key, torch.is_tensor).items():
        if tensor.dtype == torch.bfloat16:
            arrays[name] = tensor.detach().view(torch.int16).numpy().view(_bfloat16())
        else:
            arrays[name] = tensor.numpy(force=True)
    return arrays


def _state_dict(
    content: object, path: str, key: str | None, is_tensor: Callable[[object], bool]
) -> Mapping[str, Any]:
    """Find the one state dict in a .pt file; never pick a part of a model in silence."""

    def is_state(value: object) -> bool:
        return isinstance(value, Mapping) and all(
            isinstance(name, str) and is_tensor(tensor) for name, tensor in value.items()
        )

    if not isinstance(content, Mapping):
        raise UsageError(f"{path} holds a {type(content).__name__}, not a state dict")
    if is_state(content):
        return content
    wrapped = {str(name): value for name, value in content.items() if is_state(value) and value}
    if key in wrapped:
        return wrapped[key]  # type: ignore[no-any-return]
    if not wrapped:
        odd = next(name for name, value in content.items() if not is_state({name: value}))
        raise UsageError(f"{path} holds no state dict: {odd!r} is not a tensor; save tensors only")
    (name, state), *others = wrapped.items()
    tensors_beside = any(is_tensor(value) and value.ndim for value in content.values())
    if key is None and not others and (name in _USUAL_KEYS or not tensors_beside):
        return state  # type: ignore[no-any-return]
    raise UsageError(
        f"say which entry of {path} is the model, with --key: {', '.join(map(repr, wrapped))}"
    )


def _writer(path: str) -> Callable[[Path, Arrays], None]:
    writers = {".safetensors": _write_safetensors, ".npz": _write_npz}
    writers |= dict.fromkeys((".pt", ".pth"), _write_torch)
    if (suffix := Path(path).suffix.lower()) not in writers:
        raise UsageError(f"cannot tell a format from {path}; end it in .safetensors, .npz or .pt")
    return writers[suffix]


def _write_safetensors(draft: Path, arrays: Arrays) -> None:
    from safetensors.numpy import save

    draft.write_bytes(save(arrays, metadata={"format": "pt"}))  # transformers asks for the mark


def _write_npz(draft: Path, arrays: Arrays) -> None:
    # Not np.savez, which would take a tensor named "file" for its own argument.
    with zipfile.ZipFile(draft, "w") as archive:
        for name, array in arrays.items():
            if array.dtype.name == "bfloat16":
                raise UsageError(f".npz cannot hold {name!r}, a bfloat16; write .safetensors")
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def _write_torch(draft: Path, arrays: Arrays) -> None:
    torch = _import_torch("a .pt file")
    state = {}
    for name, array in arrays.items():
        if array.dtype.name == "bfloat16":
            state[name] = torch.tensor(array.view(np.int16)).view(torch.bfloat16)
        else:
            state[name] = torch.tensor(array)
    with draft.open("wb") as file:
        torch.save(state, file)


def _bfloat16() -> Any:
    import ml_dtypes  # It can take a second to load, so only when a file needs it.

    return ml_dtypes.bfloat16


def _import_torch(path: str) -> Any:
    try:
        import torch
    except ImportError:
        raise UsageError(
            f'{path} needs torch: pip install ".[torch]", or use safetensors'
        ) from None
    if torch.__version__ < "2.6":  # a TorchVersion, which compares as a version
        raise UsageError(f'{path} needs torch 2.6 or later to be safe: pip install ".[torch]"')
    return torch
