"""Findings on disk. Each is a file of its own, named for all that it depends on."""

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
from typing import Any, NamedTuple

import torch

from attnfuse_core import Backend, Problem

_NVIDIA_DRIVER = Path("/proc/driver/nvidia/version")


class Record(NamedTuple):
    """The place of one verdict."""

    about: dict[str, str]

    @classmethod
    def of(cls, backend: Backend, case: Problem) -> "Record":
        # Devices of one model share their verdicts. The case has cuDNN's version too.
        about = {
            "case": repr(case._replace(device=torch.device(case.device.type))),
            "check": _digest_of(__package__),
        }
        return cls(about | versions_of(backend, case.device))

    @property
    def path(self) -> Path:
        return folder() / f"{digest(self.about)}.json"

    def read(self) -> str | None:
        """The fault that was found, or "". None if there is no sound file."""
        match read_whole(self.path):
            case {"about": self.about, "fault": str(fault)}:
                return fault
        return None

    def write(self, fault: str) -> None:
        write_whole(self.path, {"about": self.about, "fault": fault})


def folder() -> Path:
    return Path(torch.hub.get_dir(), "attnfuse")


def digest(about: object) -> str:
    return hashlib.sha256(json.dumps(about).encode()).hexdigest()[:32]


def versions_of(backend: Backend, device: torch.device) -> dict[str, str]:
    """All that its kernels depend on."""
    libraries = ("torch", *backend.SUPPORT.libraries)
    versions = {name: _version_of(name) for name in libraries}
    return {"device": _model_of(device), "backend": _digest_of(_package_of(backend))} | versions


def read_whole(path: Path) -> Any:
    """None for a file that is missing or corrupt."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None


def write_whole(path: Path, content: object) -> None:
    """Or not at all, whatever other processes are doing."""
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        draft.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_text(json.dumps(content, indent=2))
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        warnings.warn(
            f"attnfuse can't keep its kernels' verdicts in {draft.parent} ({error.strerror}), "
            "so later processes won't find them. Set TORCH_HOME to a folder that it can write.",
            stacklevel=1,
        )


def _version_of(library: str) -> str:
    try:
        return str(importlib.import_module(library).__version__)
    except ImportError:  # Its backend refuses every call.
        return "not installed"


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
