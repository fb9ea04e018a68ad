"""How the extension is compiled. Valid Starlark and valid Python: Bazel and pip both read it."""

# Machine code runs on later minor versions too, such as sm89 and sm103.
_ARCHS = ["-gencode=arch=compute_%d,code=sm_%d" % (arch, arch) for arch in [80, 90, 100, 120]]

# The frontend finds cuDNN at run time. Without its JSON library, it compiles much faster.
_FRONTEND = ["-DNV_CUDNN_FRONTEND_USE_DYNAMIC_LOADING", "-DCUDNN_FRONTEND_SKIP_JSON_LIB"]

MODULE = "attnfuse_cudnn._native"

# buildifier: disable=unused-variable
def objects(machine):
    """Each object file to link, as (name, source, flags). They are the same on every machine."""
    return [
        ("plan", "csrc/plan.cc", ["-std=c++20", "-O1", "-Wall"] + _FRONTEND),
        ("module", "csrc/module.cc", ["-std=c++20", "-O1", "-Wall"]),
        ("kernels", "csrc/kernels.cu", ["-std=c++20", "-O2"] + _ARCHS),
    ]
