"""Stock `torch.compile` and `torch.export`, while attnfuse is active and around that."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa

import attnfuse_ops
from attnfuse_ops.calls.activation import torch_private
from packages.ops.tests.activated import qkv, results, served_by

pytestmark = pytest.mark.filterwarnings("error::attnfuse_core.FallbackWarning")


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()
    counters.clear()


def attend(q, k, v):
    return sdpa(q, k, v, is_causal=True).transpose(1, 2).view(q.shape[0], q.shape[2], -1)


def test_compiled_code_follows_the_switch_and_is_kept_for_both_sides():
    """It comes first, so that its first graph is older than any activation."""
    backend, inputs = CompileCounterWithBackend("aot_eager"), qkv(2, 3)
    compiled, expected = torch.compile(attend, backend=backend), results(attend, *inputs)
    compiled(*inputs)
    for _ in range(3):
        with attnfuse_ops.activate(), served_by("cpu"):
            torch.testing.assert_close(results(compiled, *inputs), expected)
        with served_by():
            torch.testing.assert_close(results(compiled, *inputs), expected)
    assert backend.frame_count <= 3


def test_caches_on_disk_tell_the_two_apart_in_every_thread():
    def run_afresh():
        torch.compiler.reset()
        with ThreadPoolExecutor(1) as pool:
            actual = pool.submit(torch.compile(attend), *inputs).result()
        torch.testing.assert_close(actual, expected)

    inputs = [x.detach() for x in qkv(2, 3)]
    expected = attend(*inputs)
    for _ in range(2):
        with served_by():
            run_afresh()
        with attnfuse_ops.activate(), served_by("cpu"):
            run_afresh()
    assert counters["aot_autograd"]["autograd_cache_hit"] == 2


@pytest.mark.sweep(each=[], always=lambda trains, is_by_hand: not (trains or is_by_hand))
@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("is_by_hand", [False, True])
def test_inductor(trains, is_by_hand):
    """It also makes a call of SDPA out of some attention that is written by hand."""

    def by_hand(q, k, v):
        return (q @ k.transpose(-2, -1)).div(3.0).softmax(dim=-1) @ v

    function = by_hand if is_by_hand else attend
    inputs = torch.randn(3, 2, 4, 16, 32) if is_by_hand else qkv(2, 3)
    inputs = [x.detach().requires_grad_(trains) for x in inputs]
    run = results if trains else lambda function, *inputs: function(*inputs)
    expected = run(function, *inputs)
    with attnfuse_ops.activate(), served_by("cpu"):
        torch.testing.assert_close(run(torch.compile(function), *inputs), expected)


@pytest.mark.sweep(each=[], always=lambda is_drop_in: not is_drop_in)
@pytest.mark.parametrize("is_drop_in", [False, True])
def test_inductor_keeps_the_copies_that_backward_needs(is_drop_in):
    def trained(attend, compile):
        def twice(q, x):
            return attend(q, x * 2, x * 3, bias, 1e-12) + attend(x, x, x, mask)

        out = compile(twice)(q := x * 1, x)
        return torch.autograd.grad(q.add_(out).square().sum(), x)

    x = torch.randn(2, 2, 4, 8, requires_grad=True)
    with torch.inference_mode():
        mask = (bias := torch.randn(4, 4)) > -1
    expected = trained(sdpa, lambda function: function)
    with attnfuse_ops.activate(), served_by("cpu"):
        attend = attnfuse_ops.scaled_dot_product_attention if is_drop_in else sdpa
        torch.testing.assert_close(trained(attend, torch.compile), expected, atol=1e-4, rtol=1e-4)


def test_the_users_own_cache_tag_is_kept():
    with torch.compiler.config.patch(cache_key_tag="mine"):
        with attnfuse_ops.activate():
            assert torch.compiler.config.cache_key_tag == "mine+attnfuse"
        assert torch.compiler.config.cache_key_tag == "mine"


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_graph_serves_every_length(mode):
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for length in (9, 70, 300):
        inputs = [torch.randn(2, length, 3, 8).transpose(1, 2).requires_grad_() for _ in "qkv"]
        with mode():
            expected = attend(*inputs)
            with attnfuse_ops.activate(), served_by("cpu"):
                torch.testing.assert_close(compiled(*inputs), expected)


def under_math(q, k, v):
    with sdpa_kernel(SDPBackend.MATH):
        return sdpa(q, k, v)


@pytest.mark.parametrize(
    ("function", "dtype"), [(attend, torch.float64), (under_math, torch.float32)]
)
def test_what_goes_on_to_torch_is_noted_as_it_compiles(function, dtype):
    inputs = qkv(2, 3, dtype=dtype)
    expected = results(function, *inputs)
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    with attnfuse_ops.activate(), served_by("torch"):
        torch.testing.assert_close(results(compiled, *inputs), expected)


def test_dynamo_stays_out_of_the_kernel():
    untraced = torch.compiler.disable(attend, recursive=False)
    backend, inputs = CompileCounterWithBackend("eager"), qkv(2, 3)
    with attnfuse_ops.activate(), served_by("cpu"):
        torch.compile(lambda *x: untraced(*x), backend=backend)(*inputs)
    assert backend.frame_count == 0


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_keeps_torchs_op(strict):
    model = torch.nn.Module()
    model.forward = attend
    inputs = tuple(qkv(2, 3))
    with attnfuse_ops.activate():
        program = torch.export.export(model, inputs, strict=strict).run_decompositions({})
        with served_by("cpu"):
            out = program.module()(*inputs)
    assert "attnfuse" not in program.graph_module.code
    with served_by():
        torch.testing.assert_close(program.module()(*inputs), out)


def test_so_does_one_that_is_decomposed_or_traced_by_hand():
    model = torch.nn.Module()
    model.forward = attend
    inputs = tuple(qkv(2, 3))
    with attnfuse_ops.activate():
        graphs = [torch.export.export(model, inputs).run_decompositions().graph_module]
        graphs += [make_fx(attend, tracing_mode=mode)(*inputs) for mode in ("real", "fake")]
    assert not any("attnfuse" in graph.code for graph in graphs)


def test_an_aotinductor_package_runs_without_attnfuse(tmp_path):
    model = torch.nn.Module()
    model.forward = attend
    inputs = tuple(x.detach() for x in qkv(2, 3))
    expected, package = attend(*inputs), str(tmp_path / "model.pt2")
    with attnfuse_ops.activate():
        program = torch.export.export(model, inputs)
        torch._inductor.aoti_compile_and_package(program, package_path=package)
        torch.testing.assert_close(torch._inductor.aoti_load_package(package)(*inputs), expected)
    torch.save((inputs, expected), tmp_path / "call.pt")
    script = (
        "import sys, torch, torch._inductor.codecache\n"
        "inputs, expected = torch.load('call.pt')\n"
        "actual = torch._inductor.aoti_load_package('model.pt2')(*inputs)\n"
        "torch.testing.assert_close(actual, expected)\n"
        "assert not any(name.startswith('attnfuse') for name in sys.modules)"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)


def test_a_size_that_depends_on_data():
    def selected(q, k, v, keep):
        return sdpa(q, k[:, :, keep], v[:, :, keep])

    inputs = *qkv(2, 3), torch.arange(7) % 2 == 0
    expected = selected(*inputs)
    with attnfuse_ops.activate(), served_by("cpu"):
        actual = torch.compile(selected, fullgraph=True, backend="aot_eager")(*inputs)
    torch.testing.assert_close(actual, expected)


def test_the_private_names_tell_tensors_and_kernels_apart():
    x = torch.ones(1, 1, 2, 8)
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(2)
    assert torch_private.is_traced(fake) and not torch_private.is_traced(x)
    assert not any(map(torch_private.has_own_dispatch, (fake, x, torch.nn.Parameter(x))))
