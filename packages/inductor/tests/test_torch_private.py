import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.nn import functional

from attnfuse_inductor import torch_private as private

aten = torch.ops.aten


def dynamo_graph(function, *inputs, **options):
    graphs = []
    torch.compiler.reset()
    backend = lambda graph, _: graphs.append(graph) or graph  # noqa: E731
    torch.compile(function, backend=backend, fullgraph=True, **options)(*inputs)
    return graphs[0].graph


def names_in(graph):
    targets = [node.target for node in graph.nodes if node.op == "call_function"]
    return [getattr(target, "overloadpacket", target).__name__ for target in targets]


def traced_input(x, **options):
    nodes = dynamo_graph(lambda x: x + 1, x, **options).find_nodes(op="placeholder")
    values = [node.meta["example_value"] for node in nodes]
    return next(value for value in values if isinstance(value, torch.Tensor))


def test_importing_the_package_loads_no_compiler():
    heavy = "{'sympy', 'torch._dynamo', 'torch._inductor'}"
    check = f"import sys, attnfuse_inductor; assert not {heavy} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_a_plain_tensor_is_traced_as_exactly_a_fake_tensor():
    assert type(traced_input(torch.ones(3))) is private.FakeTensor


def test_the_python_dispatcher_keeps_sizes_symbolic():
    x = traced_input(torch.ones(3, 5), dynamic=True)
    with x.fake_mode, private.enable_python_dispatcher():
        product = aten.matmul.default(x[None], x.mT)
    assert [size.node.expr for size in product.shape[1:]] == [x.shape[0].node.expr] * 2
    assert not x.shape[0].node.expr.is_number


def test_size_functions_rebuild_torchs_expressions():
    sizes = ShapeEnv()
    a, b = sizes.create_unbacked_symint(), sizes.create_unbacked_symint()
    expressions = [(a // b), (a % b), (abs(a) % abs(b)), torch.sym_max(a, b), torch.sym_min(a, b)]
    values = {a.node.expr: 17, b.node.expr: 5}
    rebuilt = [
        private.SIZE_FUNCTIONS[type(x.node.expr)](*(int(y.subs(values)) for y in x.node.expr.args))
        for x in expressions
    ]
    assert rebuilt == [3, 2, 2, 17, 5]
    assert (a // b).node.expr == private.FloorDiv(a.node.expr, b.node.expr)


def test_ops_say_whose_they_are_and_whether_they_write():
    assert isinstance(aten.add, private.OpOverloadPacket)
    assert isinstance(aten.add.Tensor, private.OpOverload)
    assert private.is_aten(aten.add) and not private.is_aten(torch.ops.prims.add)
    overloads = aten.add.Tensor, aten.add_.Tensor, aten.add.out
    assert [private.is_mutable(op) for op in overloads] == [False, True, True]


def test_to_copy_casts_and_never_aliases():
    x = torch.ones(2)
    assert private.to_copy(x, dtype=torch.float16).dtype == torch.float16
    assert private.to_copy(x, dtype=x.dtype).data_ptr() != x.data_ptr()


def test_public_functions_come_from_the_listed_modules():
    functions = [functional.linear, torch.linalg.matmul, torch.special.softmax, torch.Tensor.split]
    owners = {function.__module__ for function in functions}
    assert owners | {torch.Tensor.add.__objclass__.__module__} == set(private.MODULES)


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("_softmax", lambda x: x.softmax(-1)),
        ("_safe_softmax", lambda x: functional.scaled_dot_product_attention(x, x, x, None, 0.5)),
        ("_to_copy", lambda x: x.double()),
        ("_unsafe_view", lambda x: x.mT.reshape(-1)),
    ],
)
def test_public_ops_decompose_into_the_spellings(name, function):
    assert name in private.SPELLINGS
    assert name in names_in(make_fx(function)(torch.ones(1, 1, 2, 3)).graph)


@torch.no_grad()
def test_torchs_modules_hide_attention_in_one_call():
    x = torch.ones(1, 3, 8)
    attention = nn.MultiheadAttention(8, 2, batch_first=True).eval()
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()
    with torch.profiler.profile() as profile:
        attention(x, x, x), layer(x)
    outermost = {event.name for event in profile.events() if event.cpu_parent is None}
    assert {f"aten::{name}" for name in private.ATTENTION_IN_CPP} <= outermost


def test_export_checks_the_input_of_a_cast():
    class Cast(nn.Module):
        def forward(self, x):
            return x.to(torch.float16)

    assert private.ASSERT_METADATA in names_in(torch.export.export(Cast(), (torch.ones(2),)).graph)


def within(context):
    def function(x):
        with context():
            return torch.sin(x)

    return function


@pytest.mark.parametrize(
    ("function", "start", "end"),
    [
        (within(torch.no_grad), private.SET_GRAD_ENABLED, private.SET_GRAD_ENABLED),
        (within(torch.inference_mode), private.ENTER_INFERENCE_MODE, private.EXIT_INFERENCE_MODE),
        (within(lambda: torch.autocast("cpu")), private.ENTER_AUTOCAST, private.EXIT_AUTOCAST),
        (within(forward_ad.dual_level), private.ENTER_TRANSFORM, private.EXIT_TRANSFORM),
        (lambda x: torch.vmap(torch.sin)(x), private.ENTER_TRANSFORM, private.EXIT_TRANSFORM),
    ],
)
def test_dynamo_marks_both_ends_of_a_context(function, start, end):
    names = names_in(dynamo_graph(function, torch.ones(2)))
    inside = names.index("sin")
    assert any(name.endswith(start) for name in names[:inside])
    assert any(name.endswith(end) for name in names[inside:])


def test_an_erased_node_knows_it():
    graph = torch.fx.Graph()
    kept, erased = graph.placeholder("kept"), graph.placeholder("erased")
    graph.erase_node(erased)
    assert private.is_erased(erased) and not private.is_erased(kept)


def test_inductor_compiles_under_a_mode_or_options():
    assert private.inductor("max-autotune", None).config["max_autotune"]
    seen = []
    backend = private.inductor(None, {"post_grad_custom_post_pass": seen.append})
    x = torch.randn(2, 3)
    compiled = torch.compile(lambda x: x @ x.mT, backend=lambda *graph: backend(*graph))
    assert torch.allclose(compiled(x), x @ x.mT) and len(seen) == 1


def test_only_the_forgotten_function_compiles_again():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    functions = [lambda x: x + 1, lambda x: x + 2]
    for _ in range(2):
        for function in functions:
            torch.compile(function, backend=backend)(torch.ones(1))
        private.forget_compiled(functions[0])
    assert len(graphs) == 3


def test_arguments_go_by_their_schemas_names():
    graph = make_fx(lambda x: x.tril(0))(torch.ones(2, 2)).graph
    x, call, _ = graph.nodes
    assert private.arguments_of(call) == {"self": x, "diagonal": 0}
    assert private.arguments_of(call, with_defaults=False) == {"self": x}


def test_guards_hold_a_branch_on_a_size_and_its_line():
    class Branching(nn.Module):
        def forward(self, x):
            return x if x.shape[0] % 3 else -x

    program = torch.export.export(
        Branching(), (torch.ones(4),), dynamic_shapes=[{0: torch.export.Dim.AUTO}]
    )
    admits, guards = private.guards_on([next(iter(program.graph.nodes)).meta["val"]])
    assert [admits([size]) for size in (1, 5, 6)] == [False, True, False]
    assert any("test_torch_private.py" in line for line in guards.values())


def test_a_size_that_depends_on_data_is_told_apart():
    assert private.depends_on_data(ShapeEnv().create_unbacked_symint().node.expr)


def test_torchs_transformers_can_be_traced_with_a_mask():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 1).eval()
    with torch.no_grad(), private.transformers_in_python():
        program = torch.export.export(model, (torch.ones(1, 3, 4), torch.zeros(3, 3)))
    assert "scaled_dot_product_attention" in str(program.graph)
    assert torch.backends.mha.get_fastpath_enabled()


def test_a_write_removes_the_copy_on_write_mark_and_moves_nothing():
    x = torch.ones(4, 4)
    address, versions = x.data_ptr(), private.versions_of([x])
    private.mark_copy_on_write(x)
    functional.linear(torch.ones(4), x)
    assert private.is_copy_on_write(x)
    x.data[0] += 1
    assert not private.is_copy_on_write(x) and private.versions_of([x]) == versions
    assert x.data_ptr() == address
    assert private.versions_of([x.add_(1)]) != versions


def test_autocast_can_be_turned_off_everywhere():
    with torch.autocast("cpu"), private.no_autocast():
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.float32


def test_hooks_that_run_in_forward_are_not_idle():
    module = nn.ReLU()
    module.register_forward_hook(print), module.register_forward_pre_hook(print)
    active = [x for name, x in vars(module).items() if name not in private.IDLE_IN_FORWARD]
    assert sum(isinstance(x, dict) and print in x.values() for x in active) == 2


def test_disabled_code_can_call_its_callers_compiler():
    graphs = []
    inner = torch.compiler.disable(
        lambda compiler, x: private.call_under(compiler, lambda y: y + 1, [x])
    )
    outer = torch.compiler.disable(lambda x: inner(private.current_compiler(), x), recursive=False)
    compiled = torch.compile(
        lambda x: outer(x), backend=lambda graph, _: graphs.append(graph) or graph
    )
    assert outer(torch.ones(())) == 2 and not graphs
    assert compiled(torch.ones(())) == 2 and len(graphs) == 1
