"""List devices, versions and usable backends, and check each backend on one small problem."""

import argparse
import contextlib
import functools
import itertools
import json
import platform
from collections.abc import Callable
from importlib import metadata
from typing import Any

import rich
import torch
from rich.console import Console
from rich.markup import escape
from rich.progress import track
from rich.table import Table
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from attnfuse_cli.benchmark.measure import largest_error
from attnfuse_core import Problem, UnsupportedError, gpu_of
from attnfuse_cpu import current_instruction_set
from attnfuse_ops import attention, installed_backends
from attnfuse_ops.runtime.first_use import FAILED
from attnfuse_ops.runtime.selection import check_ahead

_DTYPE = torch.float16  # The one that every backend takes.
_TOLERANCE = 4 * torch.finfo(_DTYPE).eps


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--check",
        action="store_true",
        help="also run the checks at first use for common kinds of call, and keep their verdicts",
    )


def run(args: argparse.Namespace) -> int:
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    devices = [_examine(device, args.check) for device in (torch.device("cpu"), *gpus)]
    if args.json:
        print(json.dumps({"versions": _versions(), "devices": devices}, indent=2))
    else:
        print(", ".join(f"{name} {version or 'absent'}" for name, version in _versions().items()))
        for device in devices:
            rich.print("", _table(device), sep="")
    checks = [check for device in devices for check in device["backends"].values()]
    faults = [x["faults"] for device in devices for x in device.get("first_use", {}).values()]
    return int(any(check["status"] == "failed" for check in checks) or any(faults))


def _examine(device: torch.device, checks_ahead: bool) -> dict[str, Any]:
    # First, so that the small problem below meets today's verdicts.
    ahead = {"first_use": _check_common_calls(device)} if checks_ahead else {}
    backends = {name: _check(name, device) for name in installed_backends()}
    return {"device": str(device), "name": _name(device), "backends": backends} | ahead


def _check_common_calls(device: torch.device) -> dict[str, dict[str, Any]]:
    """For each backend that wants checks here: how many it passed, and why it failed others."""
    found: dict[str, dict[str, Any]] = {}
    console = Console(stderr=True)
    for problem in track(_common_calls(device), f"{device}", console=console, transient=True):
        for name, verdict in check_ahead(problem).items():
            tally = found.setdefault(name, {"passed": 0, "faults": []})
            if verdict.remark:
                tally["faults"].append(verdict.remark)
            else:
                tally["passed"] += 1
    return found


def _common_calls(device: torch.device) -> list[Problem]:
    """Encoders and decoders, in inference and in training, and a step of decoding."""
    uses: list[dict[str, Any]] = [
        {"right": right, "gradients": gradients}
        for right in (None, 0)
        for gradients in ((), ("q", "k", "v"))
    ]
    uses.append({"q_len": 1})
    calls = []
    for dtype, dim, kv_heads in itertools.product((torch.bfloat16, _DTYPE), (64, 128), (8, 2)):
        plain = Problem(device, dtype, 2, 8, kv_heads, 1024, 1024, dim, dim, dim**-0.5)
        calls += [plain._replace(gpu=gpu_of(device), **use) for use in uses]
    return calls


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
            if reasons.startswith(FAILED):
                return {"status": "failed", "detail": reasons}
            continue
        except Exception as error:  # Whatever broke this backend, the others are still checked.
            return {"status": "failed", "detail": f"{type(error).__name__}: {error}"}
        expected = _results(torchs, torch.device("cpu"), torch.float64, training)
        worst = largest_error(actual, expected)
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
    for backend, tally in device.get("first_use", {}).items():
        table.add_row(backend, "ok", f"passed {tally['passed']} checks at first use")
        for fault in tally["faults"]:
            table.add_row(backend, "failed", escape(fault))
    return table
