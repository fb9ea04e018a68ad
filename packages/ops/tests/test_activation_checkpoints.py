"""A recomputation goes the way that its forward went, whatever has been switched in between."""

import contextlib
import functools
import gc
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.distributed._composable import checkpoint as checkpoint_in_place
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import CheckpointPolicy, checkpoint

import attnfuse
from attnfuse_ops.calls.activation import registration, state
from attnfuse_ops.runtime import tally
from packages.ops.tests.activated import qkv, served_by
from packages.ops.tests.programs import CHECKPOINTS, FUSED_OPS, Recomputed, selectively

stock = contextlib.nullcontext


@contextlib.contextmanager
def active_under_math():
    with attnfuse.activate(), sdpa_kernel(SDPBackend.MATH):
        yield


@pytest.fixture(autouse=True)
def fresh():
    gc.collect(0)
    yield
    attnfuse.deactivate()


def layer(dropout=0.3):
    torch.manual_seed(0)
    return torch.nn.TransformerEncoderLayer(32, 4, 64, dropout, batch_first=True)


def started(function, wrap=None):
    """Runs forward, and returns what runs backward."""
    torch.manual_seed(1)
    x, upstream = torch.randn(2, 9, 32, requires_grad=True), torch.randn(2, 9, 32)
    out = function(x) if wrap is None else wrap(function, x)
    return lambda: (out.backward(upstream), x.grad)[1]


def gradient(function, wrap, forward, backward):
    with forward():
        finish = started(function, wrap)
    with backward():
        return finish()


def forward_calls(totals):
    return sum(x.calls for kind, x in totals.items() if kind.step == "forward")


def dispatchers_kernel():
    return repr(torch.library.get_kernel("aten::scaled_dot_product_attention", "CPU"))


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize("kind", ["reentrant", "not reentrant", "another library's"])
@pytest.mark.parametrize(
    ("forward", "backward"),
    [
        (attnfuse.activate, stock),
        (stock, attnfuse.activate),
        (active_under_math, attnfuse.activate),
        (attnfuse.activate, active_under_math),
    ],
)
def test_it_gives_the_very_bits_of_no_checkpoint(forward, backward, kind, dropout):
    expected = gradient(layer(dropout), None, forward, backward)
    assert torch.equal(gradient(layer(dropout), CHECKPOINTS[kind], forward, backward), expected)


@pytest.mark.parametrize("kind", ["reentrant", "not reentrant"])
def test_two_forwards_with_one_seed_each_keep_their_way(kind):
    ways = attnfuse.activate, stock
    expected = [gradient(layer(), None, way, stock) for way in ways]
    pending = []
    for way in ways:
        with way():
            pending.append(started(layer(), CHECKPOINTS[kind]))
    assert all(torch.equal(finish(), x) for finish, x in zip(pending, expected, strict=True))


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize("kind", ["reentrant", "not reentrant"])
@pytest.mark.parametrize("starts_on", [False, True])
def test_another_thread_switches_in_the_middle_of_forward(starts_on, kind, dropout):
    def run(wrap):
        switches = [attnfuse.deactivate if starts_on else attnfuse.activate]

        def two_layers(x):
            x = model(x)
            with ThreadPoolExecutor(1) as pool:
                pool.submit(switches.pop() if switches else int).result()
            return model(x)

        attnfuse.activate() if starts_on else attnfuse.deactivate()
        return started(two_layers, wrap)()

    model = layer(dropout)
    torch.testing.assert_close(run(CHECKPOINTS[kind]), run(None))


@pytest.mark.parametrize("kind", ["reentrant", "not reentrant"])
@pytest.mark.parametrize(
    ("forward", "backward"), [(attnfuse.activate, stock), (stock, attnfuse.activate)]
)
def test_so_does_compiled_code(forward, backward, kind):
    def attend(x):
        return sdpa(x, x, x, dropout_p=0.3)

    torch.compiler.reset()
    compiled = torch.compile(attend, backend="aot_eager")
    expected = gradient(compiled, None, forward, backward)
    assert torch.equal(gradient(compiled, CHECKPOINTS[kind], forward, backward), expected)


@pytest.mark.parametrize("kind", ["reentrant", "not reentrant"])
@pytest.mark.parametrize(
    ("forward", "backward"), [(attnfuse.activate, stock), (stock, attnfuse.activate)]
)
@pytest.mark.parametrize("compiles_again", [False, True])
def test_so_does_code_that_is_compiled_as_it_runs(compiles_again, forward, backward, kind):
    torch.compiler.reset()
    compiled = torch.compile(lambda x: sdpa(x, x, x, dropout_p=0.3), backend="aot_eager")
    with forward():
        finish = started(compiled, CHECKPOINTS[kind])
    if compiles_again:
        torch.compiler.reset()
    with backward():
        actual = finish()
    assert torch.equal(actual, gradient(compiled, None, forward, backward))


def test_so_does_a_call_that_only_forward_ran_compiled():
    torch.compiler.reset()
    compiled = torch.compile(lambda x: sdpa(x, x, x, dropout_p=0.3), backend="aot_eager")
    expected = gradient(compiled, None, attnfuse.activate, stock)
    eagerly = functools.partial(torch.compiler.set_stance, "force_eager")
    actual = gradient(compiled, CHECKPOINTS["reentrant"], attnfuse.activate, eagerly)
    torch.testing.assert_close(actual, expected)


def test_checkpoints_that_are_hooks_on_modules():
    expected = gradient(layer(), None, attnfuse.activate, stock)
    model = checkpoint_in_place(torch.nn.Sequential(checkpoint_in_place(layer())))
    assert torch.equal(gradient(model, None, attnfuse.activate, stock), expected)


def test_a_checkpoint_that_takes_no_notes_is_right_while_nothing_is_switched():
    class Attached(Recomputed):
        @staticmethod
        def forward(ctx, function, x):
            Recomputed.forward(ctx, lambda x: None, x)
            ctx.function, ctx.generator = function, (before, False)
            return out.clone()

    def attach(function, x):
        nonlocal before, out
        with torch.no_grad():
            before, out = torch.get_rng_state(), function(x)
        return Attached.apply(function, x)

    before = out = None
    with attnfuse.activate():
        assert torch.equal(started(layer(), attach)(), started(layer())())


@pytest.mark.parametrize("kind", ["reentrant", "not reentrant"])
def test_our_kernel_leaves_the_dispatcher_with_the_last_checkpoint(kind):
    gc.collect()
    torchs, inputs = dispatchers_kernel(), qkv(2, 3)
    expected = sdpa(*inputs)
    with attnfuse.activate():
        finish = started(layer(), CHECKPOINTS[kind])
    with served_by():
        assert torch.equal(sdpa(*inputs), expected)
    with served_by("cpu"):
        finish()
    del finish
    assert dispatchers_kernel() == torchs


def test_overlapping_blocks_are_counted():
    def other():
        with attnfuse.activate():
            entered.set()
            may_leave.wait()

    entered, may_leave, inputs = threading.Event(), threading.Event(), qkv(2, 3)
    (thread := threading.Thread(target=other)).start()
    entered.wait()
    with attnfuse.activate(), served_by("cpu"):
        may_leave.set()
        thread.join()
        sdpa(*inputs)
    with served_by():
        sdpa(*inputs)


def test_a_block_does_not_undo_a_later_activation():
    with attnfuse.activate():
        attnfuse.deactivate()
        attnfuse.activate()
    with served_by("cpu"):
        sdpa(*qkv(2, 3))


@pytest.mark.parametrize("has_company", [False, True])
def test_switching_leaks_nothing(has_company):
    def switch(times):
        for _ in range(times):
            with attnfuse.activate():
                pass
        return tracemalloc.get_traced_memory()[0]

    with ThreadPoolExecutor(1) as pool:
        if has_company:
            pool.submit(int).result()
        tracemalloc.start()
        try:
            before, after = switch(registration._MOST_RETIRED + 10), switch(5000)
        finally:
            tracemalloc.stop()
    assert after - before < 10 * 5000
    assert len(state.registration._retired) <= registration._MOST_RETIRED


def by_function(ctx, op, *args, **kwargs):
    is_named = "scaled_dot_product" in str(op) and args[0].dim() == 4
    return CheckpointPolicy.MUST_SAVE if is_named else CheckpointPolicy.PREFER_RECOMPUTE


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize(
    ("saving", "runs"),
    [
        (FUSED_OPS, 1),
        (by_function, 1),
        ([torch.ops.attnfuse.attention_forward.default], 1),
        ([], 2),
    ],
)
def test_a_policy_that_names_torchs_op_saves_ours(saving, runs, is_compiled):
    contexts = functools.partial(
        torch.utils.checkpoint.create_selective_checkpoint_contexts, saving
    )
    model = layer(0.0)

    def checkpointed(x):
        return checkpoint(model, x, use_reentrant=False, context_fn=contexts)

    torch.compiler.reset()
    function = torch.compile(checkpointed, backend="aot_eager") if is_compiled else checkpointed
    expected, totals = started(model)(), tally.start()
    try:
        actual = gradient(function, None, attnfuse.activate, stock)
    finally:
        tally.stop(totals)
    assert {kind.backend for kind in totals} == {"cpu"} and forward_calls(totals) == runs
    torch.testing.assert_close(actual, expected)


def test_a_policy_that_saves_random_numbers_moves_the_generator_less():
    def saves_draws(ctx, op, *args, **kwargs):
        return torch.Tag.nondeterministic_seeded in op.tags

    def with_a_teacher(x):
        noisy = x * torch.rand_like(x)
        with torch.no_grad():
            target = sdpa(x, x, x, dropout_p=0.3)
        return sdpa(noisy, x, x, dropout_p=0.3) * target

    wrap = functools.partial(selectively, saving=saves_draws)
    expected = gradient(with_a_teacher, None, attnfuse.activate, stock)
    assert torch.equal(gradient(with_a_teacher, wrap, attnfuse.activate, stock), expected)


def test_a_policy_saves_nothing_where_torch_would_not_fuse():
    """Whatever it saves allows only one backward."""
    with attnfuse.activate():
        out = selectively(
            lambda *x: sdpa(*x, dropout_p=0.3), *(inputs := qkv(2, 3)), saving=FUSED_OPS
        )
    first, second = (torch.autograd.grad(out.sum(), inputs, retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second)
