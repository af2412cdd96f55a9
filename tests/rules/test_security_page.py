"""Every defence in docs/security.md names a test, and that test exists."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "security.md").read_text()
NAMED_TEST = re.compile(r"\[([^]]+)\]\((\.\./tests/[^)]+\.py)\)")


def test_every_defence_names_a_test():
    tables = re.findall(r"defence \| test \|\n.*\n((?:\|.*\n)+)", PAGE)
    rows = [row for table in tables for row in table.splitlines()]
    assert rows
    assert [row for row in rows if not NAMED_TEST.search(row)] == []


def test_every_named_test_exists():
    for words, file in NAMED_TEST.findall(PAGE):
        assert f"def test_{words.replace(' ', '_')}(" in (DOCS / file).read_text(), words
