"""How the extension is compiled. Valid Starlark and valid Python: Bazel and pip both read it."""

MODULE = "attnfuse_ops._native"

def objects(_machine):
    """Each object file to link, as (name, source, flags)."""
    return [("module", "csrc/module.cc", ["-std=c++20", "-O2", "-DNDEBUG", "-Wall"])]
