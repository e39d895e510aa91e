"""A library that cannot load costs speed and one warning, and nothing else."""

import warnings
from pathlib import Path

import numpy as np
import pytest

import tf_sparse_opt as tso
from support import harness
from support.harness import Run, sparse
from tf_sparse_opt import kernels

GOOD = kernels.LIBRARY


def forget_library():
    kernels._load.cache_clear()
    kernels.warn_of_absence.cache_clear()


@pytest.fixture
def library(tmp_path, monkeypatch):
    """A copy of the library, which the loader takes for the real one."""
    copy = tmp_path / GOOD.name
    copy.write_bytes(GOOD.read_bytes())
    monkeypatch.setattr(kernels, "LIBRARY", copy)
    forget_library()
    yield copy
    forget_library()


def rewrite(change):
    return lambda library: library.write_bytes(change(library.read_bytes()))


def overwrite(content, start, new):
    return content[:start] + new + content[start + len(new) :]


def replace_by_folder(library):
    library.unlink()
    library.mkdir()


FAULTS = {
    "missing": (Path.unlink, "not compiled"),
    "unreadable": (replace_by_folder, "did not load"),
    "empty": (rewrite(lambda b: b""), "did not load"),
    "text": (rewrite(lambda b: b"not a library\n" * 100), "did not load"),
    "cut_in_the_header": (rewrite(lambda b: b[:20]), "did not load"),
    "other_processor": (rewrite(lambda b: overwrite(b, 18, b"\x16")), "did not load"),
    "registers_no_ops": (rewrite(lambda b: Path(np.random.mtrand.__file__).read_bytes()), "C API"),
}
each_fault = pytest.mark.parametrize("spoil, cause", FAULTS.values(), ids=FAULTS)


@each_fault
def test_one_warning_and_the_portable_path(library, spoil, cause):
    spoil(library)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert not tso.fused_available()
        for front in harness.FRONTS:
            run = Run(front, harness.PORTABLE_EAGER, "SGD", [[1, 1, 1]])
            run.optimizer = front.ours.SGD(0.25)  # With the default choice of path.
            run.step(sparse([1, 1], [0, 0])).step(sparse([1], [2]))
            harness.assert_identical(run.weights, [[0.5, 1, 0.75]])
    (message,) = (str(w.message) for w in caught if w.category is UserWarning)
    assert cause in message
    assert "C++17 compiler" in message
    assert "portable path" in message


@each_fault
def test_insisting_on_the_kernel_is_an_error(library, front, spoil, cause):
    spoil(library)
    run = Run(front, harness.FUSED_EAGER, "SGD", [[1, 1, 1]])
    with pytest.raises(ValueError, match=rf"`fused=True`.*'w0'.*{cause}.*C\+\+17 compiler"):
        run.step(sparse([1], [0]))
    harness.assert_identical(run.weights, [[1, 1, 1]])


@pytest.mark.filterwarnings("error::UserWarning")
def test_choosing_the_portable_path_is_silent(library, front):
    library.unlink()
    run = Run(front, harness.PORTABLE_EAGER, "SGD", [[1, 1, 1]], 0.25).step(sparse([1], [0]))
    harness.assert_identical(run.weights, [[0.75, 1, 1]])
