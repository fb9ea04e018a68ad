"""Prints, as JSON, the machine that the other steps run on."""

import json
import os
import platform
from typing import Any

import torch

from attnfuse_cli.benchmark.timing import best_times
from attnfuse_core import gpu_of
from attnfuse_ops import installed_backends

REHEARSAL = "ATTNFUSE_REHEARSAL" in os.environ
DEVICE = torch.device("cpu" if REHEARSAL else "cuda")


def main() -> None:
    if not REHEARSAL and not torch.cuda.is_available():
        raise SystemExit("torch sees no GPU. --rehearse runs on the CPU instead.")
    source = torch.ones(2**22 if REHEARSAL else 2**29, device=DEVICE)
    target = torch.empty_like(source)
    seconds = best_times({"copy": lambda: target.copy_(source)}, DEVICE, rounds=2)["copy"]
    machine: dict[str, Any] = {
        "device": "CPU" if REHEARSAL else torch.cuda.get_device_name(),
        "python": platform.python_version(),
        "torch": torch.__version__,
        "cudnn": torch.backends.cudnn.version(),
        "backends": list(installed_backends()),
        "copy_bytes_per_second": 2 * source.nbytes / seconds,
    }
    if gpu := gpu_of(source.device):
        machine["arch"] = gpu.arch
        try:
            from attnfuse_cudnn import _native

            machine["cudnn_device"] = _native.describe_device(source.get_device())
        except (ImportError, RuntimeError) as error:  # It is only for the record.
            machine["cudnn_device"] = f"failed: {error}"
    print(json.dumps(machine))


if __name__ == "__main__":
    main()
