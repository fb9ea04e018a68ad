import contextlib
import itertools
from dataclasses import replace

import pytest
import torch

from attnfuse_cli.benchmark import contenders, timing
from attnfuse_cli.benchmark.contenders import Contender
from attnfuse_cli.benchmark.gpu_workloads import groups
from attnfuse_cli.benchmark.measure import check
from attnfuse_cli.benchmark.workloads import Workload
from attnfuse_core import UnsupportedError
from attnfuse_ops import installed_backends

CPU = torch.device("cpu")
WORK = Workload(2, 4, 2, 40, 16, causal=True, training=True, v_head_dim=8)


def checked(work, entrants, dtype=torch.float32):
    return check(work, entrants, work.inputs(dtype, CPU))


def raising(error):
    def attend(q, k, v):
        raise error

    return attend


def test_only_right_results_are_timed_and_only_our_bugs_are_faults():
    right = contenders.sdpa(WORK, torch.float32, CPU)
    entrants = {
        "right": right,
        "wrong peer": Contender(lambda *qkv: 2 * right.attend(*qkv)),
        "broken peer": Contender(raising(RuntimeError("no kernel"))),
        "refusing": Contender(raising(UnsupportedError("too wide")), is_ours=True),
        "broken": Contender(raising(RuntimeError("a bug")), is_ours=True),
        "nan": Contender(lambda *qkv: torch.nan * right.attend(*qkv), is_ours=True),
    }
    race = checked(WORK, entrants)
    assert race.not_timed.keys() == entrants.keys() - {"right"}
    assert race.faults == {"broken": "raises RuntimeError: a bug", "nan": "is off by nan"}
    assert race.seconds(WORK.inputs(torch.float32, CPU), lambda *_: 1.0) == {"right": 1.0}


@pytest.mark.parametrize(("wrong", "queries"), [*itertools.product(range(3), [None, 16])])
def test_a_wrong_gradient_is_not_timed(wrong, queries):
    right = contenders.sdpa(WORK, torch.float32, CPU)

    def attend(*qkv):
        return right.attend(*(2 * x - x.detach() if i == wrong else x for i, x in enumerate(qkv)))

    entrants = {"right": right, "wrong": Contender(attend)}
    assert checked(replace(WORK, checked_at_a_time=queries), entrants).passed.keys() == {"right"}


def test_large_first_tokens_hide_no_error_in_later_ones():
    work = Workload(2, 1, 1, 2048, 16, causal=True, checked_at_a_time=256)
    right, factors = contenders.sdpa(work, torch.bfloat16, CPU), torch.ones(2048, 1)
    factors[1000:1100] = 0.7
    entrants = {"right": right, "wrong": Contender(lambda *qkv: factors * right.attend(*qkv))}
    assert checked(work, entrants, torch.bfloat16).passed.keys() == {"right"}


@pytest.mark.parametrize("host_ms", [0.2, 3])
def test_a_gpus_time_leaves_out_the_hosts(host_ms, monkeypatch):
    """On a model of a queue, whose clocks count milliseconds."""
    clock = {"host": 0.0, "gpu": 0.0}

    def enqueue(ms):
        clock["gpu"] = max(clock.values()) + ms

    class Event:
        def __init__(self, enable_timing):
            self.query = lambda: self.time <= clock["host"]
            self.synchronize = lambda: clock.update(host=max(clock["host"], self.time))
            self.elapsed_time = lambda end: end.time - self.time

        def record(self):
            self.time = max(clock.values())

    def call():
        clock["host"] += host_ms
        enqueue(0.09)

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: clock.update(host=max(clock.values())))
    monkeypatch.setattr(timing, "stall_gpu", lambda cycles: enqueue(cycles / 2e6))
    assert timing.device_time(call, torch.device("cuda")) == pytest.approx(90e-6)


def test_only_a_contender_that_says_so_may_omit_the_sinks():
    plain = contenders.sdpa(WORK, torch.float32, CPU)
    entrants = {"silent": plain, "declared": plain._replace(omits_sinks=True)}
    assert checked(replace(WORK, sinks=True), entrants).passed.keys() == {"declared"}


@pytest.mark.parametrize("clock", [timing.latency, timing.device_time, timing.host_time])
def test_a_contender_always_runs_in_its_setting(clock):
    right, settings, seen = contenders.sdpa(WORK, torch.float32, CPU), [], []

    @contextlib.contextmanager
    def setting():
        settings.append("entered")
        yield
        settings.clear()

    def attend(*qkv):
        seen.append(bool(settings))
        return right.attend(*qkv)

    race = checked(WORK, {"it": Contender(attend, setting=setting)})
    assert race.seconds(WORK.inputs(torch.float32, CPU), clock)["it"] > 0
    assert len(seen) > 3 and all(seen)


def test_every_installed_backend_but_the_reference_enters(monkeypatch):
    backends = [*installed_backends(), "another"]
    monkeypatch.setattr(contenders, "installed_backends", lambda: dict.fromkeys(backends))
    entrants = contenders.every_kernel(WORK, torch.float32, CPU)
    ours = [name for name, contender in entrants.items() if contender.is_ours]
    assert ours == [f"attnfuse {name}" for name in backends if name != "reference"]


def test_the_gpu_workloads_pass_their_check_on_the_cpu_kernel():
    for (work,) in itertools.chain(*groups(tiny=True)):
        entrants = {"it": contenders.ours(work, torch.bfloat16, CPU, "cpu")}
        assert not checked(work, entrants, torch.bfloat16).not_timed, work


def test_a_narrower_value_counts_in_work_and_bytes():
    inputs = WORK.inputs(torch.bfloat16, CPU)
    assert WORK.kv_bytes(torch.bfloat16) == inputs.k.nbytes + inputs.v.nbytes
    assert WORK.flop == 3.5 * 2 * (2 * 4 * 40 * 40 / 2) * (16 + 8)
