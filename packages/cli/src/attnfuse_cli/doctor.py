"""List devices, versions and usable backends, and check each backend on one small problem."""

import argparse
import contextlib
import functools
import json
import platform
from collections.abc import Callable
from importlib import metadata
from typing import Any

import rich
import torch
from rich.markup import escape
from rich.table import Table
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from attnfuse_core import UnsupportedError, gpu_of
from attnfuse_cpu import current_instruction_set
from attnfuse_ops import attention, installed_backends

_DTYPE = torch.float16  # The one that every backend takes.
_TOLERANCE = 4 * torch.finfo(_DTYPE).eps


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none of its own."""


def run(args: argparse.Namespace) -> int:
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    devices: list[dict[str, Any]] = [
        {
            "device": str(device),
            "name": _name(device),
            "backends": {name: _check(name, device) for name in installed_backends()},
        }
        for device in (torch.device("cpu"), *gpus)
    ]
    if args.json:
        print(json.dumps({"versions": _versions(), "devices": devices}, indent=2))
    else:
        print(", ".join(f"{name} {version or 'absent'}" for name, version in _versions().items()))
        for device in devices:
            rich.print("", _table(device), sep="")
    checks = [check for device in devices for check in device["backends"].values()]
    return int(any(check["status"] == "failed" for check in checks))


def _versions() -> dict[str, str | None]:
    versions: dict[str, str | None] = {"python": platform.python_version()}
    for name in ("attnfuse", "torch", "triton", "transformers"):
        versions[name] = None
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    cudnn = torch.backends.cudnn.version()
    dotted = f"{cudnn // 10000}.{cudnn // 100 % 100}.{cudnn % 100}" if cudnn else None
    return versions | {"cuda": torch.version.cuda, "cudnn": dotted}


def _name(device: torch.device) -> str:
    if device.type == "cpu":
        return f"{platform.machine()}, {current_instruction_set()}"
    gpu = gpu_of(device)
    return torch.cuda.get_device_name(device) + (f", sm{gpu.arch}" if gpu else "")


def _check(backend: str, device: torch.device) -> dict[str, str]:
    """Causal attention against torch's own in float64: with gradients, if the backend has them."""
    ours = functools.partial(attention, causal=True, backend=backend)
    torchs = functools.partial(scaled_dot_product_attention, is_causal=True)
    for training in (True, False):
        try:
            actual = _results(ours, device, _DTYPE, training)
        except UnsupportedError as refusal:
            reasons = str(refusal).partition(" refuses: ")[2]
            continue
        except Exception as error:  # Whatever broke this backend, the others are still checked.
            return {"status": "failed", "detail": f"{type(error).__name__}: {error}"}
        expected = _results(torchs, torch.device("cpu"), torch.float64, training)
        errors = [
            (x - y).abs().max() / y.abs().max() for x, y in zip(actual, expected, strict=True)
        ]
        worst = torch.stack(errors).max().item()
        passes = "forward and backward" if training else "forward only"
        status = "ok" if worst <= _TOLERANCE else "failed"
        return {"status": status, "detail": f"{passes}, relative error {worst:.1e}"}
    return {"status": "refused", "detail": reasons}


def _results(
    attend: Callable[..., Tensor], device: torch.device, dtype: torch.dtype, training: bool
) -> list[Tensor]:
    noise = torch.randn(4, 1, 2, 128, 64, generator=torch.Generator().manual_seed(0))
    *qkv, upstream = (x.to(_DTYPE).to(device, dtype) for x in noise)
    out = attend(*(x.requires_grad_(training) for x in qkv))
    gradients = torch.autograd.grad(out, qkv, upstream) if training else ()
    return [x.detach().cpu().double() for x in (out, *gradients)]


def _table(device: dict[str, Any]) -> Table:
    title = escape("{device}: {name}".format(**device))
    table = Table(title=title, title_justify="left", show_header=False, box=None)
    for backend, check in device["backends"].items():
        table.add_row(backend, check["status"], escape(check["detail"]))
    return table
