"""The routines behind torch's `log`, `sqrt` and their kin, where those are MKL's.

They are not correctly rounded, and their last bit depends on the CPU. So the one way for a score
program to cut the same buckets as torch is to call them.
"""

import ctypes
import functools
from pathlib import Path

import torch

_SAME_NAME = ("exp", "log2", "log10", "sqrt", "sin", "cos", "tan", "atan", "tanh", "erf")
_ROUTINES = {"log": "vmsLn", **{name: f"vms{name.capitalize()}" for name in _SAME_NAME}}
# As torch calls them: high accuracy, with subnormals, and reporting no errors.
MODE = 0x2 | 0x140000 | 0x100


@functools.cache
def address_of(operation: str) -> int | None:
    """That of a `void(int count, const float* in, float* out, int64_t mode)`, if torch has one."""
    library = Path(torch.__path__[0], "lib", "libtorch_cpu.so")
    if operation not in _ROUTINES or not library.exists() or not torch.backends.mkl.is_available():
        return None
    if (routine := getattr(ctypes.CDLL(str(library)), _ROUTINES[operation], None)) is None:
        return None
    x = ctypes.byref(ctypes.c_float(1))
    routine(1, x, x, ctypes.c_int64(MODE))  # MKL picks its code now, and not on racing threads.
    return ctypes.cast(routine, ctypes.c_void_p).value
