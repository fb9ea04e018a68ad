"""Asks the real cuDNN about GPUs that are not here, through a driver that does nothing."""

import ctypes
import functools
import json
import os
import re
import subprocess
import tempfile
from importlib import metadata
from pathlib import Path

import torch

from attnfuse_core import Gpu, Problem
from attnfuse_cudnn import _native

# For each architecture, a typical chip's multiprocessors and KiB of shared memory a block. These
# come from data sheets; tools/gpu_check records cuDNN's own description of the GPU that it runs on.
CHIPS = {80: (108, 163), 86: (84, 99), 90: (132, 227), 100: (148, 227), 120: (170, 99)}

# cuDNN compiles a plan and then loads it. Every other call fails, as in NVIDIA's own stub.
_SUCCEEDING = {
    "cuLibraryLoadData": "(void** library) { *library = (void*)1; return 0; }",
    "cuLibraryGetKernel": "(void** kernel) { *kernel = (void*)1; return 0; }",
    "cuLibraryUnload": "() { return 0; }",
    "cuKernelSetAttribute": "() { return 0; }",
    "cuGetErrorName": '(int, const char** text) { *text = "stub"; return 0; }',
    "cuGetErrorString": '(int, const char** text) { *text = "stub"; return 0; }',
}
_FAILING = "() { return 34; }"


def _installed(distribution, pattern):
    return sorted(path.locate() for path in metadata.files(distribution) if path.match(pattern))


@functools.cache
def cudnn_version():
    """Loads the stub driver, which stays for the life of the process, and what cuDNN looks for."""
    (header,) = _installed("nvidia-cuda-runtime", "cuda.h")
    names = set(re.findall(r"\bcu[A-Z]\w+(?=\s*[(\n)])", header.read_text()))
    source = "".join(f'extern "C" int {name}{_SUCCEEDING.get(name, _FAILING)}\n' for name in names)
    with tempfile.TemporaryDirectory() as folder:
        stub = str(Path(folder, "stub.so"))
        flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-x", "c++", "-", "-o", stub]
        subprocess.run([os.environ.get("CXX", "g++"), *flags], input=source, text=True, check=True)
        ctypes.CDLL(stub, ctypes.RTLD_GLOBAL)
    for library in (
        *_installed("nvidia-cuda-nvrtc", "libnvrtc-builtins.so.*"),
        *_installed("nvidia-cuda-nvrtc", "libnvrtc.so.*"),
        *_installed("nvidia-cublas", "libcublasLt.so.*"),
    ):
        ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
    return ctypes.CDLL("libcudnn.so.9").cudnnGetVersion()


def _description(arch):
    multiprocessors, shared_kib = CHIPS[arch]
    return json.dumps(
        {
            "deviceVer": 10 * arch,
            "deviceName": f"sm{arch}",
            "driverVer": 13000,
            "multiProcessorCount": multiprocessors,
            "smCountOrigin": 0,
            "maxGridSize": [2**31 - 1, 65535, 65535],
            "maxBlockSize": [1024, 1024, 64],
            "regsPerBlock": 65536,
            "warpSize": 32,
            "maxSharedMemoryPerBlock": 48 << 10,
            "maxSharedMemoryPerBlockOptin": shared_kib << 10,
            "reservedSharedMemoryPerBlock": 1024,
            "maxRegistersPerSM": 65536,
            "maxCtasPerSM": 32,
            "maxThreadsPerBlock": 1024,
            "maxThreadsPerSM": 2048,
            "pciDeviceId": 0,
            "cudaDeviceId": 0,
            "isTccDriver": 0,
            "supportCoopLaunch": 1,
            "smClockRateKHz": 1_980_000,
            "memClockRateKHz": 2_600_000,
            "memoryBusWidth": 5120,
            "oversizedSharedMemoryPerBlock": 0,
            "l2CacheSize": 50 << 20,
            "totalGlobalMem": 80 << 30,
        }
    )


def checked_plan(graph, arch):
    """A plan that passed `check_support`, ready to be built. It raises `Rejected` otherwise."""
    cudnn_version()
    return _native.FrontendPlan(graph, arch, _description(arch))


def problem_on(arch, cudnn, *, training=False, **fields):
    defaults = {
        "device": torch.device("cuda", 0),
        "dtype": torch.bfloat16,
        "batch": 2,
        "q_heads": 4,
        "kv_heads": 4,
        "q_len": 512,
        "kv_len": 512,
        "head_dim": 64,
        "v_head_dim": 64,
        "scale": 0.125,
        "gpu": Gpu(arch, cudnn, present=False),
    }
    gradients = ("q", "k", "v", *fields.pop("gradients", ())) if training else ()
    fields.pop("gradients", None)
    return Problem(**defaults | fields, gradients=gradients)
