"""A worker, run as `run_benchmarks LOG NAME...`. `--list` prints each round's groups, as JSON.

It compiles and checks every contender, says so on stdout, and times them once stdin is closed.
"""

import json
import os
import sys
from typing import Any

import torch

from attnfuse_cli.benchmark.contenders import every_kernel
from attnfuse_cli.benchmark.gpu_workloads import groups
from attnfuse_cli.benchmark.measure import Race, check
from attnfuse_cli.benchmark.timing import device_time, host_time
from attnfuse_cli.benchmark.workloads import Workload
from tools.gpu.machine import DEVICE, REHEARSAL

DTYPE = torch.bfloat16
FIRST, REST = groups(REHEARSAL)


def name_of(work: Workload) -> str:
    shape = f"{work.batch}x{work.heads}/{work.kv_heads}x{work.length}"
    mode = "training" if work.training else "forward"
    return f"{work.variant} {shape} d{work.head_dim}/{work.v_dim} {mode}"


def timed_row(work: Workload, chosen: str, race: Race) -> dict[str, Any]:
    clock = host_time if work.variant == "host" else device_time
    return {
        "name": name_of(work),
        "outcome": "failed" if race.faults else "passed",
        "detail": "; ".join(f"{name} {why}" for name, why in race.faults.items()),
        "variant": work.variant,
        "first": any(work in group for group in FIRST),
        "chosen": chosen,
        "flop": work.flop,
        "kv_bytes": work.kv_bytes(DTYPE),
        "seconds": race.seconds(work.inputs(DTYPE, DEVICE), clock),
        "not_timed": race.not_timed,
    }


def main() -> None:
    if sys.argv[1:] == ["--list"]:
        print(json.dumps([[[*map(name_of, group)] for group in some] for some in (FIRST, REST)]))
        return
    log, *names = sys.argv[1:]
    signal = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever a library prints must not look like the signal.
    races = {}
    for work in (work for group in FIRST + REST for work in group if name_of(work) in names):
        entrants = every_kernel(work, DTYPE, DEVICE)
        races[work] = next(iter(entrants)), check(work, entrants, work.inputs(DTYPE, DEVICE))
        torch.cuda.empty_cache()
    print("ready", file=signal, flush=True)
    sys.stdin.read()
    for work, (chosen, race) in races.items():
        row = timed_row(work, chosen, race)
        with open(log, "a") as file:
            print(json.dumps(row), file=file)


if __name__ == "__main__":
    main()
