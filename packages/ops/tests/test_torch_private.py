"""Each private name of torch still does what we use it for."""

import contextlib
import sys
import types

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from attnfuse_ops import attention_forward, torch_private
from attnfuse_ops.masks import torch_private as for_tracing
from attnfuse_ops.runtime import memo
from packages.ops.tests.marks import needs_jit_trace

X = torch.ones(2)


def noting(seen):
    def function(x):
        seen.append(memo.is_watched())
        return x.sum()

    return function


def within(context):
    def run(function):
        with context():
            function(X)

    return run


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize(
    ("run", "is_watched"),
    [
        (within(contextlib.nullcontext), False),
        (within(torch.inference_mode), False),
        (within(lambda: torch.autocast("cpu")), False),
        (within(TorchFunctionMode), True),
        (within(lambda: FlopCounterMode(display=False)), True),
        (within(torch.profiler.profile), True),
        (within(forward_ad.dual_level), True),
        (lambda f: torch.vmap(f)(X), True),
        (lambda f: torch.func.grad(f)(X), True),
        (lambda f: torch.func.functionalize(f)(X), True),
        pytest.param(
            lambda f: torch.jit.trace(f, X, check_trace=False), True, marks=needs_jit_trace
        ),
    ],
)
def test_is_watched(run, is_watched):
    with contextlib.suppress(NotImplementedError):  # The bare mode has no handler for `sum`.
        run(noting(seen := []))
    assert seen == [is_watched]


def test_forward_mode_and_profiling():
    assert not torch_private.is_in_forward_mode()
    assert not torch_private.is_profiling()
    with forward_ad.dual_level(), torch.profiler.profile():
        assert torch_private.is_in_forward_mode()
        assert torch_private.is_profiling()


def test_forward_mode_that_a_graph_turned_on():
    level = torch._C._enter_dual_level()
    try:
        assert not torch_private.is_in_forward_mode()
        with torch_private.forward_mode_announced():
            assert torch_private.is_in_forward_mode() and torch_private.is_tracing_forward_mode()
            assert forward_ad.unpack_dual(forward_ad.make_dual(X, 2 * X)).tangent.sum() == 4
        assert not torch_private.is_in_forward_mode()
    finally:
        torch._C._exit_dual_level(level=level)


def test_autograd_in_a_kernel_is_hidden_from_the_caller():
    saved = []
    with (
        torch.inference_mode(),
        torch.autocast("cpu"),
        torch_private.below_autograd(),
        torch.autograd.graph.saved_tensors_hooks(saved.append, saved.append),
        torch_private.autograd_in_a_kernel(),
    ):
        x = torch.ones(1, 1, requires_grad=True)
        assert (x @ x).dtype == torch.float32
        assert torch.autograd.grad(x @ x, x)[0] == 2
    assert not saved


def test_only_a_view_is_copied():
    assert torch_private.unaliased(X) is X
    assert torch_private.unaliased(X[:]).data_ptr() != X.data_ptr()


def test_samples_of_the_older_vmap():
    def check(grad):
        level = torch_private.legacy_level(grad)
        samples = torch_private.legacy_samples(grad, level, 1)
        assert (level, torch_private.legacy_level(samples), samples.shape) == (1, 0, (3, 2))
        return torch_private.legacy_batched(2 * samples, level)

    y = (x := X.clone().requires_grad_()).clone()
    y.register_hook(check)
    assert torch.autograd.grad(y, x, torch.ones(3, 2), is_grads_batched=True)[0].sum() == 12


def test_below_autograd_records_nothing():
    with torch_private.below_autograd():
        assert X.clone().requires_grad_().sin().grad_fn is None


def test_a_single_level_function_leaves_outer_levels_to_torch():
    class Twice(torch_private.SingleLevelFunction):
        @staticmethod
        def forward(ctx, x):
            with torch_private.for_outer_levels(), torch_private.below_autograd():
                return 2 * x

        @staticmethod
        def backward(ctx, grad):
            return 2 * grad

    def squared(x):
        with torch_private.allow_single_level_functions():
            return Twice.apply(x) ** 2

    assert torch.func.grad(torch.func.grad(squared))(torch.tensor(3.0)) == 8


def test_what_dynamo_is_told():
    calls = []

    @torch_private.run_while_tracing
    def constant():
        calls.append(None)
        return 3

    compiled = torch.compile(lambda x: x * constant(), fullgraph=True, backend="eager")
    assert [compiled(X).sum() for _ in range(3)] == [6] * 3
    assert len(calls) == 1
    hidden = torch_private.not_traced(lambda: torch.compiler.is_dynamo_compiling())
    assert torch.compile(lambda x: x + hidden(), backend="eager")(X).sum() == 2
    torch_private.mark_static_address(x := X.clone())
    assert torch._dynamo.utils.get_static_address_type(x) == "unguarded"


def test_trees_buffers_and_schemas():
    module = torch.nn.BatchNorm1d(2)
    assert torch_private.buffers_of(module)["running_var"] is module.running_var
    assert torch_private.tree_leaves(torch_private.tree_map(abs, {"a": [-1, (-2,)]})) == [1, 2]
    assert torch_private.argument_names(attention_forward)[:4] == ["q", "k", "v", "biases"]


def test_a_modules_buffers_can_be_swapped_in_its_state_and_spared_a_cast():
    class Negating(torch_private.ConvertingModule):
        def _converter(self, convert):
            return lambda x: -convert(x)

    module = Negating()
    module.register_buffer("x", torch.ones(()))
    assert (module.half().x.dtype, module.x) == (torch.float16, -1)
    module.__setstate__(
        torch_private.state_with_buffers(module.__getstate__(), {"x": torch.tensor(5)})
    )
    assert module.x == 5


def twice(x):
    return 2 * x + 1


def test_generated_code_calls_an_ops_namesake(monkeypatch):
    custom = torch.library.custom_op(
        "attnfuse_test::twice", lambda x: 2 * x, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    custom.register_fake(torch.empty_like)
    monkeypatch.setitem(sys.modules, "namesakes", types.SimpleNamespace(twice=twice))
    op = torch.ops.attnfuse_test.twice.default
    torch_private.replace_in_generated_code(op, "namesakes")
    assert torch_private.INDUCTORS_CUSTOM_CALLS in sys.modules
    assert op(X).tolist() == [2, 2]
    assert torch.compile(lambda x: op(x), fullgraph=True)(X).tolist() == [3, 3]


def test_groups_and_traced_collectives():
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        world = torch.distributed.group.WORLD
        assert torch_private.group_named(world.group_name) is world
    finally:
        torch.distributed.destroy_process_group()
    seen = [torch_private.is_tracing_collectives()]
    torch.fx.experimental.proxy_tensor.make_fx(
        lambda x: seen.append(torch_private.is_tracing_collectives())
    )(X)
    assert seen == [False, True]


def test_a_tensor_of_any_length_compiles_once():
    graphs = []
    doubled = torch.compile(lambda x: 2 * x, backend=lambda graph, _: graphs.append(graph) or graph)
    for length in (5, 9):
        x = torch.ones(length)
        torch_private.expect_any_length(x)
        assert doubled(x).sum() == 2 * length
    assert len(graphs) == 1


def test_nothing_sees_unwatched_ops_or_the_making_of_a_hollow_tensor():
    class Hollow(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *_: NotImplemented)

    def function(x):
        with for_tracing.unwatched():
            assert type(torch.ones(()) + 1) is torch.Tensor
        hollow = for_tracing.hollow_tensor(Hollow, (3,), dtype=torch.int8, device="cpu")
        assert (hollow.shape, hollow.dtype, hollow.is_cpu) == ((3,), torch.int8, True)
        return x

    graph = make_fx(function, tracing_mode="fake")(X).graph
    assert [node.op for node in graph.nodes] == ["placeholder", "output"]


def test_dynamo_dispatches_everything_for_the_subclass_that_asks():
    class Counting(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return 1

    def function(x):
        for_tracing.have_dynamo_dispatch_everything(Counting)
        y = x.as_subclass(Counting)
        return abs(-x) * (abs(y) + torch.relu_(y) + (+y))

    assert torch.equal(torch.compile(function, fullgraph=True, backend="eager")(X), 3 * X)


def test_the_default_store_keeps_the_first_value():
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        assert [torch_private.default_store().compare_set("key", "", x) for x in "ab"] == [b"a"] * 2
    finally:
        torch.distributed.destroy_process_group()
