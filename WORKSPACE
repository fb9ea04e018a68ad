# Bazel 9 ignores this file. Dependencies are declared in MODULE.bazel.
