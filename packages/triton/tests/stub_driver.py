"""Triton's real launch path, on CPU tensors, down to a CUDA driver that runs nothing."""

import contextlib
import ctypes
import functools
import os
import re
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.nvidia import driver as nvidia

from attnfuse_core import Gpu, Problem, check_call
from attnfuse_triton import direct

STREAM = 7
_FOLDER = tempfile.TemporaryDirectory()
_SOURCE = Path(__file__).with_suffix(".c")
_OnLaunch = ctypes.CFUNCTYPE(
    None, ctypes.POINTER(ctypes.c_uint), *[ctypes.c_void_p] * 2, ctypes.POINTER(ctypes.c_void_p)
)


@functools.cache
def library():
    """It stays for the life of the process. What stub_driver.c leaves out simply succeeds."""
    include = nvidia.include_dirs[0]
    names = set(re.findall(r"\bcu[A-Z]\w+(?=\s*[(\n)])", Path(include, "cuda.h").read_text()))
    rest = "".join(f"__attribute__((weak)) int {name}() {{ return 0; }}\n" for name in names)
    stub = Path(_FOLDER.name, "libcuda.so.1")
    command = [os.environ.get("CXX", "g++"), "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    command += [f"-I{include}", "-o", stub, "-x", "c", _SOURCE, "-"]
    subprocess.run(command, input=rest, text=True, check=True)
    return ctypes.CDLL(str(stub), ctypes.RTLD_GLOBAL)


def set_chip(shared_memory=227 << 10, spilled_bytes=0):
    """For the kernels that are loaded from now on."""
    ctypes.c_int.in_dll(library(), "shared_memory").value = shared_memory
    ctypes.c_int.in_dll(library(), "spilled_bytes").value = spilled_bytes


@contextlib.contextmanager
def stub_gpu(index=0, arch=90):
    """Triton keeps loaded kernels by device, so a new index starts with none."""
    set_chip()
    with (
        mock.patch.dict(os.environ, TRITON_LIBCUDA_PATH=_FOLDER.name),
        # torch's native calls cannot run on the stub. Its Python around them does.
        mock.patch("torch.cuda._exchange_device", abs),
        mock.patch("torch.cuda._maybe_exchange_device", abs),
        mock.patch("torch._C._cuda_setDevice", abs),
    ):
        driver = nvidia.CudaDriver()
        driver.get_current_device = lambda: index
        driver.get_device_capability = lambda device: divmod(arch, 10)
        driver.get_current_stream = lambda device: STREAM
        direct._planned.cache_clear()
        with mock.patch.object(triton.runtime.driver, "_active", driver):
            yield


def problem_of(tensors, options, index=0):
    check_call(tensors, options)
    gpu = Gpu(90, None, present=False)
    return Problem.of(tensors, options)._replace(device=torch.device("cuda", index), gpu=gpu)


@contextlib.contextmanager
def launches_seen(kernels):
    """Yields a list of all that the driver is told in each launch of one of these kernels."""
    seen = []

    @_OnLaunch
    def on_launch(sizes, stream, handle, parameters):
        (kernel,) = (x for x in _compiled(kernels) if x.function == handle)
        values = [ctypes.string_at(parameters[n], size) for n, size in enumerate(_sizes(kernel))]
        seen.append((kernel, stream, sizes[:7], values))

    slot = ctypes.c_void_p.in_dll(library(), "on_launch")
    slot.value = ctypes.cast(on_launch, ctypes.c_void_p).value
    try:
        yield seen
    finally:
        slot.value = None


def _compiled(kernels):
    caches = (cache for kernel in kernels for cache, *_ in kernel.device_caches.values())
    return [compiled for cache in caches for compiled in cache.values()]


def _sizes(kernel):
    """Of its parameters, in bytes."""
    entry = re.search(r"\.entry \w+\((.*?)\)", kernel.asm["ptx"], re.DOTALL)[1]
    found = re.findall(r"\.param .*?\.[ubf](\d+) .*_param_\d+(?:\[(\d+)\])?", entry)
    return [int(bits) // 8 * int(count or 1) for bits, count in found]
