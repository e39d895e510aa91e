"""Runs pytest under Bazel, after making sure that the library in use is the one Bazel built."""

import sys

import pytest

from tf_sparse_opt import kernels

if __name__ == "__main__":
    if "bazel-out" not in kernels.LIBRARY.resolve().parts:
        sys.exit(f"Bazel did not build {kernels.LIBRARY.resolve()}.")
    if not kernels.fused_available():
        sys.exit(kernels.absence())
    sys.exit(pytest.main(["-p", "no:cacheprovider", *sys.argv[1:]]))
