"""torch's SDPA while attnfuse is active, against the same call while it is not."""

import sys
import threading
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn import attention as registry
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import attnfuse
from attnfuse_core import Outputs, Priority, Support
from attnfuse_ops.runtime import backends, plans
from packages.ops.tests.activated import qkv, results, second_derivatives, served_by

pytestmark = pytest.mark.filterwarnings("error::attnfuse.FallbackWarning")

(OP,) = (op for op in op_db if op.name == "nn.functional.scaled_dot_product_attention")


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    yield
    attnfuse.deactivate()


def before_and_after(function, backend, reason=""):
    torch.manual_seed(0)
    before = function()
    torch.manual_seed(0)
    with attnfuse.activate(), served_by(backend, reason=reason):
        return before, function()


def test_switching():
    inputs = qkv(2, 3)
    assert "attnfuse" in registry.list_flash_attention_impls()
    with served_by():
        sdpa(*inputs)
    with warnings.catch_warnings(action="error"):
        attnfuse.activate()
    with attnfuse.activate():
        assert registry.current_flash_attention_impl() == "attnfuse"
    with served_by("cpu"):  # The inner block did not activate it, so it has not undone that.
        sdpa(*inputs)
    attnfuse.deactivate()
    attnfuse.deactivate()
    with pytest.raises(KeyError), attnfuse.activate():
        raise KeyError
    with served_by():
        sdpa(*inputs)
    registry.activate_flash_attention_impl("attnfuse")
    with served_by("cpu"):
        sdpa(*inputs)
    registry.restore_flash_attention_impl()
    with served_by():
        sdpa(*inputs)


def test_another_implementation_comes_back():
    handle = types.SimpleNamespace(remove=lambda: None)
    registry.register_flash_attention_impl("other", register_fn=lambda: handle)
    registry.activate_flash_attention_impl("other")
    with attnfuse.activate():
        assert registry.current_flash_attention_impl() == "attnfuse"
    assert registry.current_flash_attention_impl() == "other"
    attnfuse.deactivate()
    assert registry.current_flash_attention_impl() == "other"
    registry.restore_flash_attention_impl()


@pytest.mark.parametrize("key", ["CPU", "AutogradCPU", "CUDA", "AutogradCUDA"])
def test_the_dispatcher_has_our_kernel_for(key):
    def kernel():
        return repr(torch.library.get_kernel("aten::scaled_dot_product_attention", key))

    stock = kernel()
    with attnfuse.activate():
        assert kernel() != stock
    assert kernel() == stock


def test_the_profiler_shows_our_op():
    with attnfuse.activate(), torch.profiler.profile() as profile:
        results(sdpa, *qkv(2, 3))
    names = {event.name for event in profile.events()}
    assert {"attnfuse::attention_forward", "attnfuse::attention_backward"} <= names
    assert not any(name.startswith("aten::_scaled_dot_product") for name in names)


def test_a_dispatch_mode_sees_our_op_even_in_a_call_that_repeats():
    inputs = [x.detach() for x in qkv(2, 3)]
    with attnfuse.activate():
        sdpa(*inputs)
        with FlopCounterMode(display=False) as counter:
            sdpa(*inputs)
    assert [*map(str, counter.get_flop_counts()["Global"])] == ["attnfuse.attention_forward"]


@pytest.mark.parametrize("dtype", sorted(OP.supported_dtypes("cpu"), key=str), ids=str)
def test_torchs_own_samples(dtype):
    """By the accuracy rule, against torch in float64. Dropout's values are the drop-in's."""

    def widened(x):
        return x.detach().double().requires_grad_() if isinstance(x, torch.Tensor) else x

    def seeded(function, args, kwargs):
        torch.manual_seed(3)
        return results(function, *args, **kwargs)

    for sample in OP.sample_inputs("cpu", dtype, requires_grad=True):
        args, kwargs = (sample.input, *sample.args), sample.kwargs
        stock = seeded(sdpa, args, kwargs)
        with attnfuse.activate(), served_by("torch" if dtype == torch.float64 else "cpu"):
            actual = seeded(sdpa, args, kwargs)
        assert actual[0].stride() == stock[0].stride(), sample.summary()
        if dtype == torch.float64 or kwargs["dropout_p"]:
            drop_in = attnfuse.scaled_dot_product_attention
            expected = stock if dtype == torch.float64 else seeded(drop_in, args, kwargs)
            torch.testing.assert_close(actual, expected, rtol=0, atol=0)
            continue
        exact = seeded(sdpa, map(widened, args), {name: widened(x) for name, x in kwargs.items()})
        for a, s, e in zip(actual, stock, exact, strict=True):
            allowed = 2 * (s - e).abs().max() + 3 * torch.finfo(dtype).eps * e.abs().max()
            assert a.dtype == s.dtype and (a - e).abs().max() <= allowed, sample.summary()


@pytest.mark.parametrize(
    "changes",
    [
        {"query": torch.ones(8)},
        {"key": torch.ones(2, 4, 7, 8).half()},
        {"key": torch.ones(2, 4, 7, 9)},
        {"key": torch.ones(2, 2, 7, 8), "value": torch.ones(2, 2, 7, 8)},
        {"key": torch.ones(2, 3, 7, 8), "value": torch.ones(2, 3, 7, 8), "enable_gqa": True},
        {"attn_mask": torch.ones(5, 7), "is_causal": True, "dropout_p": 0.1},
        {"attn_mask": torch.ones(5, 7).long()},
        {"attn_mask": torch.ones(5, 6)},
        {"attn_mask": torch.ones(7)},
        {"dropout_p": 1.5},
    ],
)
def test_errors_are_torchs_own(changes):
    call = dict(zip(("query", "key", "value"), qkv(2, 4), strict=True)) | changes
    with pytest.raises((RuntimeError, IndexError)) as stock:
        sdpa(**call)
    with attnfuse.activate(), pytest.raises(stock.type) as activated:
        sdpa(**call)
    assert str(activated.value) == str(stock.value)


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, torch.enable_grad, lambda: torch.device("cpu")]
)
def test_a_call_is_not_mistaken_for_one_that_came_before(mode):
    q, k, v = qkv(2, 4)
    mask, calls = torch.randn(5, 7), []
    for query in (q, q.contiguous(), q.detach(), q[:, :, :3], q[:1]):
        calls += [(query, k, v, {}), (query, k.detach(), v.detach().mT.contiguous().mT, {})]
    for options in ({"is_causal": True}, {"scale": 0.1}, {"scale": 0.2}, {"dropout_p": 1.0}):
        calls.append((q, k, v, options))
    for term in (mask, -mask, mask > 0, mask.clone().requires_grad_(), causal_lower_right(5, 7)):
        calls.append((q, k, v, {"attn_mask": term}))
    calls += [(q[0], k[0], v[0], {}), (q, k[:, :2], v[:, :2], {"enable_gqa": True})]

    def twice_each():
        with mode():
            return [sdpa(*inputs, **options) for *inputs, options in calls * 2]

    before, after = before_and_after(twice_each, "cpu")
    torch.testing.assert_close(after, before, check_stride=True)
    assert [x.requires_grad for x in after] == [x.requires_grad for x in before]


def test_autocast():
    def attend():
        with torch.autocast("cpu"):
            return results(sdpa, *inputs, mask)

    inputs, mask = qkv(2, 3), torch.randn(5, 7)
    before, after = before_and_after(attend, "cpu")
    assert [x.dtype for x in after] == [x.dtype for x in before]
    expected = results(
        attnfuse.scaled_dot_product_attention, *(x.bfloat16() for x in (*inputs, mask))
    )
    assert torch.equal(after[0], expected[0])


def under_math():
    with sdpa_kernel(SDPBackend.MATH):
        return second_derivatives(*qkv(2, 3))


def strided_nested():
    x = torch.nested.nested_tensor([torch.randn(2, 3, 8), torch.randn(2, 5, 8)])
    return sdpa(x, x, x).unbind()


@pytest.mark.filterwarnings("ignore:.*(nested tensors|torch.jit.script)")
@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (under_math, "sdpa_kernel"),
        (lambda: results(sdpa, *qkv(2, 3, dtype=torch.float64)), "does not support torch.float64"),
        (lambda: results(sdpa, *qkv(2, 3, dim=600), dropout_p=0.3), "head dim 600"),
        (lambda: sdpa(*qkv(2, 3), scale=float("inf")).isnan(), "scale must be finite"),
        (lambda: sdpa(*qkv(0, 3)), "nothing to compute"),
        (lambda: sdpa(*(x.to("meta") for x in qkv(2, 3))).shape, "no kernel for meta"),
        (lambda: sdpa(*(TwoTensor(x, -x) for x in qkv(2, 3))).b, "TwoTensor"),
        (strided_nested, "nested"),
    ],
)
def test_what_goes_on_to_torch_gives_its_very_bits(call, reason):
    torch.testing.assert_close(*before_and_after(call, "torch", reason), rtol=0, atol=0)


def test_going_on_to_torch_does_not_use_up_our_own_warning():
    plans.forget()
    inputs = qkv(2, 3, dtype=torch.float64)
    bias = torch.randn(5, 7, dtype=torch.float64, requires_grad=True)
    with attnfuse.activate():
        sdpa(*inputs, bias)
    with pytest.warns(attnfuse.FallbackWarning):
        attnfuse.scaled_dot_product_attention(*inputs, bias)


def test_the_output_may_be_written_where_torch_chooses_its_math():
    inputs = qkv(2, 2, 3)
    call = lambda: results(lambda *x: sdpa(*x).relu_(), *inputs)  # noqa: E731
    torch.testing.assert_close(*before_and_after(call, "cpu"))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_drops_the_same_elements_again(reentrant):
    def gradients(attend):
        torch.manual_seed(0)
        attend(*(inputs := qkv(2, 3)), None, 0.3).sum().backward()
        return [x.grad for x in inputs]

    with attnfuse.activate(), served_by("cpu"):
        again = gradients(lambda *x: checkpoint(sdpa, *x, use_reentrant=reentrant))
        torch.testing.assert_close(again, gradients(sdpa), rtol=0, atol=0)


def test_vmap_and_torchscript_still_work():
    def attend(q, k, v):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v)

    inputs = qkv(2, 3)
    expected = attend(*inputs)
    with attnfuse.activate(), warnings.catch_warnings(action="ignore"):
        torch.testing.assert_close(torch.vmap(attend)(*inputs), expected)
        traced = torch.jit.trace(attend, inputs)
        assert "attnfuse::" not in str(traced.graph)
        with served_by("cpu"):
            torch.testing.assert_close(traced(*inputs), expected)


def test_a_backend_may_call_sdpa_itself(monkeypatch):
    def forward(problem, tensors):
        out = sdpa(*tensors[:3], scale=problem.scale)
        return Outputs(out, out.new_zeros(out.shape[:3]))

    backend = types.SimpleNamespace(
        SUPPORT=Support(["cpu"], [torch.float32], []),
        priority=lambda problem: Priority.VENDOR + 1,
        kernel_name=lambda problem: "sdpa",
        forward=forward,
    )
    inputs = [x.detach().contiguous() for x in qkv(2, 3)]
    expected = sdpa(*inputs)
    with attnfuse.activate(), monkeypatch.context() as patch:
        sdpa(*inputs)
        patch.setattr(backends, "_BACKENDS", backends.installed_backends())
        plans.register_backend("wrapper", backend)
        with served_by("wrapper", "torch"):
            assert torch.equal(sdpa(*inputs), expected)
    plans.forget()


def test_it_reaches_threads_that_were_running_already():
    inputs = qkv(2, 3)
    with ThreadPoolExecutor(1) as pool:
        expected = pool.submit(results, sdpa, *inputs).result()
        with attnfuse.activate(), served_by("cpu"):
            torch.testing.assert_close(pool.submit(results, sdpa, *inputs).result(), expected)


def test_switching_while_threads_attend():
    def attend():
        while not done.is_set():
            assert (sdpa(*inputs) - expected).abs().max() < 1e-5

    inputs, done = [x.detach() for x in qkv(2, 3)], threading.Event()
    expected, interval = sdpa(*inputs), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(3) as pool:
        workers = [pool.submit(attend) for _ in range(3)]
        try:
            for _ in range(300):
                with attnfuse.activate():
                    sdpa(*inputs)
        finally:
            done.set()
            sys.setswitchinterval(interval)
    assert [worker.exception() for worker in workers] == [None] * 3
