"""What the conformance table does not show: threads, skipping, memory and the choice of build."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import attnfuse_cpu
import attnfuse_ops
from attnfuse_core import Options, Outputs, Problem, Tensors
from tests.conformance.check import DIFFERENTIABLE, attention, check, run
from tests.conformance.table import CAUSAL, TABLE, Row, arguments

BUILDS = [name for name, runs_here in attnfuse_cpu.instruction_sets().items() if runs_here]
MIN = torch.finfo(torch.float32).min

# With five threads, tasks are one tile each, keys are split, and sums are shared.
THREADED = {
    **{name: TABLE[name] for name in TABLE if name.startswith(("decode", "paged", "packed"))},
    **{name: TABLE[name] for name in ("everything", "bias_finfo_min", "two_biases", "lengths")},
    "bias_per_key": TABLE["bias_per_key"],
    "split_tiles": Row(batch=1, heads=(2, 1), lengths=(20, 1700), sinks=True, options=CAUSAL),
    "split_window": Row(batch=1, lengths=(3, 2000), options={"window": (450, 0), "dropout": 0.2}),
    "long_decode": Row(batch=1, heads=(4, 1), lengths=(2, 9001), bias="11qk", options=CAUSAL),
    "bias_for_all_keys": Row(batch=1, heads=(2, 1), lengths=(300, 2000), bias="1h11"),
    "long_chain": Row(batch=1, heads=(2, 1), lengths=(400, 400), bias="11qk", options=CAUSAL),
}


@pytest.fixture
def five_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(5)
    yield
    torch.set_num_threads(before)


def results(call):
    trained = [name for name in DIFFERENTIABLE if name in call and "page_table" not in call]
    return run(functools.partial(attention, backend="cpu"), call, trained, call["q"].dtype)


@pytest.mark.parametrize(
    ("build", "dtype"),
    [(BUILDS[0], torch.float32), ("portable16", torch.float32), ("portable_amx", torch.bfloat16)],
)
@pytest.mark.parametrize("row", THREADED.values(), ids=THREADED)
def test_threads_are_right_and_repeat_bit_for_bit(row, build, dtype, five_threads, monkeypatch):
    monkeypatch.setenv("ATTNFUSE_CPU_ISA", build)
    check(row, dtype, not row.page_size, "cpu")
    call = arguments(row, dtype)
    torch.testing.assert_close(results(call), results(call), rtol=0, atol=0)


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("dim", [40, 128])
def test_a_key_with_all_the_weight_gives_q_and_k_no_gradient(dim, dtype, build, monkeypatch):
    monkeypatch.setenv("ATTNFUSE_CPU_ISA", build)
    q, k, v, grad = torch.randn(4, 1, 1, 700, dim).to(dtype)
    q, k = q.requires_grad_(), k.requires_grad_()
    bias = 500 * (torch.eye(700) - 1)  # Other weights are 0, though no block can be skipped.
    out = attnfuse_ops.attention(q, k, v, bias=bias.to(dtype), backend="cpu")
    for gradient in torch.autograd.grad(out, (q, k), grad):
        assert gradient.count_nonzero() == 0


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("page_size", [None, 16])
def test_decoding_spans_several_long_blocks(page_size, dtype, build, monkeypatch):
    monkeypatch.setenv("ATTNFUSE_CPU_ISA", build)
    options = {**CAUSAL, "window": (3200, None), "softcap": 4.0}
    sizes = {"heads": (4, 1), "lengths": (1, 3500), "dims": (64, 64), "kv_lens": (3500, 1537)}
    check(Row(**sizes, mask="b1qk", page_size=page_size, options=options), dtype, False, "cpu")


@pytest.mark.parametrize("build", BUILDS)
def test_a_few_queries_get_gradients_within_four_ulps(build, monkeypatch):
    """The table's rule moves with torch's own error, which some CPUs' BLAS makes this small."""
    monkeypatch.setenv("ATTNFUSE_CPU_ISA", build)
    call = arguments(THREADED["long_decode"], torch.float32)
    exact = {name: x.double() if name in DIFFERENTIABLE else x for name, x in call.items()}
    reference = functools.partial(attention, backend="reference")
    expected = run(reference, exact, ["bias"], torch.float32)["the gradient of bias"]
    error = (results(call)["the gradient of bias"] - expected).abs().max()
    assert error <= 4 * torch.finfo(torch.float32).eps * expected.abs().max()


def test_a_capped_score_does_not_depend_on_its_neighbours():
    call = arguments(Row(options={"softcap": 20.0}), torch.float32)
    calm = attnfuse_ops.attention(**call, backend="cpu")
    call["q"][:, :, ::2] *= 100
    assert torch.equal(attnfuse_ops.attention(**call, backend="cpu")[:, :, 1::2], calm[:, :, 1::2])


@pytest.mark.parametrize("fill", [MIN, -torch.inf])
@pytest.mark.parametrize("q_len", [1, 300])
def test_hidden_blocks_are_never_read(fill, q_len):
    call = arguments(Row(batch=1, lengths=(q_len, 700)), torch.float32)
    hidden = (torch.arange(700) < 200) | (torch.arange(700) >= 500)
    expected = results({**call, "k": call["k"][:, :, 200:500], "v": call["v"][:, :, 200:500]})
    for x in (call["k"], call["v"]):
        x[:, :, :192] = x[:, :, 576:] = torch.nan
    for masking in ({"bias": torch.zeros(700).masked_fill(hidden, fill)}, {"mask": ~hidden}):
        actual = results(call | masking)
        for name in ("out", "the gradient of q"):
            torch.testing.assert_close(actual[name], expected[name])


@pytest.mark.parametrize("fill", [-1e4, -1e9, torch.finfo(torch.float16).min])
@pytest.mark.parametrize("q_len", [1, 300])
def test_the_values_under_a_models_mask_are_never_read(fill, q_len):
    call = arguments(Row(batch=1, lengths=(q_len, 700)), torch.float32)
    call["bias"] = torch.zeros(700).index_fill(0, torch.arange(500, 700), fill)
    expected = results(call | {"bias": call["bias"].where(call["bias"] == 0, -torch.inf)})
    call["v"][:, :, 576:] = torch.nan
    torch.testing.assert_close(results(call), expected)


@pytest.mark.parametrize("q_len", [1, 70])
@pytest.mark.parametrize("lift", ["score", "bias", "slope", "sunken_peak"])
def test_a_masked_key_that_could_still_win_is_not_skipped(lift, q_len):
    q, k, v = torch.ones(1, 1, q_len, 16), torch.zeros(1, 1, 300, 16), torch.randn(1, 1, 300, 16)
    masked = torch.arange(300) >= 96
    call = {"q": q, "k": k, "v": v, "bias": -1e4 * masked, "align": "top_left"}
    if lift == "score":
        k[0, 0, 250] = 2500
    elif lift == "bias":
        call["late_bias"] = 1e4 * (torch.arange(300) == 250)
    elif lift == "slope":
        call["alibi"] = torch.tensor([-64.0])
    else:
        k[0, 0, :96] = -2500
    actual, expected = (
        run(functools.partial(attention, backend=name), call, ["v"], torch.float32)
        for name in ("cpu", "reference")
    )
    assert expected["the gradient of v"][..., 96:, :].abs().max() > 1e-3
    torch.testing.assert_close(actual, expected)


def test_the_callers_floating_point_mode_is_left_alone():
    attnfuse_ops.attention(**arguments(Row(), torch.float32))
    assert torch.tensor(1e-30) * 1e-10 > 0


@pytest.mark.parametrize("size", [1, 10], ids=["small_logits", "large_logits"])
def test_backward_takes_some_keys_against_the_lse_of_all(size):
    q, k, v, upstream = torch.randn(4, 1, 2, 80, 32, generator=torch.manual_seed(0))
    q, k = q * size, (k * size).requires_grad_()
    out, lse = attnfuse_ops.attention(q, k, v, return_lse=True, backend="cpu")
    (expected,) = torch.autograd.grad(out, k, upstream)
    some = Tensors(q, k[:, :, :30].detach(), v[:, :, :30])
    problem = Problem.of(some, Options(gradients="k"))._replace(partial=True)
    actual = attnfuse_cpu.backward(problem, some, Outputs(out, lse), upstream, None)["k"]
    torch.testing.assert_close(actual, expected[:, :, :30], rtol=0, atol=1e-5 * size**3)


def test_skipping_spares_the_rows_that_are_all_negligible():
    call = arguments(Row(batch=1, lengths=(300, 300)), torch.float32)
    left_padded = torch.full((300, 300), MIN).triu(1).index_fill(1, torch.arange(130), MIN)
    out = attnfuse_ops.attention(**call, bias=left_padded, backend="cpu")
    average = call["v"].mean(dim=2, keepdim=True).expand(-1, -1, 130, -1)
    torch.testing.assert_close(out[:, :, :130], average)


def test_python_threads_do_not_disturb_each_other():
    calls = [arguments(Row(lengths=(n, n), options=CAUSAL), torch.float32) for n in range(90, 130)]
    expected = [attnfuse_ops.attention(**call) for call in calls]
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(lambda call: attnfuse_ops.attention(**call), calls))
    torch.testing.assert_close(actual, expected)


def test_an_empty_call_takes_no_memory_for_its_batch():
    x = torch.empty(2**30, 1, 0, 8)
    assert attnfuse_ops.attention(x, x, x, backend="cpu").shape == x.shape


def test_nan_in_a_query_stays_in_its_row():
    call = arguments(Row(), torch.float32)
    call["q"][1, 0, 5, 3] = torch.nan
    assert attnfuse_ops.attention(**call).isnan().any(dim=-1).nonzero().tolist() == [[1, 0, 5]]


def test_the_best_build_runs_unless_another_is_named(monkeypatch):
    call = arguments(Row(), torch.float32)
    capability = torch.backends.cpu.get_cpu_capability().lower()
    if capability.startswith("avx"):
        assert attnfuse_ops.explain(**call).kernel.startswith(capability)
    monkeypatch.setenv("ATTNFUSE_CPU_ISA", "portable")
    assert attnfuse_ops.explain(**call).kernel == "portable"
    monkeypatch.setenv("ATTNFUSE_CPU_ISA", "mmx")
    with pytest.raises(ValueError, match=r"ATTNFUSE_CPU_ISA must be one of .* got 'mmx'"):
        attnfuse_ops.attention(**call)
