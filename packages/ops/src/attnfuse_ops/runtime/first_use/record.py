"""Verdicts on disk. Each is a file of its own, named for all that it depends on."""

import functools
import hashlib
import importlib
import inspect
import json
import platform
import sys
import uuid
import warnings
from pathlib import Path
from typing import NamedTuple

import torch

from attnfuse_core import Backend, Problem

_NVIDIA_DRIVER = Path("/proc/driver/nvidia/version")


class Record(NamedTuple):
    """The place of one verdict."""

    about: dict[str, str]

    @classmethod
    def of(cls, backend: Backend, case: Problem) -> "Record":
        libraries = ("torch", *backend.SUPPORT.libraries)
        versions = {name: str(importlib.import_module(name).__version__) for name in libraries}
        about = {
            # Devices of one model share their verdicts. The case has cuDNN's version too.
            "case": repr(case._replace(device=torch.device(case.device.type))),
            "device": _model_of(case.device),
            "backend": _digest_of(_package_of(backend)),
            "check": _digest_of(__package__),
        }
        return cls(about | versions)

    @property
    def path(self) -> Path:
        name = hashlib.sha256(json.dumps(self.about).encode()).hexdigest()
        return Path(torch.hub.get_dir(), "attnfuse", f"{name[:32]}.json")

    def read(self) -> str | None:
        """The fault that was found, or "". None if there is no sound file."""
        try:
            stored = json.loads(self.path.read_bytes())
        except (OSError, ValueError):
            return None
        match stored:
            case {"about": self.about, "fault": str(fault)}:
                return fault
        return None

    def write(self, fault: str) -> None:
        """Whole or not at all, whatever other processes are doing."""
        draft = self.path.with_suffix(f".{uuid.uuid4().hex}")
        try:
            draft.parent.mkdir(parents=True, exist_ok=True)
            try:
                draft.write_text(json.dumps({"about": self.about, "fault": fault}, indent=2))
                draft.replace(self.path)
            finally:
                draft.unlink(missing_ok=True)
        except OSError as error:
            warnings.warn(
                f"attnfuse can't keep its kernels' verdicts in {draft.parent} ({error.strerror}), "
                "so each process checks them again. Set TORCH_HOME to a folder that it can write.",
                stacklevel=1,
            )


def _model_of(device: torch.device) -> str:
    if device.type == "cpu":
        return f"{platform.machine()} {dict(torch.cpu.get_capabilities())}"
    name = torch.get_device_module(device).get_device_name(device)
    return f"{name}, {_NVIDIA_DRIVER.read_text()}" if _NVIDIA_DRIVER.exists() else name


def _package_of(backend: Backend) -> str:
    module = backend if inspect.ismodule(backend) else inspect.getmodule(backend.forward)
    return "" if module is None else module.__name__.partition(".")[0]


@functools.cache
def _digest_of(package: str) -> str:
    """Of its code, which changes more often than its version does."""
    module = sys.modules.get(package)
    files = [x for folder in getattr(module, "__path__", ()) for x in Path(folder).rglob("*")]
    digest = hashlib.sha256()
    for path in sorted(files) or [Path(getattr(module, "__file__", None) or "")]:
        if path.suffix in (".py", ".so") and path.is_file():
            digest.update(path.read_bytes())
    return digest.hexdigest()
