"""Text and progress bars. Results go to standard output, all else to standard error."""

import json
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager


def say(line: str) -> None:
    print(_one_line(line))


def warn(line: str) -> None:
    print(f"secagg: {_one_line(line)}", file=sys.stderr)


def show(facts: Mapping[str, object], *, as_json: bool = False) -> None:
    if as_json:
        print(json.dumps(facts, allow_nan=False))
        return
    for name, fact in facts.items():
        label = name.replace("_", " ")
        if isinstance(fact, Mapping) and any(isinstance(v, Mapping) for v in fact.values()):
            items = [f"{key}: {_inline(value)}" for key, value in fact.items()]
        elif isinstance(fact, list) and any(isinstance(v, Mapping) for v in fact):
            items = [_inline(value) for value in fact]
        else:
            say(f"{label}: {_inline(fact)}")
            continue
        say(f"{label}:")
        for item in items:
            say(f"  {item}")


def table(rows: Sequence[Mapping[str, object]]) -> None:
    """Print the rows under their keys, but for columns that are empty."""
    heads = [head for head in (rows[0] if rows else ()) if any(row[head] != "" for row in rows)]
    lines = [heads, *([_one_line(str(row[head])) for head in heads] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines if rows else ():
        say("  ".join(map(str.ljust, line, widths)).rstrip())


def _inline(fact: object) -> str:
    if isinstance(fact, Mapping):
        return ", ".join(f"{key} {_inline(value)}" for key, value in fact.items()) or "none"
    if isinstance(fact, list | tuple):
        return f"[{', '.join(map(_inline, fact))}]"
    return "none" if fact is None else str(fact)


def _one_line(text: str) -> str:
    """Names come from other people's files, so nothing in them may steer the terminal."""
    joined = " ".join(text.splitlines())
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in joined)


@contextmanager
def progress(label: str) -> Iterator[Callable[[int, int], None]]:
    """Yield a `report(done, total)` that draws a bar on a terminal, once the work proves long."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from tqdm import tqdm

    layout = "{l_bar}{bar}| {elapsed}<{remaining}"
    with tqdm(desc=label, total=1, delay=0.5, leave=False, bar_format=layout) as bar:

        def report(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield report
