"""A repository with what configure.py found, and with the flags that setup.py compiles with."""

_BUILD = """
load("@bazel_tools//tools/python:toolchain.bzl", "py_runtime_pair")

cc_library(
    name = "tensorflow_headers",
    hdrs = glob([
        "include/tensorflow/**/*.h",
        "include/tsl/**/*.h",
        "include/xla/tsl/**/*.h",
    ]),
    includes = ["include"],
    visibility = ["//visibility:public"],
)

py_runtime(
    name = "python",
    interpreter_path = {python},
    python_version = "PY3",
)

py_runtime_pair(
    name = "runtimes",
    py3_runtime = ":python",
)

toolchain(
    name = "python_toolchain",
    toolchain = ":runtimes",
    toolchain_type = "@bazel_tools//tools/python:toolchain_type",
)
"""

_SETTINGS = ["PYTHON_BIN_PATH", "TF_HEADER_DIR"]

def _local_config(context):
    python, headers = [context.os.environ.get(name) for name in _SETTINGS]
    if not python or not headers:
        fail("Run `python configure.py` first.")
    flags = context.read(context.attr.flags).replace("\n", " ").split(" ")
    context.file("flags.bzl", "COMPILE_FLAGS = %r\n" % [flag for flag in flags if flag])
    context.file("BUILD", _BUILD.format(python = repr(python)))
    context.symlink(headers, "include")

local_config = repository_rule(
    implementation = _local_config,
    attrs = {"flags": attr.label(allow_single_file = True, mandatory = True)},
    environ = _SETTINGS,
    local = True,
)
