"""Finds the objects that a plan or a dataset can reach, and so the places where it keeps state."""

import dis
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import islice
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch.utils.data import Dataset

UNSET = object()  # the value of a variable that does not exist

Named = tuple[str, Any]

_CODE = (FunctionType, MethodType, staticmethod, classmethod, property, partial, type, ModuleType)
_SCALARS = (str, int, float)
_PLAIN_CONTAINERS = (dict, OrderedDict, list, tuple, set, deque)  # They have no attributes.


@dataclass(frozen=True)
class Variable:
    """A name that code can assign to, outside any object's own attributes.

    `holder` is a module's globals, a closure's cell, a class or a module.
    """

    name: str
    holder: dict[str, Any] | CellType | type | ModuleType

    def read(self) -> Any:
        if isinstance(self.holder, dict):
            return self.holder.get(self.name, UNSET)
        if isinstance(self.holder, CellType):
            try:
                return self.holder.cell_contents
            except ValueError:
                return UNSET
        return vars(self.holder).get(self.name, UNSET)

    def write(self, value: Any) -> None:
        if isinstance(self.holder, dict):
            if value is UNSET:
                del self.holder[self.name]
            else:
                self.holder[self.name] = value
            return
        attribute = "cell_contents" if isinstance(self.holder, CellType) else self.name
        if value is UNSET:
            delattr(self.holder, attribute)
        else:
            setattr(self.holder, attribute, value)


class Walk:
    """Goes through containers, and through the attributes of each object that `enters` accepts.

    `methods` names the methods that will be called. If there are any, the walk also follows the
    user's code from them, to the globals, closures and class attributes that it mentions. Code in
    installed libraries is not followed, unless it is in `own_modules`.

    `objects` lists all that was found, each under the first name that led to it. `skips_empty`
    leaves out the containers that hold nothing, of which each torch module has a dozen.
    """

    def __init__(
        self,
        roots: Iterable[Named],
        enters: Callable[[Any], bool],
        *,
        methods: Iterable[str] = (),
        own_modules: Iterable[str] = (),
        most_items: int | None = None,
        skips_empty: bool = False,
    ) -> None:
        self.objects: list[Named] = []
        self.variables: list[Variable] = []
        self._enters = enters
        self._own_modules = set(own_modules)
        self._most_items = most_items  # of each container
        self._skips_empty = skips_empty
        self._mentioned = set(methods)  # the attributes that the code met so far may look up
        self._follows_code = bool(self._mentioned)
        self._namespaces: list[type | ModuleType] = []  # the user's classes and modules

        seen: set[int] = set()
        waiting = list(roots)[::-1]
        while waiting:
            name, value = waiting.pop()
            if value is None or isinstance(value, _SCALARS) or id(value) in seen:
                continue
            seen.add(id(value))
            self.objects.append((name, value))
            waiting += reversed(self._parts_of(name, value))

    def _parts_of(self, name: str, value: Any) -> list[Named]:
        if isinstance(value, _CODE):
            return self._parts_of_code(name, value) if self._follows_code else []
        parts: list[Named] = []
        if isinstance(value, dict):
            for key, each in islice(value.items(), self._most_items):
                if self._skips_empty and type(each) in _PLAIN_CONTAINERS and not each:
                    continue
                # A layer is named as in the `state_dict`, without the dict that torch keeps it in.
                parts.append((name if key == "_modules" else f"{name}.{key}", each))
        elif isinstance(value, list | tuple | set | deque):
            # A ConcatDataset may join one for each patient, each with transforms of its own.
            holds_datasets = isinstance(next(iter(value), None), Dataset)
            items = islice(value, None if holds_datasets else self._most_items)
            parts += [(name, each) for each in items if not isinstance(each, _SCALARS)]
        if type(value) not in _PLAIN_CONTAINERS and self._enters(value):
            parts += [(name, getattr(value, "__dict__", None)), (name, type(value))]
        return parts

    def _parts_of_code(self, name: str, value: Any) -> list[Named]:
        if isinstance(value, FunctionType):
            return self._parts_of_function(name, value)
        if isinstance(value, MethodType):
            return [(name, value.__func__), (name, value.__self__)]
        if isinstance(value, staticmethod | classmethod):
            return [(name, value.__func__)]
        if isinstance(value, property):
            return [(name, value.fget)]
        if isinstance(value, partial):
            return [(name, value.func), (name, value.args), (name, value.keywords)]
        is_class = isinstance(value, type)
        parts: list[Named] = [(name, base) for base in value.__bases__] if is_class else []
        if self._is_own(value.__module__ if is_class else value.__name__):
            self._namespaces.append(value)
            parts += self._note([Variable(each, value) for each in sorted(self._mentioned)])
        return parts

    def _parts_of_function(self, name: str, function: FunctionType) -> list[Named]:
        if not self._is_own(function.__globals__.get("__name__", "")):
            return [(name, getattr(function, "__wrapped__", None))]  # It may be a decorator.
        code = function.__code__
        global_names, attribute_names = _names_in(code)
        variables = [Variable(each, function.__globals__) for each in sorted(global_names)]
        for each, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            variables.append(Variable(each, cell))
        for each in sorted(attribute_names - self._mentioned):
            variables += [Variable(each, namespace) for namespace in self._namespaces]
        self._mentioned |= attribute_names
        held = [function.__defaults__, function.__kwdefaults__, vars(function)]
        return [*self._note(variables), (name, held)]

    def _note(self, variables: list[Variable]) -> list[Named]:
        self.variables += variables
        return [(each.name, each.read()) for each in variables]

    def _is_own(self, module: str) -> bool:
        return module in self._own_modules or not is_library(module)


def is_standard(module: str) -> bool:
    """Whether the module is Python's or ours. Their objects are loggers, locks, files and such."""
    package = str(module).partition(".")[0]
    return package in sys.stdlib_module_names or package == "secagg"


@lru_cache(maxsize=4096)
def is_library(module: str) -> bool:
    """Whether the module is installed, as opposed to a script, a notebook or a plan's source."""
    package = sys.modules.get(str(module).partition(".")[0])
    place = str(getattr(package, "__file__", None) or getattr(package, "__path__", ""))
    return is_standard(module) or "site-packages" in place or "dist-packages" in place


@lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals and the attributes that the code mentions, with the functions inside it."""
    global_names, attribute_names = set(), set()
    for instruction in dis.get_instructions(code):
        if instruction.opname.endswith("_GLOBAL"):
            global_names.add(instruction.argval)
        elif instruction.opname.endswith(("_ATTR", "_METHOD")):
            attribute_names.add(instruction.argval)
        elif isinstance(instruction.argval, CodeType):
            inner_globals, inner_attributes = _names_in(instruction.argval)
            global_names |= inner_globals
            attribute_names |= inner_attributes
    return frozenset(global_names), frozenset(attribute_names)
