"""Compiles steps for an A100, and fails if one copies its table or needs room for each row.

Usage: python tools/gpu/check_compiled.py COMPILER [PATTERN ...]

COMPILER is the built compile_for_a100.cc. A pattern such as '*-Adam-defer-*' picks cases by name.
The modules are left in the folder `steps` beside the compiler.
"""

from __future__ import annotations

import fnmatch
import gc
import importlib.util
import os
import re
import subprocess
import sys
import warnings
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import steps
from cases import all_cases, in_stock_keras, with_cuda
from tf_sparse_opt.backends.cuda import launch

#: A prime, so that no other size is a multiple of it.
ROWS = 200_003
#: The step that may need at most this share of the temporary memory of stock Keras.
HEADLINE, SHARE = "Embedding-Adam-skip-float16", 0.1
#: The steps whose CUDA form may have at most these shares of the kernels and of the temporary
#: memory of the portable one.
POOLED, KERNEL_SHARE, MEMORY_SHARE = "EmbeddingBag-2048x32-*-float16", 2 / 3, 1 / 2
_KERNEL = re.compile(r" (?:fusion|custom-call|sort|copy)\(")
_COPY = re.compile(r"(\S+) = (\w+\[[\d,]*\])\S* copy\(")


class Report(NamedTuple):
    kernels: int
    temporary_bytes: int
    faults: list[str]


def has_every_row(shape: str) -> bool:
    """Also if it is flattened, or has the spare entry of a set of rows."""
    sizes = map(int, re.findall(r"\d+", shape.partition("[")[2]))
    return any(size and (size % ROWS == 0 or size == ROWS + 1) for size in sizes)


def compile_for_gpu(compiler: Path, file: Path) -> Report:
    nvcc = importlib.util.find_spec("nvidia.cuda_nvcc").submodule_search_locations[0]
    # Tuning, and the choice of Triton's matrix products, would need a device.
    flags = "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false"
    variables = {**os.environ, "XLA_FLAGS": f"--xla_gpu_cuda_data_dir={nvcc} {flags}"}
    done = subprocess.run([compiler, file], env=variables, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{file} did not compile:\n{done.stderr[-2000:]}")
    module = Path(f"{file}.gpu").read_text()
    held = re.findall(r"^holds (\S+) (\S+)", done.stdout, re.MULTILINE)
    faults = [f"temporary {shape} {name}" for shape, name in held if has_every_row(shape)]
    faults += [f"copy {s} {name}" for name, s in _COPY.findall(module) if has_every_row(s)]
    sizes = re.findall(r"^bytes (\d+)", done.stdout, re.MULTILINE)
    return Report(len(_KERNEL.findall(module)), sum(map(int, sizes)), faults)


def write_step(case: steps.Case, folder: Path) -> Path | None:
    """None where `"defer"` is refused, or acts as `"update"`."""
    with warnings.catch_warnings(record=True) as caught, steps.as_on_gpu():
        warnings.simplefilter("always")
        try:
            model = steps.compiled_model(case, ROWS)
        except ValueError as error:
            if 'cannot use `idle_rows="defer"`' in str(error):
                return None
            raise
        text = steps.hlo_of(case, model)
    if case.cuda != (launch.TARGET in text):
        raise RuntimeError(f"{case.name} took the wrong back end.")
    if case.cuda and (missing := [name for name in case.kernels if f"tso_{name}_" not in text]):
        raise RuntimeError(f"{case.name} does not launch {missing}.")
    if case.table and any("brings all of" in str(warning.message) for warning in caught):
        return None
    file = folder / f"{case.name}.hlo"
    file.write_text(text)
    return file


def _faults(name: str, cuda: Report | None, portable: Report, stock: Report | None) -> list[str]:
    faults = portable.faults + [f"with CUDA, {fault}" for fault in (cuda.faults if cuda else ())]
    if name == HEADLINE and portable.temporary_bytes > SHARE * stock.temporary_bytes:
        faults.append(f"needs over {SHARE} of the temporary memory of stock Keras")
    if cuda and fnmatch.fnmatchcase(name, POOLED):
        if cuda.kernels > KERNEL_SHARE * portable.kernels:
            faults.append(f"with CUDA, has over {KERNEL_SHARE:.2f} of the portable kernels")
        if cuda.temporary_bytes > MEMORY_SHARE * portable.temporary_bytes:
            faults.append(f"with CUDA, needs over {MEMORY_SHARE} of the portable temporary memory")
    return faults


def main(compiler: Path, patterns: list[str]) -> list[str]:
    """Prints a table, and returns what failed."""
    cases = [c for c in all_cases() if any(fnmatch.fnmatchcase(c.name, p) for p in patterns)]
    folder = compiler.parent / "steps"
    folder.mkdir(exist_ok=True)
    pool, failures = ThreadPoolExecutor(os.cpu_count()), []

    def start(case: steps.Case | None) -> Future[Report] | None:
        file = case and write_step(case, folder)
        gc.collect()
        return file and pool.submit(compile_for_gpu, compiler, file)

    jobs = [
        (case.name, start(with_cuda(case)), job, start(in_stock_keras(case)))
        for case in cases
        if (job := start(case))
    ]
    print(
        "Kernels, and temporary MB.\n\n| Step | CUDA | Portable | Stock Keras |\n|---|---|---|---|"
    )
    count = 0
    for name, *forms in jobs:
        cuda, portable, stock = reports = [job and job.result() for job in forms]
        cells = [f"{r.kernels}, {r.temporary_bytes / 1e6:.1f}" if r else "" for r in reports]
        print(f"| {name} | {' | '.join(cells)} |")
        failures += [f"{name}: {fault}" for fault in _faults(name, cuda, portable, stock)]
        count += 1 + bool(cuda)
    print(f"\n{count} steps compiled, with {len(failures)} faults.")
    return failures if jobs else [f"No case matches {patterns}."]


if __name__ == "__main__":
    if not sys.argv[1:]:
        sys.exit(__doc__)
    sys.exit("\n".join(main(Path(sys.argv[1]), sys.argv[2:] or ["*"])) or None)
