"""Write api.md from the docstrings of every public name. `make reference` runs this."""

import dataclasses
import inspect
import re
import textwrap
from collections.abc import Iterator
from enum import Enum
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

PAGE = Path(__file__).with_suffix(".md")
MODULES = (
    "secagg",
    "secagg.jl",
    "secagg.training",
    "secagg.federation",
    "secagg.integrations.flower",
    "secagg.integrations.flower.pinned",
    "secagg.integrations.flower.study",
    "secagg.integrations.nvflare",
    "secagg.integrations.nvflare.pinned",
    "secagg.integrations.nvflare.study",
    "secagg.integrations.nvflare.analytics",
)
INTRODUCTION = """# Python API

Every public name, from its docstring. `make reference` writes this page. The names of
`secagg.integrations.fedbiomed` mirror Fed-BioMed's own: see [its guide](../guides/fedbiomed.md).
"""


def page() -> str:
    parts = [INTRODUCTION]
    shown: dict[Any, str] = {}  # each class, function and method, with the name it first had here
    for module in map(import_module, MODULES):
        parts.append(f"## `{module.__name__}`\n\n{_prose(module.__doc__)}")
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.ismodule(value):
                continue
            parts.append(f"### `{name}`\n")
            if not (inspect.isclass(value) or inspect.isfunction(value)) and callable(value):
                parts.append(f"A `{type(value).__name__}`, ready to run.\n")
            elif not (inspect.isclass(value) or inspect.isfunction(value)):
                parts.append(f"A constant{_keys(value)}.\n")
            elif value in shown:
                parts.append(f"The same as `{shown[value]}`.\n")
            else:
                shown[value] = f"{module.__name__}.{name}"
                parts.append(_entry(name, value))
                if members := list(_members(value, shown)):
                    # Or they would go on with the list that ends the docstring.
                    parts += ["Members:\n", *members]
    return "\n".join(parts)


def _keys(value: Any) -> str:
    names = value if isinstance(value, dict | tuple) else ()
    return f", with {', '.join(f'`{name}`' for name in names)}" if names else ""


def _entry(name: str, value: Any) -> str:
    doc = value.__doc__ or ""
    if not doc or doc.startswith(f"{name}("):  # a dataclass makes one up
        raise SystemExit(f"{value.__module__}.{name} needs a docstring")
    is_made_by_users = not inspect.isclass(value) or not issubclass(value, BaseException | Enum)
    signature = _signature(value) if is_made_by_users else "/"
    return ("" if "/" in signature else f"`{name}{signature}`\n\n") + _prose(doc)


def _members(owner: Any, shown: dict[Any, str]) -> Iterator[str]:
    """A paragraph for each member. Those that another class has shown already are only named."""
    if not inspect.isclass(owner):
        return
    if issubclass(owner, Enum):
        yield f"- {', '.join(f'`{each.name}`' for each in owner)}\n"
        return
    fields = {f.name for f in dataclasses.fields(owner)} if dataclasses.is_dataclass(owner) else ()
    ours = [vars(base) for base in reversed(owner.__mro__) if base.__module__.startswith("secagg")]
    shared: dict[str, list[str]] = {}
    for name, member in {key: each for scope in ours for key, each in scope.items()}.items():
        is_property = isinstance(member, property | cached_property)
        is_method = isinstance(member, classmethod | staticmethod) or inspect.isfunction(member)
        if name.startswith("_") or name in fields or not (is_property or is_method):
            continue
        if member in shown:
            shared.setdefault(shown[member], []).append(f"`.{name}`")
            continue
        shown[member] = owner.__name__
        if is_property:
            yield _bullet(f".{name}", member.__doc__)
        else:
            method = getattr(owner, name)
            yield _bullet(f".{name}{_signature(method)}", method.__doc__)
    for other, names in shared.items():
        yield f"- {', '.join(names)}: as in `{other}`.\n"


def _bullet(name: str, doc: str | None) -> str:
    text = textwrap.indent(_prose(doc), "    ").strip()  # MkDocs nests by four spaces
    if not text:
        return f"- `{name}`\n"
    return f"- `{name}`: {text}\n"


def _signature(function: Any) -> str:
    """Without annotations, which print differently from one Python to the next."""
    parameters = [
        each.replace(annotation=each.empty, default=_default(each.default))
        for each in inspect.signature(function).parameters.values()
        if each.name != "self" and not each.name.startswith("_")
    ]
    return str(inspect.Signature(parameters)).replace("Ellipsis", "...")


def _default(value: Any) -> Any:
    is_short = isinstance(value, str | float | tuple | None) or (
        isinstance(value, int) and value < 2**64
    )
    return value if is_short or value is inspect.Parameter.empty else ...


def _prose(doc: str | None) -> str:
    """A docstring as Markdown, in which the entries of each section make a list."""
    text = inspect.cleandoc(doc or "")
    text = re.sub(r"^(Args|Attributes):\n", "", text, flags=re.MULTILINE)
    text = re.sub(r"^(Raises|Returns):\n", r"\1:\n\n", text, flags=re.MULTILINE)
    text = re.sub(r"^    (\w+(?:, \w+)*): ", r"- `\1`: ", text, flags=re.MULTILINE)
    return re.sub(r"^ {8}(?=\S)", "  ", text, flags=re.MULTILINE) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
