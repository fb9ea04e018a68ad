"""Time, memory and bandwidth."""

import itertools
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch


def best_times(
    calls: Mapping[str, Callable[[], object]], device: torch.device, rounds: int = 5
) -> dict[str, float]:
    """Each warm call's shortest time in seconds. They take turns, so that drift hits all alike."""

    def timed(call: Callable[[], object]) -> float:
        start = time.perf_counter()
        call()
        torch.get_device_module(device).synchronize()
        return time.perf_counter() - start

    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            turn_ends = time.perf_counter() + 0.25
            times[name].append(timed(call))
            while time.perf_counter() < turn_ends:
                times[name].append(timed(call))
    return {name: min(each) for name, each in times.items()}


def peak_bytes(profile: torch.profiler.profile, device: torch.device) -> int:
    """The most that tensors made during a memory profile held at once."""
    recorder: Any = profile.profiler
    changes = sorted(
        (event.start_ns(), event.nbytes())
        for event in recorder.kineto_results.events()
        if event.name() == "[memory]" and event.device_type().name.lower() == device.type
    )
    return max(itertools.accumulate((size for _, size in changes), initial=0))


def read_bandwidth() -> float:
    """Bytes a second that torch's threads reach when summing a tensor far larger than any cache."""
    x = torch.ones(2**28)
    return x.nbytes / best_times({"sum": x.sum}, x.device)["sum"]
