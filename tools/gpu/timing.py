"""Seconds a call, over many calls in a row."""

import time
from collections.abc import Callable

import torch


def device_time(call: Callable[[], object], device: torch.device) -> float:
    """Until the device is done, over about 30 ms of calls. Launches overlap with earlier work."""

    def mean(count: int) -> float:
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        for _ in range(count):
            call()
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - start) / count

    return mean(max(3, int(0.03 / mean(1))))


def host_time(call: Callable[[], object], device: torch.device, count: int = 100) -> float:
    """Until the call returns. There are too few calls to fill the device's queue."""
    torch.get_device_module(device).synchronize()
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) / count
