"""Test files share code through `support` alone, and canary tests say what they protect."""

import ast
import re

from support import ROOT

TESTS = ROOT / "tests"


def imported(source):
    """The dotted name of all that the source imports. A relative one starts with a dot."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            yield from (f"{module}.{alias.name}" for alias in node.names)


def forbidden(source):
    """The imports that reach into `tests` anywhere but `support`."""
    local = {"", "tests"} | {entry.stem for entry in TESTS.iterdir()} - {"support"}
    local |= {file.stem for file in TESTS.rglob("test_*.py")}
    return [name for name in imported(source) if name.split(".")[0] in local]


def test_no_file_imports_a_test_file():
    found = {file: forbidden(file.read_text()) for file in TESTS.rglob("*.py")}
    assert {file: names for file, names in found.items() if names} == {}


def test_the_check_sees_each_form_of_import():
    for line in (
        "import test_options",
        "from engine import test_options",
        "from tests.engine.test_options import MOMENTUM",
        "from . import test_options",
        "from conftest import front",
    ):
        assert forbidden(line), line
    assert not forbidden("from support import harness; from tf_sparse_opt import kernels")


def test_every_helper_is_in_support():
    helpers = {
        file.relative_to(TESTS).as_posix()
        for file in TESTS.rglob("*.py")
        if not file.name.startswith("test_") and not file.is_relative_to(TESTS / "support")
    }
    assert helpers == {"conftest.py", "install/smoke.py"}


def test_canaries_do_not_use_the_package_and_name_the_files_that_rely_on_them():
    files = list((TESTS / "install").glob("test_*.py"))
    assert files
    for file in files:
        source = file.read_text()
        packages = {name.split(".")[0] for name in imported(source)}
        assert packages.isdisjoint({"tf_sparse_opt", "support", "pytest"}), file
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.FunctionDef) and node.name.startswith("test_"):
                paths = re.findall(r"[\w/]+\.py\b", ast.get_docstring(node) or "")
                missing = [path for path in paths if not (ROOT / "tf_sparse_opt" / path).exists()]
                assert paths and not missing, (node.name, missing)
