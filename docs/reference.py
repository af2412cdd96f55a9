"""Write reference.md from the docstrings of every public name. `make reference` runs this."""

import dataclasses
import inspect
import re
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
    "secagg.integrations.flower.study",
    "secagg.integrations.nvflare",
    "secagg.integrations.nvflare.study",
    "secagg.integrations.nvflare.analytics",
)
INTRODUCTION = """# Reference

Every public name, from its docstring. `make reference` writes this page. The names of
`secagg.integrations.fedbiomed` mirror Fed-BioMed's own, and are in [its page](fedbiomed.md).
"""


def page() -> str:
    parts = [INTRODUCTION]
    for module in map(import_module, MODULES):
        parts.append(f"## `{module.__name__}`\n\n{_prose(module.__doc__)}")
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.isclass(value) or inspect.isfunction(value):
                parts.append(f"### `{name}`\n\n{_entry(name, value)}")
                parts += [table] if (table := "".join(_members(value))) else []
            elif not inspect.ismodule(value):
                parts.append(f"### `{name}`\n\nA constant{_keys(value)}.\n")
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


def _members(owner: Any) -> Iterator[str]:
    if not inspect.isclass(owner):
        return
    if issubclass(owner, Enum):
        yield f"Its members are {', '.join(f'`{each.name}`' for each in owner)}.\n"
        return
    fields = {f.name for f in dataclasses.fields(owner)} if dataclasses.is_dataclass(owner) else ()
    ours = [vars(base) for base in reversed(owner.__mro__) if base.__module__.startswith("secagg")]
    for name, member in {key: each for scope in ours for key, each in scope.items()}.items():
        if name.startswith("_") or name in fields:
            continue
        if isinstance(member, property | cached_property):
            yield _bullet(f".{name}", member.__doc__)
        elif isinstance(member, classmethod | staticmethod) or inspect.isfunction(member):
            yield _bullet(
                f".{name}{_signature(getattr(owner, name))}", getattr(owner, name).__doc__
            )


def _bullet(name: str, doc: str | None) -> str:
    text = _prose(doc).strip().replace("\n", "\n  ").replace("\n  \n", "\n\n")
    return f"- `{name}`{': ' * bool(text)}{text}\n"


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
    text = re.sub(r"^(Args|Attributes):\n", "", inspect.cleandoc(doc or ""), flags=re.MULTILINE)
    text = re.sub(r"^    (\w+): ", r"- `\1`: ", text, flags=re.MULTILINE)
    return re.sub(r"^ {8}(?=\S)", "  ", text, flags=re.MULTILINE) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
