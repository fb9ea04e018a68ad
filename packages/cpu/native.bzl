"""How the extension is compiled. Valid Starlark and valid Python: Bazel and pip both read it."""

_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = _AVX2 + ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
_PAIRS = ["-DATTNFUSE_BFLOAT16_DOT"]
_SQUARES = _PAIRS + ["-DATTNFUSE_MATRIX_UNIT"]

# Each build of the kernel, best first: its name, float32 lanes and flags.
_X86 = [
    ("amx", 16, _AVX512 + _SQUARES + ["-mavx512bf16", "-mamx-tile", "-mamx-bf16"]),
    ("avx512_bf16", 16, _AVX512 + _PAIRS + ["-mavx512bf16"]),
    ("avx512", 16, _AVX512),
    ("avx2", 8, _AVX2),
]
_ARM = [("neon", 4, ["-DATTNFUSE_NEON"])]
_PORTABLE = [
    ("portable", 4, []),
    # Never the best: these let any machine test the tiling and the packing of the wider builds.
    ("portable8", 8, ["-O1"]),
    ("portable16", 16, ["-O1"] + _PAIRS),
    ("portable_amx", 16, ["-O1"] + _SQUARES),
]

# No -march=native, which would tie the binary to one CPU, and no -ffast-math, which breaks -inf.
_FLAGS = ["-std=c++20", "-O2", "-DNDEBUG", "-fno-strict-aliasing", "-fno-math-errno", "-Wall", "-Wno-psabi"]

MODULE = "attnfuse_cpu._native"

def objects(machine):
    """Each object file to link, as (name, source, flags), for `platform.machine()`."""
    builds = {"aarch64": _ARM, "arm64": _ARM, "x86_64": _X86}.get(machine, []) + _PORTABLE
    names = ",".join([build[0] for build in builds])
    return [("module", "csrc/module.cc", _FLAGS + ["-DATTNFUSE_BUILDS=" + names, "-DATTNFUSE_LANES=4"])] + [
        (name, "csrc/build.cc", _FLAGS + flags + ["-DATTNFUSE_BUILD=" + name, "-DATTNFUSE_LANES=%d" % lanes])
        for name, lanes, flags in builds
    ]
