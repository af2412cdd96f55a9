"""The snippets of the README and the manual run, and the files that they name exist.

A page's blocks run in order, in one scratch folder, and its Python blocks share a namespace.
A block that cannot run here has `<!-- not run: reason -->` on the line above it.
`make docs` checks the links and anchors inside the manual.
"""

import ast
import re
import runpy
import textwrap
from pathlib import Path

import pytest
from snippets import BLOCK, run_page, runnable_blocks

ROOT = Path(__file__).parent.parent
README = ROOT / "README.md"
MANUAL = sorted((ROOT / "docs").rglob("*.md"))
PAGES = [README, *MANUAL]
# Its parties run side by side, so tests/integrations/test_tutorial.py follows it.
TUTORIAL = ROOT / "docs/start/tutorial.md"
WITH_SNIPPETS = [page for page in PAGES if page != TUTORIAL and runnable_blocks(page)]
SOURCE_PATH = re.compile(
    r"(?<![\w/.-])(?:\.ci|bench|bindings|csrc|docs|examples|secagg|tests)/[\w*][\w/.*-]*(?<!\.)"
)


def name(page):
    return page.name


@pytest.mark.parametrize("page", WITH_SNIPPETS, ids=name)
def test_snippets_run(page, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    status, output = run_page(page, tmp_path)
    assert status == 0, output


@pytest.mark.parametrize(
    ("language", "code"),
    [("python", "1 / 0"), ("sh", "false\ntrue"), ("sh", "secagg inspect missing\ntrue")],
)
def test_a_failing_snippet_is_noticed(language, code, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"```{language}\n{code}\n```\n")
    assert run_page(page, tmp_path)[0] != 0


def test_python_that_does_not_run_here_is_still_python():
    for page in PAGES:
        for excuse, language, code in BLOCK.findall(page.read_text()):
            if excuse and language == "python":
                ast.parse(textwrap.dedent(code), page.name)


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_named_source_files_exist(page):
    paths = SOURCE_PATH.findall(page.read_text())
    tensor_names = ("secagg/frozen/", "secagg/unchanged/")
    paths = [path.rstrip("/") for path in paths if not path.startswith(tensor_names)]
    assert [path for path in paths if not any(ROOT.glob(path))] == []


def test_the_readmes_links_resolve():
    for file, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", README.read_text()):
        assert (ROOT / file).exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", (ROOT / file).read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_readme_leads_to_every_page():
    paths = [page.relative_to(ROOT).as_posix() for page in MANUAL]
    assert [path for path in paths if path not in README.read_text()] == []


def test_the_reference_is_that_of_todays_docstrings():
    pytest.importorskip("flwr")
    reference = runpy.run_path(ROOT / "docs/reference/api.py")
    assert reference["PAGE"].read_text() == reference["page"](), "run: make reference"
