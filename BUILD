# Run `python configure.py` first. setup.py builds the same library for pip.

load("@local_config//:flags.bzl", "COMPILE_FLAGS")

# The name is the path at which the package looks for the library.
cc_binary(
    name = "tf_sparse_opt/kernels/libtso_kernels.so",
    srcs = glob([
        "tf_sparse_opt/kernels/*/*.cc",
        "tf_sparse_opt/kernels/*/*.h",
    ]),
    copts = COMPILE_FLAGS,
    linkopts = [
        "-pthread",
        "-ldl",
    ],
    linkshared = True,
)

alias(
    name = "kernels",
    actual = ":tf_sparse_opt/kernels/libtso_kernels.so",
)

py_library(
    name = "package",
    srcs = glob(["tf_sparse_opt/**/*.py"]),
    # NVRTC compiles these at run time.
    data = [":kernels"] + glob([
        "tf_sparse_opt/kernels/math/*.h",
        "tf_sparse_opt/kernels/cuda/*.h",
    ]),
    visibility = ["//visibility:public"],
)

# Turns each `TF_NAME = value` of our enums into `TSO_CHECK_VALUE(TF_NAME, value)`.
genrule(
    name = "enum_values",
    srcs = ["tf_sparse_opt/kernels/tf/tf_c_api.h"],
    outs = ["enum_values.inc"],
    cmd = "grep -oE 'TF_[A-Z0-9_]+ = [^,}]+' $< | sed 's/ =/,/; s/.*/TSO_CHECK_VALUE(&)/' > $@",
)

cc_test(
    name = "c_api_test",
    size = "small",
    srcs = [
        "enum_values.inc",
        "tf_sparse_opt/kernels/tf/tf_c_api.h",
        "tools/bazel/c_api_test.cc",
    ],
    copts = COMPILE_FLAGS,
    deps = ["@local_config//:tensorflow_headers"],
)

# The cases of the main suite that name the fused path.
py_test(
    name = "kernels_test",
    size = "large",
    srcs = ["tools/bazel/run_pytest.py"],
    args = [
        "tests/core/test_bad_input.py",
        "tests/optimizers/test_contract.py",
        "tests/rules/test_known_values.py",
        "-k",
        "fused",
    ],
    data = ["pyproject.toml"] + glob(["tests/**/*.py"]),
    legacy_create_init = False,
    main = "tools/bazel/run_pytest.py",
    deps = [":package"],
)
