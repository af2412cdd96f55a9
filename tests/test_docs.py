"""Every snippet of the README and the docs runs, and every link between them leads somewhere.

A page's blocks run in order, in one scratch folder, and its Python blocks share a namespace.
A block that cannot run here has `<!-- not run: reason -->` on the line above it.
"""

import os
import re
import runpy
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^( *<!-- not run: .+ -->\n+)? *```(\w*)\n((?s:.*?))^ *```$", re.MULTILINE)


def steps(page):
    """The page as one Python program."""
    for excused, language, indented in BLOCK.findall(page.read_text()):
        code = textwrap.dedent(indented)
        if language == "python" and not excused:
            yield f"exec(compile({code!r}, {page.name!r}, 'exec'))"
        if language == "sh" and not excused:
            yield f"__import__('subprocess').run(['sh', '-ec', {code!r}], check=True)"


@pytest.mark.parametrize("page", [p for p in PAGES if any(steps(p))], ids=lambda page: page.name)
def test_snippets_run(page, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    program = tmp_path / "page.py"
    program.write_text("\n".join(steps(page)))
    path = os.pathsep.join((str(Path(sys.executable).parent), os.environ["PATH"]))
    done = subprocess.run(
        [sys.executable, program],
        cwd=tmp_path,
        env=os.environ | {"PATH": path},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for file, anchor in re.findall(
        r"\]\((?!http)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())
    ):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_reference_is_that_of_todays_docstrings():
    pytest.importorskip("flwr")
    reference = runpy.run_path(ROOT / "docs/reference.py")
    assert reference["PAGE"].read_text() == reference["page"](), "run: make reference"


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []
