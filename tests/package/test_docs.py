"""The docs leave no example unrun, and no public name out."""

import doctest
import importlib
import re

import pytest

from tests.helpers.support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NOT_PYTHON = {"sh", "text", "toml"}


def escapes(markdown):
    """The fenced blocks that hold, or may hold, Python that doctest would not run."""

    def runs(code):
        parts = doctest.DocTestParser().parse(code)
        prose = "".join(part for part in parts if isinstance(part, str))
        return not prose.strip() and "doctest: +SKIP" not in code

    blocks = re.findall(r"^ *```(\w*).*?\n(.*?)^ *```", markdown, re.M | re.S)
    return [code for language, code in blocks if language not in NOT_PYTHON and not runs(code)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_pytest_runs_every_python_block(page, pytestconfig):
    assert page.relative_to(ROOT).parts[0] in pytestconfig.getini("testpaths")
    assert escapes(page.read_text("utf-8")) == []


@pytest.mark.parametrize(
    "code", ["x = 1\n", ">>> x = 1\n\ny = 2\n", ">>> x = 1  # doctest: +SKIP\n"]
)
@pytest.mark.parametrize("language", ["python", ""])
def test_a_block_that_would_not_run_is_found(language, code):
    assert escapes(f"```sh\nls\n```\n\n```{language}\n{code}```\n") == [code]


def test_the_api_page_lists_every_public_name_once():
    public = [
        f"{module}.{name}"
        for module in ("jaxnorm", "jaxnorm.nnx", "jaxnorm.testing")
        for name in importlib.import_module(module).__all__
    ]
    listed = re.findall(r"^::: (\S+)", (ROOT / "docs/api.md").read_text("utf-8"), re.M)
    assert sorted(listed) == sorted(public)
