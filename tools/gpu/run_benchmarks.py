"""A worker, run as `run_benchmarks LOG NAME...`.

It compiles and checks every contender, says so on stdout, and times them once stdin is closed.
"""

import functools
import json
import os
import sys
import timeit
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.benchmark import Timer

from attnfuse import UnsupportedError
from attnfuse_cli.benchmark.contenders import Attend
from tools.gpu.contenders import contenders, ours, setting
from tools.gpu.workloads import DEVICE, DTYPE, GpuWorkload, groups

# A gross check that the right thing is timed. The conformance tests hold the tight one.
TOLERANCE = 8 * torch.finfo(DTYPE).eps
CHECKED_QUERIES = 64


def device_time(call: Callable[[], object]) -> float:
    """Seconds a call, over about 30 ms of them in a row, so that launches overlap with work."""
    timer = Timer("call()", globals={"call": call})  # It waits for the device.
    return timer.timeit(max(3, int(0.03 / timer.timeit(1).mean))).mean


def host_time(call: Callable[[], object]) -> float:
    """Seconds until a call returns. There are too few calls to fill the device's queue."""
    return timeit.timeit(call, torch.get_device_module(DEVICE).synchronize, number=100) / 100


class Race:
    def __init__(self, work: GpuWorkload) -> None:
        self.work, self.entrants = work, contenders(work)
        self.absent: dict[str, str] = {}
        self.wrong: dict[str, str] = {}

    def inputs(self) -> list[Tensor]:
        """q, k, v and the gradient of the output."""
        work, qk, v = self.work, self.work.head_dim, self.work.v_head_dim
        queries = work.batch, work.heads, work.q_len
        keys = work.batch, work.kv_heads, work.length
        torch.manual_seed(0)
        shapes = (*queries, qk), (*keys, qk), (*keys, v), (*queries, v)
        tensors = [torch.randn(shape, device=DEVICE, dtype=DTYPE) for shape in shapes]
        return [*(x.requires_grad_(work.training) for x in tensors[:3]), tensors[3]]

    def step(self, attend: Attend, inputs: Sequence[Tensor]) -> Tensor:
        out = attend(*inputs[:3])
        if self.work.training:
            torch.autograd.grad(out, inputs[:3], inputs[3])
        return out

    def warm_up(self) -> None:
        q, k, v, _ = inputs = self.inputs()
        sample = (x[:1].detach().float() for x in (q[:, :, -CHECKED_QUERIES:], k, v))
        expected = ours(self.work, "reference")(*sample)
        for name, attend in self.entrants.items():
            try:
                with setting(name):
                    out = self.step(attend, inputs).detach()[:1, :, -CHECKED_QUERIES:]
                error = ((out - expected).abs().max() / expected.abs().max()).item()
                if not error <= TOLERANCE:
                    self.wrong[name] = f"off by {error:.1e}"
            except Exception as error:  # torch has no error of its own for a refusal.
                is_fault = name.startswith("attnfuse") and not isinstance(error, UnsupportedError)
                (self.wrong if is_fault else self.absent)[name] = " ".join(str(error).split())[:300]

    def measure(self) -> dict[str, Any]:
        """The best of three rounds. Contenders take turns, so that drift hits all alike."""
        timer = host_time if self.work.variant == "host" else device_time
        inputs = self.inputs()
        times: dict[str, list[float]] = {
            name: [] for name in self.entrants if name not in self.absent | self.wrong
        }
        for _ in range(3):
            for name, each in times.items():
                with setting(name):
                    each.append(timer(functools.partial(self.step, self.entrants[name], inputs)))
        faults = [
            f"{name}: {why}" for name, why in self.wrong.items() if name.startswith("attnfuse")
        ]
        return {
            "name": self.work.name,
            "outcome": "failed" if faults else "passed",
            "detail": "; ".join(faults),
            "variant": self.work.variant,
            "flop": self.work.flop,
            "kv_bytes": inputs[1].nbytes + inputs[2].nbytes,
            "seconds": {name: min(each) for name, each in times.items()},
            "not_timed": self.absent | self.wrong,
        }


def main() -> None:
    log, *names = sys.argv[1:]
    signal = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever a library prints must not look like the signal.
    races = [Race(work) for group in groups() for work in group if work.name in names]
    for race in races:
        race.warm_up()
        torch.cuda.empty_cache()
    print("ready", file=signal, flush=True)
    sys.stdin.read()
    for race in races:
        row = race.measure()
        with open(log, "a") as file:
            print(json.dumps(row), file=file)


if __name__ == "__main__":
    main()
