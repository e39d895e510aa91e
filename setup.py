"""Compiles the kernels. Everything else about the package is in pyproject.toml."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

KERNELS = Path("tf_sparse_opt/kernels")


class BuildKernels(build_ext):
    """Builds a plain shared library, which TensorFlow loads and Python never imports."""

    def build_extension(self, ext: Extension) -> None:
        compile_in_turn = self.compiler.compile

        def compile_side_by_side(sources: list[str], **options: Any) -> list[str]:
            with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
                return list(pool.map(lambda one: compile_in_turn([one], **options)[0], sources))

        self.compiler.compile = compile_side_by_side
        super().build_extension(ext)

    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def get_export_symbols(self, ext: Extension) -> list[str]:
        return []


class AnyPythonWheel(bdist_wheel):
    """The library uses no Python API, so one wheel serves every Python on its platform."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[
        Extension(
            "tf_sparse_opt.kernels.libtso_kernels",
            sources=sorted(map(str, KERNELS.glob("*/*.cc"))),
            depends=sorted(map(str, [*KERNELS.glob("*/*.h"), KERNELS / "compile_flags.txt"])),
            include_dirs=["."],
            extra_compile_args=(KERNELS / "compile_flags.txt").read_text().split(),
            extra_link_args=["-pthread"],
            libraries=["dl"],
            language="c++",
            optional=True,  # Without a compiler the package still works, on the portable path.
        )
    ],
    cmdclass={"build_ext": BuildKernels, "bdist_wheel": AnyPythonWheel},
)
