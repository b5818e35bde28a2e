"""docs/api.md follows the docstrings."""

import runpy
from pathlib import Path
from types import SimpleNamespace

maker = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "docs/make_api.py")))


def test_every_public_name_has_a_docstring():
    assert maker.undocumented() == []


def test_the_page_is_up_to_date():
    assert maker.PAGE.read_text(encoding="utf-8") == maker.render(), "Run: python docs/make_api.py"
