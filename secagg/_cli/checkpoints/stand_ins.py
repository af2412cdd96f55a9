"""Harmless stand-ins for the classes that a training checkpoint holds beside its weights.

torch's weights-only reader refuses a whole file for one NumPy score or settings object. It can be
told what to use for each such name, so it gets classes that do nothing. The names are found by
reading the file's instructions, not by following them, and nothing that they name is imported.
"""

import pickletools
from _compat_pickle import IMPORT_MAPPING, NAME_MAPPING
from collections import OrderedDict
from typing import IO, Any


class Unread:
    """In the place of an object that is neither a tensor nor plain data."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def _mapping(*_: object) -> object:
    return OrderedDict()


def _list(*_: object) -> object:
    return []


def _method(*_: object) -> object:
    return Unread


_FILLED_AS = {"SETITEM": _mapping, "SETITEMS": _mapping, "APPEND": _list, "APPENDS": _list}


def for_names_in(file: IO[bytes], tensor: type) -> list[tuple[type, str]]:
    """Read one pickle's instructions, and return a stand-in for each name in them."""
    stand_ins: list[tuple[type, str]] = [(Unread, "Unread")]
    for name, make in _uses(file).items():
        if name == "builtins.getattr":  # how a file names a method, which it may go on to call
            make = _method
        if make is None and name.endswith("Tensor"):  # MONAI's MetaTensor, for one
            kind = type("Tensor", (tensor,), {"__setstate__": Unread.__setstate__})
        else:
            kind = type(name.rpartition(".")[2], (Unread,), {"__new__": make} if make else {})
        stand_ins.append((kind, name))
    return stand_ins


def _uses(file: IO[bytes]) -> dict[str, Any]:
    """By name: what stands in for its objects, if the file goes on to fill them."""
    uses: dict[str, Any] = {}
    frames: list[list[str | None]] = [[]]  # the stack, split at marks: each object's class name
    memo: dict[Any, str | None] = {}
    for code, argument, _ in pickletools.genops(file):
        if code.name == "MARK":
            frames.append([])
        elif code.name in ("BINPUT", "LONG_BINPUT"):
            memo[argument] = frames[-1][-1]
        elif code.name in ("BINGET", "LONG_BINGET"):
            frames[-1].append(memo.get(argument))
        elif code.name == "GLOBAL":
            frames[-1].append(name := _full_name(str(argument)))
            uses.setdefault(name, None)
        else:
            operands = code.stack_before
            if pickletools.markobject in operands:
                frames.pop()
                operands = operands[: operands.index(pickletools.markobject)]
            taken = [frames[-1].pop() for _ in operands]
            keeps = code.name in ("REDUCE", "NEWOBJ", "BUILD", *_FILLED_AS)
            subject = taken[-1] if keeps else None
            if subject and code.name in _FILLED_AS:
                uses[subject] = _FILLED_AS[code.name]
            frames[-1] += [subject] * len(code.stack_after)
    return uses


def _full_name(argument: str) -> str:
    """torch writes the names of Python 2, and reads them as those of Python 3."""
    module, _, name = argument.partition(" ")
    return ".".join(NAME_MAPPING.get((module, name), (IMPORT_MAPPING.get(module, module), name)))
