"""Loading a .pt file with harmless stand-ins for all that it holds beside tensors and plain data.

A .pt file is a pickle. torch's weights-only reader builds tensors and plain containers from it,
and refuses the whole file for any other name, such as that of a NumPy score or a settings object.
torch can list those names without following them, and can be told what to use for each. It gets
classes that do nothing, so nothing that a file names is ever imported or called.
"""

import io
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class Unread:
    """In the place of an object that is neither a tensor nor plain data."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def load_with_stand_ins(torch: Any, content: bytes, load: Callable[[], object]) -> object:
    """Return what `load` gives. It is a weights-only `torch.load` of a file that has this pickle.

    Raises `pickle.UnpicklingError` where torch refuses the file even so.
    """
    with _nothing_else_allowed(torch):
        stand_ins = {name: _stand_in(torch, name) for name in _unsafe_names(torch, content)}
        while True:
            allowed = [(kind, name) for name, kind in stand_ins.items()]
            try:
                with torch.serialization.safe_globals([Unread, *allowed]):
                    return load()
            except (pickle.UnpicklingError, TypeError) as error:  # TypeError: in older torch
                # A name does not tell whether its class is a kind of dict or list. If it is, the
                # file goes on to put items in it, and torch names the stand-in that took none.
                refusal = str(error)
                name = next((name for name in stand_ins if _label(name) in refusal), None)
                if name is None or stand_ins[name] in (_BecomesList, _BecomesDict):
                    raise
                stand_ins[name] = _BecomesList if " lists, " in refusal else _BecomesDict


def _unsafe_names(torch: Any, content: bytes) -> list[str]:
    """torch lists names only from a zip, so the pickle gets one: older files have none."""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("archive/data.pkl", content)
        archive.writestr("archive/version", "3")
    file.seek(0)
    return list(torch.serialization.get_unsafe_globals_in_checkpoint(file))


def _stand_in(torch: Any, name: str) -> type:
    if name == "builtins.getattr":  # how a file names a method, which it may go on to call
        return _BecomesMethod
    if name.endswith("Tensor"):  # MONAI's MetaTensor, for one, whose values are kept
        return type(_label(name), (torch.Tensor,), {"__setstate__": Unread.__setstate__})
    return type(_label(name), (Unread,), {})


def _label(name: str) -> str:
    return f"<stand-in for {name}>"


# torch calls only what is allowed, and fills only plain containers, not their subclasses.
class _BecomesMethod:
    def __new__(cls, *_: object) -> Any:
        return Unread


class _BecomesList:
    def __new__(cls, *_: object) -> Any:
        return []


class _BecomesDict:
    def __new__(cls, *_: object) -> Any:
        return OrderedDict()  # unlike a dict, it takes attributes too


@contextmanager
def _nothing_else_allowed(torch: Any) -> Iterator[None]:
    """A class that another library has allowed would not be listed, and its code would run."""
    others = torch.serialization.get_safe_globals()
    torch.serialization.clear_safe_globals()
    try:
        yield
    finally:
        torch.serialization.add_safe_globals(others)
