"""The code in the README, the docs and the docstrings runs, and the links lead somewhere."""

import doctest
import re
import runpy
import sys
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from support import ROOT, processes

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def chooses_keras_2(block):
    """Such a block needs a process of its own."""
    return "TF_USE_LEGACY_KERAS" in block


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda p: p.name)
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = tmp_path / "page.py"  # AutoGraph reads functions from their file.
    for program in filter(chooses_keras_2, blocks(page)):
        source.write_text(program)
        processes.python(source)
    # On import, DeepCTR would ask PyPI for its newest version.
    monkeypatch.setitem(sys.modules, "deepctr.utils", mock.Mock())
    source.write_text("\n".join(block for block in blocks(page) if not chooses_keras_2(block)))
    namespace = {"__name__": "page"}
    exec(compile(source.read_text(), source, "exec"), namespace)
    assert namespace["tso"] is tso


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text().lower(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (path, anchor)
    assert page == PAGES[0] or f"({page.relative_to(ROOT)})" in PAGES[0].read_text()


def test_the_manual_names_no_test_or_commit():
    others = ("api", "architecture", "contributing", "gpu-checks")
    text = "\n".join(page.read_text() for page in PAGES if page.stem not in others)
    assert re.findall(r"tests/\S*|\btest_\w+|\b(?=\d*[a-f])[0-9a-f]{7,40}\b", text) == []


@pytest.mark.parametrize("guide", ["speeding-up", "keys", "serving", "gpus", "distribution"])
def test_a_guide_has_one_program(guide):
    assert len(blocks(ROOT / "docs" / f"{guide}.md")) == 1


PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (tso, tso.callbacks, tso.distribute, tso.layers, tso.legacy, tso.legacy.layers)
    for name in module.__all__
    if name not in ("callbacks", "distribute", "layers", "legacy", "optimizers")
}
PUBLIC |= {name: getattr(tso.SGD, name) for name in ("flush", "get_slot", "reset_rows")}
PUBLIC["assign_rows"] = tso.layers.Embedding.assign_rows


@pytest.mark.parametrize("name", PUBLIC)
def test_every_public_name_has_an_example_that_runs(name):
    names = {"tf": tf, "tso": tso, "keras": keras, "np": np}
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, names, name, None, 0)
    result = doctest.DocTestRunner().run(example)
    assert result.attempted and not result.failed


def test_the_api_reference_is_what_the_docstrings_say():
    """If not, run tools/api_reference.py."""
    tool = runpy.run_path(str(ROOT / "tools" / "api_reference.py"))
    assert tool["PAGE"].read_text() == tool["text"]()
