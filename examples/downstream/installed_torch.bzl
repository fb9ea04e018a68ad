"""This module's torch: the one in the folder that TORCH_SITE names."""

_BUILD = """\
load("@rules_python//python:py_library.bzl", "py_library")

py_library(name = "torch", srcs = ["sitecustomize.py"], imports = ["."], visibility = ["//visibility:public"])
"""

def _installed_torch_impl(rctx):
    site = rctx.getenv("TORCH_SITE", "")
    if not (site.startswith("/") and rctx.path(site + "/torch").exists):
        fail("TORCH_SITE must be the absolute path of a folder that holds torch, got '%s'." % site)

    # Python imports this file as it starts, so Bazel need not track torch's gigabytes.
    rctx.file("sitecustomize.py", "import site\nsite.addsitedir(%r)\n" % site)
    rctx.file("BUILD.bazel", _BUILD)

installed_torch = repository_rule(_installed_torch_impl)
