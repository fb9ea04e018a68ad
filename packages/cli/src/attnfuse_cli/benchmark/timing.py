"""Time, memory and bandwidth."""

import functools
import itertools
import time
import timeit
from collections.abc import Callable, Mapping
from typing import Any

import torch

from attnfuse_cli.torch_private import stall_gpu

# Takes one turn with a warm call, and returns the seconds that a call takes.
Clock = Callable[[Callable[[], object], torch.device], float]

CPU = torch.device("cpu")


def latency(call: Callable[[], object], device: torch.device) -> float:
    """The shortest wait for one call's result, in a quarter of a second of trying."""
    turn_ends = time.perf_counter() + 0.25
    best = _mean_time(call, device, 1)
    while time.perf_counter() < turn_ends:
        best = min(best, _mean_time(call, device, 1))
    return best


def device_time(call: Callable[[], object], device: torch.device) -> float:
    """The mean of up to 30 ms of calls in a row. On a GPU, the host's time is no part of it."""
    _mean_time(call, device, 2)  # Another contender has just had the caches and the allocator.
    count = max(3, int(0.03 / _mean_time(call, device, 1)))
    if device.type != "cuda":
        return _mean_time(call, device, count)

    # The GPU is held back until every call is in its queue, which has room for about 1,000 kernels.
    count = min(count, 20)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for cycles in (2 * 10**7, 2 * 10**8, 2 * 10**9):
        stall_gpu(cycles)
        start.record()
        for _ in range(count):
            call()
        end.record()
        was_held = not start.query()
        end.synchronize()
        if was_held:  # A call that synchronises never is, so its host time counts.
            break
    return start.elapsed_time(end) / 1e3 / count


def host_time(call: Callable[[], object], device: torch.device) -> float:
    """The mean time until a call returns. There are too few calls to fill the device's queue."""
    return timeit.timeit(call, torch.get_device_module(device).synchronize, number=100) / 100


def _mean_time(call: Callable[[], object], device: torch.device, count: int) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(count):
        call()
    synchronize()
    return (time.perf_counter() - start) / count


def take_turns(turns: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """The least that each function returns. They take turns, so that drift hits all alike."""
    times = [{name: turn() for name, turn in turns.items()} for _ in range(rounds)]
    return {name: min(each[name] for each in times) for name in turns}


def best_times(
    calls: Mapping[str, Callable[[], object]], device: torch.device = CPU, rounds: int = 5
) -> dict[str, float]:
    """Each warm call's shortest time in seconds."""
    turns = {name: functools.partial(latency, call, device) for name, call in calls.items()}
    return take_turns(turns, rounds)


def peak_bytes(profile: torch.profiler.profile, device: torch.device) -> int:
    """The most that tensors made during a memory profile held at once."""
    recorder: Any = profile.profiler
    changes = sorted(
        (event.start_ns(), event.nbytes())
        for event in recorder.kineto_results.events()
        if event.name() == "[memory]" and event.device_type().name.lower() == device.type
    )
    return max(itertools.accumulate((size for _, size in changes), initial=0))


def peak(call: Callable[[], object]) -> int:
    """`peak_bytes` of one call on a CPU."""
    with torch.profiler.profile(profile_memory=True) as profile:
        call()
    return peak_bytes(profile, CPU)


def read_bandwidth() -> float:
    """Bytes a second that torch's threads reach when summing a tensor far larger than any cache."""
    x = torch.ones(2**28)
    return x.nbytes / best_times({"sum": x.sum})["sum"]
