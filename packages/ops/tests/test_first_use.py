"""The check at first use, on plug-in backends that are wrong on purpose."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import attnfuse
import attnfuse_cpu
from attnfuse import FallbackWarning
from attnfuse_core import Options, Outputs, Priority, Problem, Support, Tensors
from attnfuse_core.sparse import dense_mask
from attnfuse_ops import kernels_in_profile, register_backend
from attnfuse_ops.runtime import backends, plans, selection
from attnfuse_ops.runtime.first_use import record, verdicts
from attnfuse_ops.runtime.first_use.small_case import Inputs, small_case

X = torch.randn(3, 4, 40, 16)
LENS = torch.tensor([40, 3, 17])
pytestmark = pytest.mark.filterwarnings("error::attnfuse.FallbackWarning")


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    monkeypatch.setenv("ATTNFUSE_CHECK", "1")
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    backends.backend_names()
    with mock.patch.dict(backends._BACKENDS):
        yield
    as_a_new_process()


def as_a_new_process():
    verdicts._VERDICTS.clear()
    plans.forget()


def plug_in(forward=attnfuse_cpu.forward, backward=attnfuse_cpu.backward, **support):
    """Ahead of all others. By default it is right."""
    features = attnfuse_cpu.SUPPORT.features
    backend = SimpleNamespace(
        SUPPORT=Support(["cpu"], [torch.float32], features, **{"checked_on": ["cpu"]} | support),
        priority=lambda problem: Priority.VENDOR + 1,
        kernel_name=lambda problem: "borrowed",
        forward=mock.Mock(wraps=forward),
        backward=mock.Mock(wraps=backward),
    )
    register_backend("new", backend)
    return backend


def misreading(**changes):
    """A forward pass that gets a part of the problem wrong."""
    return lambda problem, tensors: attnfuse_cpu.forward(problem._replace(**changes), tensors)


def overlooking(name):
    return lambda problem, tensors: attnfuse_cpu.forward(problem, tensors._replace(**{name: None}))


def spoiling(spoil):
    def forward(problem, tensors):
        out, lse = attnfuse_cpu.forward(problem, tensors)
        return Outputs(*spoil(out, lse))

    return forward


def spoiling_gradient(name):
    def backward(*call):
        gradients = attnfuse_cpu.backward(*call)
        return gradients | {name: 1.01 * gradients[name]}

    return backward


def one_nan(out, lse):
    out.view(-1)[-1] = torch.nan
    return out, lse


def broken(*call):
    raise RuntimeError("ptxas died")


WRONG = spoiling(lambda out, lse: (1.001 * out, lse))


def checks(backend):
    """How many of its calls were small cases."""
    return sum(call.args[0].batch < len(X) for call in backend.forward.call_args_list)


def files():
    return list(record.Record({}).path.parent.glob("*"))


@pytest.mark.parametrize(
    ("forward", "call", "fault"),
    [
        (WRONG, {}, "the output is off"),
        (spoiling(one_nan), {}, "the output is off by nan"),
        (spoiling(lambda out, lse: (out[..., :8], lse)), {}, "the output has shape"),
        (spoiling(lambda out, lse: (out, lse + 0.01)), {"return_lse": True}, "lse is off"),
        (misreading(right=1), {"causal": True}, "causal masking.*the output is off"),
        (misreading(left=None), {"window": (30, 0)}, "the output is off"),
        (misreading(softcap=None), {"softcap": 5000.0}, "the output is off"),
        (misreading(dropout=0.0), {"dropout": 0.1}, "it drops 0.000 of the weights instead of 0.1"),
        (overlooking("sinks"), {"sinks": torch.zeros(4)}, "the output is off"),
        (overlooking("alibi"), {"alibi": torch.ones(4)}, "the output is off"),
        (overlooking("kv_lens"), {"kv_lens": LENS}, "the output is off"),
        (overlooking("mask"), {"mask": torch.ones(40, dtype=torch.bool)}, "the output is off"),
        (broken, {}, "RuntimeError: ptxas died"),
    ],
)
def test_a_wrong_backend_warns_once_and_the_next_one_serves(forward, call, fault):
    def attend(length=40, **more):
        torch.manual_seed(0)
        return attnfuse.attention(X[:, :, :length], X, X, **call, **more)

    backend = plug_in(forward)
    with pytest.warns(FallbackWarning, match=f"new backend failed its check.*{fault}"):
        torch.testing.assert_close(attend(), attend(backend="cpu"), rtol=0, atol=0)
    attend(scale=0.3)  # Another kind of call with the same small case.
    with pytest.raises(attnfuse.UnsupportedError, match=f"new refuses: failed its check.*{fault}"):
        attend(backend="new")
    assert backend.forward.call_count == checks(backend) == 1
    explanation = attnfuse.explain(X, X, X, **call)
    assert explanation.backend == "cpu"
    assert explanation.refused["new"][0].startswith("failed its check at first use (float32, bhsd")


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", ["q", "k", "v", "bias0", "sinks"])
def test_a_wrong_gradient_moves_both_passes_of_training_and_nothing_else(name, compiled):
    def attend(q, bias, sinks):
        return attnfuse.attention(q, q, q, bias=bias, sinks=sinks)

    backend = plug_in(backward=spoiling_gradient(name))
    leaves = [x.clone().requires_grad_() for x in (X, torch.randn(40, 40), torch.zeros(4))]
    attend = torch.compile(attend, fullgraph=True, backend="aot_eager") if compiled else attend
    with (
        pytest.warns(FallbackWarning, match=f"the gradient of {name} is off"),
        torch.profiler.profile() as profile,
    ):
        attend(*leaves).sum().backward()
    assert kernels_in_profile(profile) == {("cpu", attnfuse_cpu.current_instruction_set()): 2}
    assert backend.backward.call_count == 1
    with torch.no_grad():
        assert attnfuse.explain(X, X, X, bias=leaves[1], sinks=leaves[2]).backend == "new"


def test_dropout_gets_one_backend_with_and_without_gradients():
    """Here backward draws another mask. Checkpointing first runs the call without gradients."""

    def backward(problem, tensors, *results):
        return attnfuse_cpu.backward(problem, tensors._replace(seed=tensors.seed + 1), *results)

    backend, q = plug_in(backward=backward), X.clone().requires_grad_()
    with pytest.warns(FallbackWarning, match="the gradient of q is off"):
        out = checkpoint(lambda q: attnfuse.attention(q, X, X, dropout=0.5), q, use_reentrant=True)
    out.sum().backward()
    assert backend.forward.call_count == checks(backend) == 1


def test_dropout_may_draw_a_mask_of_its_own():
    def reseeded(function):
        return lambda problem, x, *rest: function(problem, x._replace(seed=x.seed + 1), *rest)

    plug_in(reseeded(attnfuse_cpu.forward), reseeded(attnfuse_cpu.backward))
    assert attnfuse.explain(X.clone().requires_grad_(), X, X, dropout=0.5).backend == "new"


def test_a_kernel_for_few_queries_has_a_check_of_its_own():
    plug_in(lambda p, x: (WRONG if p.q_len == 1 else attnfuse_cpu.forward)(p, x))
    attnfuse.attention(X, X, X)
    with pytest.warns(FallbackWarning, match="1 by 520 tokens"):
        attnfuse.attention(X[:, :, :1], X, X)


@pytest.mark.parametrize("queries", [1, 4])
def test_warm_calls_and_new_lengths_of_keys_ask_nothing(queries):
    backend, q = plug_in(), X[:, :, :queries]
    attnfuse.attention(q, X, X, backend="new")
    with mock.patch.object(selection, "select", side_effect=AssertionError):
        for keys in (X, X, X[:, :, :39], X[:, :, :20]):
            attnfuse.attention(q, keys, keys, backend="new")
    assert (backend.forward.call_count, checks(backend)) == (6, 1)


def test_the_caller_sees_nothing_of_it():
    def observed(backend):
        torch.manual_seed(0)
        with (
            torch.inference_mode(),
            torch.device("cpu"),
            FlopCounterMode(display=False) as counter,
            torch.profiler.profile() as profile,
        ):
            out = attnfuse.attention(X, X, X, dropout=0.25, backend=backend)
        products = [event.name for event in profile.events() if "mm" in event.name]
        return out, torch.get_rng_state(), counter.get_total_flops(), len(products)

    backend = plug_in()
    torch.testing.assert_close(observed("new"), observed("cpu"), rtol=0, atol=0)
    assert checks(backend) == 1


def capturing():
    yes = mock.Mock(return_value=True)
    return mock.patch.multiple(torch.cuda, is_initialized=yes, is_current_stream_capturing=yes)


def test_under_capture_only_a_backend_that_has_passed_serves():
    backend = plug_in()
    with capturing(), pytest.warns(FallbackWarning, match="make the call once before"):
        attnfuse.attention(X, X, X)
    with capturing(), pytest.raises(attnfuse.UnsupportedError, match="being captured"):
        attnfuse.attention(X, X, X, backend="new")
    backend.forward.assert_not_called()

    attnfuse.attention(X, X, X)
    as_a_new_process()
    with capturing():
        attnfuse.attention(X, X, X)
    assert (backend.forward.call_count, checks(backend)) == (3, 1)


def test_backward_stays_with_a_forward_that_was_captured():
    backend, q = plug_in(), X.clone().requires_grad_()
    with capturing(), pytest.warns(FallbackWarning, match="being captured"):
        out = attnfuse.attention(q, X, X)
    out.sum().backward()
    assert backend.forward.call_count == backend.backward.call_count == 0


def test_backward_stays_with_forward_when_the_disk_changes():
    backend, q = plug_in(), X.clone().requires_grad_()
    out = attnfuse.attention(q, X, X)
    (file,) = files()
    file.write_text(json.dumps(json.loads(file.read_text()) | {"fault": "from another process"}))
    out.sum().backward()
    assert backend.backward.call_count == 2


@pytest.mark.filterwarnings("ignore::attnfuse.FallbackWarning")
@pytest.mark.parametrize(
    ("forward", "serves", "runs"),
    [(attnfuse_cpu.forward, "new", 1), (WRONG, "cpu", 1), (broken, "cpu", 2)],
    ids=["right", "wrong", "failed_to_build"],
)
def test_a_later_process_repeats_only_a_check_that_could_not_run(forward, serves, runs):
    backend = plug_in(forward)
    for _ in range(2):
        as_a_new_process()
        assert attnfuse.explain(X, X, X).backend == serves
    assert checks(backend) == runs


@pytest.mark.parametrize(
    "change",
    [
        mock.patch.object(torch, "__version__", "9.9"),
        mock.patch.object(json, "__version__", "9.9"),
        mock.patch.object(record, "_model_of", lambda device: "next year's"),
        mock.patch.object(record, "_package_of", lambda backend: "attnfuse_cpu"),
    ],
    ids=["torch", "library", "device", "code"],
)
def test_a_verdict_holds_for_one_device_and_its_versions(change):
    backend = plug_in(libraries=["json"])
    attnfuse.attention(X, X, X)
    as_a_new_process()
    with change:
        attnfuse.attention(X, X, X)
    assert checks(backend) == len(files()) == 2


@pytest.mark.parametrize(
    "spoil",
    [
        lambda text: b"",
        lambda text: text[: len(text) // 2],
        lambda text: b"\xff\xfe\x00",
        lambda text: b"[]",
        lambda text: b'{"about": {}, "fault": ""}',
        lambda text: json.dumps(json.loads(text) | {"fault": None}).encode(),
    ],
    ids=["empty", "cut", "binary", "list", "another_case", "no_verdict"],
)
def test_a_corrupt_file_vouches_for_nothing_and_is_replaced(spoil):
    backend = plug_in(WRONG)
    attnfuse.explain(X, X, X)
    (file,) = files()
    file.write_bytes(spoil(sound := file.read_bytes()))
    as_a_new_process()
    assert attnfuse.explain(X, X, X).backend == "cpu"
    assert (checks(backend), file.read_bytes()) == (2, sound)


def test_a_reader_never_sees_a_part_of_a_file():
    place, faults = record.Record({"case": "any"}), [letter * 100_000 for letter in "abcd"]

    def write_and_read(fault):
        place.write(fault)
        return place.read()

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, faults * 25)) <= set(faults)
    assert files() == [place.path]


def test_a_folder_that_cannot_be_written_only_warns(tmp_path):
    (tmp_path / "hub").write_text("a file in the way")
    plug_in()
    with pytest.warns(UserWarning, match="can't keep its kernels' verdicts.*TORCH_HOME"):
        assert attnfuse.explain(X, X, X).backend == "new"


def test_running_out_of_memory_is_no_verdict():
    backend = plug_in()
    backend.forward.side_effect = torch.OutOfMemoryError
    with pytest.raises(torch.OutOfMemoryError):
        attnfuse.attention(X, X, X)
    backend.forward.side_effect = None
    assert attnfuse.explain(X, X, X).backend == "new"


def test_a_backend_that_refuses_the_small_case_does_not_serve_unchecked():
    plug_in().refusals = lambda problem: ["wants three"] if problem.batch < 3 else []
    with pytest.warns(FallbackWarning, match="it refuses that case: wants three"):
        attnfuse.attention(X, X, X)


@pytest.mark.parametrize(("checked_on", "switch"), [(["cuda"], "1"), (["cpu"], "0")])
def test_no_check_runs_unless_it_is_wanted(checked_on, switch, monkeypatch):
    monkeypatch.setenv("ATTNFUSE_CHECK", switch)
    backend = plug_in(WRONG, checked_on=checked_on)
    attnfuse.attention(X, X, X)
    assert (backend.forward.call_count, checks(backend)) == (1, 0)


def test_a_bad_switch_is_named(monkeypatch):
    monkeypatch.setenv("ATTNFUSE_CHECK", "off")
    plug_in()
    with pytest.raises(ValueError, match="ATTNFUSE_CHECK must be 0 or 1, got 'off'"):
        attnfuse.attention(X, X, X)


@pytest.mark.parametrize("is_forced", [False, True])
def test_an_unproven_cpu_build_gives_way_to_the_next(is_forced, monkeypatch, request):
    best, second, *_ = [name for name, runs in attnfuse_cpu.instruction_sets().items() if runs]

    def forward(problem, tensors, forward=attnfuse_cpu.forward):
        out, lse = forward(problem, tensors)
        return Outputs(out + (attnfuse_cpu.current_instruction_set() == best), lse)

    request.addfinalizer(lambda: attnfuse_cpu._native.retire_builds(0))
    monkeypatch.setattr(attnfuse_cpu.builds, "UNPROVEN", {best: [torch.float32]})
    monkeypatch.setattr(attnfuse_cpu, "forward", forward)
    monkeypatch.setenv("ATTNFUSE_CPU_ISA", best if is_forced else "")
    assert attnfuse.explain(*[X.half()] * 3).kernel == best and not files()
    with pytest.warns(FallbackWarning, match="cpu backend failed its check"):
        out = attnfuse.attention(X, X, X)
    torch.testing.assert_close(out, torch.nn.functional.scaled_dot_product_attention(X, X, X))
    found = attnfuse.explain(X, X, X)
    assert (
        found.backend == "sdpa" if is_forced else (found.backend, found.kernel) == ("cpu", second)
    )


def test_another_process_finds_the_verdict():
    program = """
import torch, attnfuse_cpu, attnfuse_ops
attnfuse_cpu.needs_check = lambda problem: True
attnfuse_cpu.forward = lambda *call: 1 / 0
print(attnfuse_ops.explain(*torch.ones(3, 3, 4, 40, 16)).backend)
"""
    with mock.patch.object(attnfuse_cpu, "needs_check", lambda problem: True):
        attnfuse.explain(X, X, X)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment) == b"cpu\n"


@pytest.mark.parametrize("q_len", [1, 8, 100])
def test_the_small_case_has_a_sparse_mask_as_users_build_them(q_len):
    problem = Problem.of(Tensors(X, X, X), Options())
    case = small_case(problem._replace(q_len=q_len, kv_len=200, others=("sparse_queries",)))
    drawn = Inputs(case).tensors()
    dense = dense_mask(drawn.sparse_queries, drawn.sparse_runs, case.kv_len)
    assert 0.3 < dense.float().mean() < 0.8
    for name, expected in attnfuse.SparseMask.from_dense(dense)._arguments().items():
        assert torch.equal(getattr(drawn, name), expected)
