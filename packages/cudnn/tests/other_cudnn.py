"""A pytest plug-in that loads the first cuDNN on Python's path, before torch can load its own."""

import ctypes
from importlib import metadata

(_library,) = (x for x in metadata.files("nvidia-cudnn-cu13") if x.name == "libcudnn.so.9")
_version = ctypes.CDLL(str(_library.locate()), ctypes.RTLD_GLOBAL).cudnnGetVersion()


def pytest_report_header():
    return f"cuDNN {_version}"
