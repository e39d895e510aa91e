workspace(name = "tso")

load("//:tools/bazel/local_config.bzl", "local_config")

# Bazel would download these two for its own use. The local ones keep the build off the network.
local_repository(
    name = "rules_cc",
    path = "tools/bazel/rules_cc",
)

local_repository(
    name = "rules_java",
    path = "tools/bazel/rules_java",
)

local_config(
    name = "local_config",
    flags = "//:tf_sparse_opt/kernels/compile_flags.txt",
)

register_toolchains("@local_config//:python_toolchain")
