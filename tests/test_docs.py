"""Runs the Python blocks of the README and of each docs page, in order, as one program a page."""

import re
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PYTHON_BLOCK = re.compile(r"^ *```python *\n(.*?)^ *```", re.MULTILINE | re.DOTALL)


def python_blocks(page):
    """The page's code, each block padded so that a traceback gives the page's line numbers."""
    text = page.read_text(encoding="utf-8-sig")
    return [
        "\n" * text.count("\n", 0, block.start(1)) + textwrap.dedent(block[1])
        for block in PYTHON_BLOCK.finditer(text)
    ]


PAGES = [
    page
    for page in [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/**/*.md"))]
    if python_blocks(page)
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in python_blocks(page):
        exec(compile(block, str(page), "exec"), namespace)


def test_blocks_are_found_and_keep_their_line_numbers(tmp_path):
    page = tmp_path / "page.md"
    page.write_bytes(b"```sh\r\nls\r\n```\r\n- item\r\n  ```python\r\n  x = 1\r\n  ```\r\n")
    assert python_blocks(page) == ["\n" * 5 + "x = 1\n"]
    assert PAGES
