"""Direct launches against Triton's own, by all that each of them tells a stub driver."""

import gc
import itertools
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl

from attnfuse_core import Options, Tensors, UnsupportedError
from attnfuse_triton import direct, launch, passes
from attnfuse_triton.direct import Launch
from attnfuse_triton.kernels import backward, forward, statistics, terms
from attnfuse_triton.tiles import Tile, tile_for
from packages.triton.tests.copying import copy, plan_copy
from packages.triton.tests.stub_driver import STREAM, launches_seen, problem_of, set_chip, stub_gpu

_INDICES = itertools.count()


@pytest.fixture
def device():
    with stub_gpu(index := next(_INDICES)):
        yield torch.device("cuda", index)


def through_triton(launches):
    for each in launches:
        each.kernel[each.grid](*each.arguments, **each.options)


def test_whatever_triton_specialises_on_gets_its_own_kernel(device):
    room, target = torch.empty(256), torch.empty(256)
    sources = [
        room[:32],
        room[4:36],  # the same kernel, at another address
        room[1:33],
        room[:33],
        room[:1],
        room[:64:2],
        room.as_strided((1,), (2**31,)),
        room.half()[:32],
    ]
    calls = 2 * [*((0.5, source) for source in sources), (0.25, room[:32])]
    with launches_seen([copy]) as ours:
        for factor, source in calls:
            direct.run(device, plan_copy, factor, [source, target])
    with launches_seen([copy]) as theirs:
        for factor, source in calls:
            through_triton(plan_copy(factor, source, target))
    assert ours == theirs
    assert len({kernel for kernel, *_ in ours}) == len(sources) - 1
    assert {stream for _, stream, *_ in ours} == {STREAM}


def test_a_plan_keeps_no_tensor_and_no_alias(device):
    x, y = torch.empty(32), torch.empty(32)
    with launches_seen([copy]) as seen:
        direct.run(device, plan_copy, 1.0, [x, x])
        direct.run(device, plan_copy, 1.0, [x, y])
        through_triton(plan_copy(1.0, x, y))
    assert seen[0] != seen[1] == seen[2]
    assert direct._planned.cache_info().misses == 1
    alive = weakref.ref(x)
    del x
    gc.collect()
    assert alive() is None


def test_threads_share_a_plan_but_not_its_tensors(device):
    buffers = [torch.empty(32) for _ in range(400)]
    direct.run(device, plan_copy, 1.0, buffers[:2])
    with launches_seen([copy]) as seen, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda x: direct.run(device, plan_copy, 1.0, [x, x]), buffers))
    addresses = sorted((values[0], values[2]) for *_, values in seen)
    assert addresses == sorted((x.data_ptr().to_bytes(8, "little"),) * 2 for x in buffers)


def tensors_of(q_len, **further):
    def half(*shape):
        return torch.empty(shape, dtype=torch.float16)

    further = {name: make() for name, make in further.items()}
    return Tensors(half(1, 2, q_len, 16), half(1, 1, 600, 16), half(1, 1, 600, 16), **further)


CALLS = {
    "prefill": (lambda: tensors_of(40), Options(causal=True)),
    "decode": (lambda: tensors_of(1, kv_lens=lambda: torch.tensor([9])), Options()),
    "training": (
        lambda: tensors_of(40, biases=lambda: [torch.empty(600), torch.empty(600)]),
        Options(gradients="q,k,v,bias0,bias1"),
    ),
}
KERNELS = [
    *(forward.attend, forward.merge_splits, statistics.prepare),
    *(backward.grad_queries, backward.grad_keys, terms.grad_term),
]


@pytest.mark.sweep(always=lambda name: name != "training")
@pytest.mark.parametrize("name", CALLS)
def test_attention_launches_what_triton_would(name, device):
    make, options = CALLS[name]

    def both_ways(problem, stage, plan, tensors, *own):
        with launches_seen(KERNELS) as ours:
            launch.run(problem, stage, plan, tensors, *own)
        with launches_seen(KERNELS) as theirs:
            through_triton(plan(problem, tile_for(problem, stage), tensors, *own))
        assert ours == theirs != []

    for tensors in [make(), make()]:
        problem = problem_of(tensors, options, device.index)
        outputs = passes.forward(problem, tensors, both_ways)
        if problem.training:
            passes.backward(problem, tensors, outputs, outputs.out, None, both_ways)
    plans = direct._planned.cache_info()
    assert plans.hits == plans.misses


@triton.jit
def multiply(x, STEP: tl.constexpr):
    cells = x + tl.arange(0, 16)[:, None] * STEP + tl.arange(0, STEP)[None, :]
    block = tl.load(cells)
    tl.store(x, tl.sum(tl.dot(block, tl.trans(block))).to(tl.float16))


def plan_multiply(problem, tile, tensors):
    options = launch.options(problem, tile.warps, tile.stages, tile.registers)
    return [Launch(multiply, (1,), (tensors.q, tile.step), options)]


def launched_with(tile, device, monkeypatch):
    monkeypatch.setattr(launch, "tile_for", lambda problem, stage: tile)
    tensors = tensors_of(40)
    with launches_seen([multiply]) as seen:
        launch.run(problem_of(tensors, Options(), device.index), "prefill", plan_multiply, tensors)
    ((kernel, *_),) = seen
    return kernel.metadata


def test_a_tile_that_does_not_fit_gives_way(device, monkeypatch):
    set_chip(shared_memory=3000)
    assert 1500 < launched_with(Tile(16, 256, 4, 1), device, monkeypatch).shared <= 3000


def test_an_error_when_no_tile_fits(device, monkeypatch):
    set_chip(shared_memory=0)
    with pytest.raises(UnsupportedError, match="shared memory"):
        launched_with(Tile(16, 32, 4, 1), device, monkeypatch)


@pytest.mark.parametrize(("spilled", "limit"), [(0, 128), (8, 255)])
def test_a_limit_on_registers_gives_way_if_it_spills(spilled, limit, device, monkeypatch):
    set_chip(spilled_bytes=spilled)
    assert launched_with(Tile(16, 32, 4, 1, registers=128), device, monkeypatch).maxnreg == limit
