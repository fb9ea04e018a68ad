"""What a tape repeats, by what the stub driver is told. tests/cache checks whole steps' numbers."""

import contextlib
import itertools

import pytest
import torch
import triton

from attnfuse_triton import direct
from attnfuse_triton.tape import Tape
from packages.triton.tests.copying import copy, plan_copy
from packages.triton.tests.stub_driver import launches_seen, stub_gpu

_INDICES = itertools.count(100)


class Steps:
    """Each copies x to a buffer, and y to its result."""

    def __init__(self, device):
        self.device, self.tape, self.runs = device, Tape(), 0

    def take(self, x, y, prepare=lambda x: x, fills_result=True):
        def step():
            self.runs += 1
            buffer, result = x.new_empty(32), x.new_empty(32)
            direct.run(self.device, plan_copy, 1.0, [prepare(x), buffer])
            direct.run(self.device, plan_copy, 2.0, [y, result if fills_result else buffer])
            return (result,)

        with launches_seen([copy]) as seen:
            (result,) = self.tape(step, [x, y])
        (first, _), (second, target) = (
            [int.from_bytes(values[n], "little") for n in (0, -4)] for *_, values in seen
        )
        assert second == y.data_ptr() and (target == result.data_ptr()) == fills_result
        return first, [kernel for kernel, *_ in seen]


@pytest.fixture
def steps():
    with stub_gpu(index := next(_INDICES)):
        yield Steps(torch.device("cuda", index))


def test_later_steps_run_no_python_of_their_own(steps):
    for x, y in torch.empty(5, 2, 32):
        assert steps.take(x, y, lambda x: x.view(2, 16).view(32))[0] == x.data_ptr()
    assert steps.runs == 2


def test_other_aliases_strides_and_alignments_are_recorded_apart(steps):
    room = torch.empty(256)
    x, y = room[:32], room[64:96]
    pairs = [(x, x), (x, x), (x, y), (room[1:33], y), (room[:64:2], y)]
    recorded = [steps.take(*pair) for pair in pairs]
    assert [steps.take(*pair) for pair in pairs] == recorded
    assert steps.runs == len(pairs)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize(
    "work",
    [
        {"prepare": torch.Tensor.contiguous},
        {"prepare": torch.Tensor.zero_},
        {"prepare": lambda x: x[4:]},
        {"fills_result": False},
    ],
    ids=["a copy", "an operator", "a later start", "another library's kernel"],
)
def test_a_step_with_other_work_always_runs(steps, work, mode):
    with mode():
        for _ in range(4):
            steps.take(torch.empty(64)[::2], torch.empty(32), **work)
    assert steps.runs == 4


def test_launch_hooks_see_a_repeated_step(steps):
    x, y, names = torch.empty(32), torch.empty(32), []
    for _ in range(3):
        steps.take(x, y)
    hooks = triton.knobs.runtime.launch_enter_hook
    hooks.add(hook := lambda launch: names.append(launch.get()["name"]))
    try:
        steps.take(x, y)
    finally:
        hooks.remove(hook)
    assert names == ["copy", "copy"]
