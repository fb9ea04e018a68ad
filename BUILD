load("//tools/python:venv.bzl", "venv_binary")

PACKAGES = subpackages(include = ["packages/*"])

exports_files(
    [
        "MODULE.bazel",
        "pyproject.toml",
    ],
    visibility = ["//:__subpackages__"],
)

# Anyone may depend on a package except another package, which must be named in its visibility.
package_group(
    name = "outside_packages",
    packages = [
        "-//packages/...",
        "public",
    ],
)

venv_binary(
    name = "attnfuse",
    main_module = "attnfuse",
    deps = ["//packages/attnfuse"],
)

alias(
    name = "lint",
    actual = "//tools:lint",
)

filegroup(
    name = "wheels",
    srcs = ["//%s:wheel" % package for package in PACKAGES],
    visibility = ["//visibility:public"],
)

filegroup(
    name = "docs",
    srcs = [
        "CHANGELOG.md",
        "README.md",
        "mkdocs.yml",
    ] + glob(["docs/**"]),
    visibility = ["//:__subpackages__"],
)

# All that `pip install .` reads.
filegroup(
    name = "sources",
    srcs = [
        "LICENSE",
        "MANIFEST.in",
        "pyproject.toml",
        "setup.py",
        "//tools/packaging:native_setup.py",
    ] + ["//%s:sources" % package for package in PACKAGES],
    visibility = ["//tests:__subpackages__"],
)
