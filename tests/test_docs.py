"""The docs' Python examples run, and their links lead somewhere."""

import re

import pytest

from .support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [
    pytest.param(code, id=page.name)
    for page in PAGES
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.S)
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_example(code):
    if "transformers" in code:
        pytest.importorskip("transformers")
    exec(code, {})


def test_links():
    links = [
        page.parent / to for page in PAGES for to in re.findall(r"\]\((.*?)\)", page.read_text())
    ]
    assert links and [link for link in links if not link.exists()] == []
