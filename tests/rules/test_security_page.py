"""Every defence on the security page names a test, in a comment, and that test exists.

A defence is an item of a list that follows the line `<!-- defences -->`.
"""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/concepts/security.md").read_text()
COMMENT = re.compile(r"<!-- tests: (.+?) -->", re.DOTALL)


def test_every_defence_names_a_test():
    lists = re.findall(r"<!-- defences -->\n\n((?:.+\n)+)", PAGE)
    defences = [item for text in lists for item in re.split(r"^- ", text, flags=re.MULTILINE)[1:]]
    assert defences
    assert [defence for defence in defences if not COMMENT.search(defence)] == []


def test_every_named_test_exists():
    for comment in COMMENT.findall(PAGE):
        for test in comment.split():
            file, function = test.split("::")
            assert f"def {function}(" in (ROOT / file).read_text(), test


def test_no_test_is_named_in_the_prose():
    assert "test_" not in COMMENT.sub("", PAGE)
