"""The layers of the C++ core: tf/ may use cpu/, and those and cuda/ may use math/."""

import re
from pathlib import Path

import pytest

KERNELS = Path(__file__).parents[2] / "tf_sparse_opt" / "kernels"
LAYERS = {"math": [], "cpu": ["math"], "tf": ["math", "cpu"], "cuda": ["math"]}
#: Headers that a compiler for any device has. None brings threads or an instruction set.
MATH_HEADERS = {"algorithm", "cmath", "cstdint", "cstring", "type_traits"}


def sources(folder):
    found = sorted(path for path in folder.rglob("*") if path.suffix in (".h", ".cc"))
    assert found, f"{folder} holds no C++."
    return found


def includes(path, opening):
    return re.findall(rf'^\s*#\s*include\s*{opening}([^">]+)', path.read_text(), re.MULTILINE)


def test_every_source_lies_in_a_layer():
    assert {path.parent for path in sources(KERNELS)} == {KERNELS / layer for layer in LAYERS}


@pytest.mark.parametrize("layer", LAYERS)
def test_includes_point_one_way(layer):
    allowed = tuple(f"tf_sparse_opt/kernels/{name}/" for name in [layer, *LAYERS[layer]])
    for path in sources(KERNELS / layer):
        for name in includes(path, '"'):
            assert name.startswith(allowed) and ".." not in name, f"{path.name} includes {name}"
        for name in includes(path, "<"):
            assert not name.startswith("tf_sparse_opt/"), f"{path.name} includes <{name}>"


@pytest.mark.parametrize("layer", ["math", "cpu", "cuda"])
def test_only_the_ops_name_tensorflow(layer):
    for path in sources(KERNELS / layer):
        # TF_SPARSE_OPT_ starts the package's own environment variables.
        names = re.findall(r"\bTF_(?!SPARSE_OPT_)\w+|(?i:tensorflow)", path.read_text())
        assert not names, path.name


def test_the_formulas_need_no_particular_device():
    for path in sources(KERNELS / "math"):
        assert set(includes(path, "<")) <= MATH_HEADERS, path.name
        assert not re.findall(r"#pragma omp|__builtin|__attribute__", path.read_text()), path.name
