"""`attnfuse run --tune`, on plug-in backends whose speeds are known."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import attnfuse
import attnfuse_cpu
from attnfuse_cli import tune
from attnfuse_core import Outputs, Priority, Support
from attnfuse_ops import register_backend
from attnfuse_ops.calls.activation import decision
from attnfuse_ops.runtime import backends, measurements, plans, tally

X = torch.randn(3, 4, 40, 16)
SECONDS = {"usual": 1.0, "rival": 0.5, "cpu": 2.0, "sdpa": 2.0, measurements.TORCH: 0.7}


@pytest.fixture(autouse=True)
def library(monkeypatch, tmp_path):
    """What the two backends' kernels come from."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setitem(sys.modules, "kernels", library := SimpleNamespace(__version__="1"))
    backends.backend_names()
    with mock.patch.dict(backends._BACKENDS):
        for name, priority in (("usual", Priority.VENDOR), ("rival", Priority.GENERAL - 1)):
            register_backend(name, plug_in(priority))
        yield library
    plans.forget()


def plug_in(priority):
    ours = attnfuse_cpu.SUPPORT
    return SimpleNamespace(
        SUPPORT=Support(
            ["cpu"], ours.dtypes, ours.features, traits=ours.traits, libraries=["kernels"]
        ),
        priority=lambda problem: priority,
        kernel_name=lambda problem: "borrowed",
        forward=mock.Mock(wraps=attnfuse_cpu.forward),
        backward=mock.Mock(wraps=attnfuse_cpu.backward),
    )


def calls_in(program):
    totals = tally.start()
    try:
        program()
    finally:
        tally.stop(totals)
    return totals


def tuned_on(program, against_torch=False, **seconds):
    """With a clock that makes each call once. Afterwards, this is as a new process."""

    def best_times(calls, *_):
        return {name: (call(), (SECONDS | seconds)[name])[1] for name, call in calls.items()}

    problems = [x for total in calls_in(program).values() for x in total.problems]
    with mock.patch.object(tune, "best_times", best_times):
        found = tune.tune(problems, problems if against_torch else [])
    assert all(attnfuse.explain(X, X, X).measured is None for _ in found)
    plans.forget()
    return found


def attend(length=40, **options):
    return attnfuse.attention(X[:, :, :length], X, X, **options)


def backend(length=40, **options):
    return attnfuse.explain(X[:, :, :length], X, X, **options).backend


def test_the_winner_serves_its_kind_until_a_version_changes(library):
    (found,) = tuned_on(attend)
    assert found.seconds.keys() == {"usual", "rival", "cpu", "sdpa"}
    assert "rival (borrowed), chosen by a measurement" in str(attnfuse.explain(X, X, X))
    lengths = calls_in(lambda: [attend(length) for length in range(30, 36)])
    assert [kind.backend for kind in lengths] == ["usual"] * 3 + ["rival"] * 3
    assert (
        backend(causal=True)
        == backend(backend="-rival")
        == backend(backend="usual,rival")
        == "usual"
    )

    library.__version__ = "2"
    plans.forget()
    assert backend() == "usual"


@pytest.mark.parametrize(("rival", "winner"), [(0.96, "usual"), (0.95, "rival")])
def test_a_lead_must_be_five_percent(rival, winner):
    tuned_on(attend, rival=rival)
    explanation = attnfuse.explain(X, X, X)
    assert (explanation.backend, bool(explanation.measured)) == (winner, winner == "rival")


def test_a_wrong_backend_is_not_timed():
    def forward(problem, tensors):
        out, lse = attnfuse_cpu.forward(problem, tensors)
        return Outputs(1.01 * out, lse)

    backends._BACKENDS["rival"].forward = forward
    (found,) = tuned_on(attend)
    assert "the output is off" in found.not_timed["rival"]
    assert backend() == "usual"


def test_a_checkpoint_with_dropout_has_one_backend():
    def step():
        x = X.clone().requires_grad_()
        checkpoint(
            lambda x: attnfuse.attention(x, x, x, dropout=0.1), x, use_reentrant=True
        ).sum().backward()

    assert len(tuned_on(step)) == 1
    assert {(x.step, x.backend) for x in calls_in(step)} == {
        ("forward", "rival"),
        ("backward", "rival"),
    }


def test_lengths_pages_and_packing_can_be_timed():
    def program():
        attend(kv_lens=torch.tensor([40, 3, 17]))
        attend(1, cache=attnfuse.KVCache(3, 64, 4, 16, dtype=X.dtype, page_size=16))
        x, offsets = X[0].transpose(0, 1), torch.tensor([0, 5, 9, 40], dtype=torch.int32)
        attnfuse.attention(x, x, x, layout="thd", cu_seqlens_q=offsets, cu_seqlens_kv=offsets)

    assert len(tuned_on(program)) == 3
    assert {kind.backend for kind in calls_in(program)} == {"rival"}


@pytest.mark.parametrize(("rival", "is_faster"), [(0.5, True), (0.69, False)])
def test_only_a_clear_win_overrules_torch_and_only_with_all_its_kernels_on(rival, is_faster):
    x = X.clone().requires_grad_()

    def program():
        attnfuse.scaled_dot_product_attention(x, x, x, torch.zeros(40, 40))

    tuned_on(program, against_torch=True, rival=rival)
    ((problem,),) = [total.problems for total in calls_in(program).values()]
    assert decision._is_measured_faster(problem) == is_faster
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        assert not decision._is_measured_faster(problem)


def test_a_corrupt_file_is_ignored(tmp_path):
    tuned_on(attend)
    (path,) = tmp_path.glob("hub/attnfuse/measurements/*/*.json")
    path.write_text("{")
    assert backend() == "usual"


PROGRAM = """
import os, sys, time, types, torch, attnfuse_cpu, attnfuse_ops

def forward(problem, tensors):
    time.sleep(0.05)
    return attnfuse_cpu.forward(problem, tensors)

slow = types.SimpleNamespace(
    SUPPORT=attnfuse_cpu.SUPPORT, priority=lambda _: 1000, kernel_name=str, forward=forward
)
attnfuse_ops.register_backend("slow", slow)
if len(sys.argv) > 1:
    torch.distributed.init_process_group("gloo", sys.argv[1], world_size=2, rank=int(sys.argv[2]))
x = torch.ones(1, 2, 8, 8)
attnfuse_ops.attention(x, x, x)
print(attnfuse_ops.explain(x, x, x).backend == "slow")
if len(sys.argv) > 1:
    torch.distributed.barrier()
sys.exit()
"""


def test_the_command_and_then_two_ranks_of_which_one_has_its_results(tmp_path):
    def start(*arguments, home=tmp_path):
        environment = os.environ | {"TORCH_HOME": str(home)}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([sys.executable, *arguments], env=environment, **pipes)

    (script := tmp_path / "program.py").write_text(PROGRAM)
    out, report = start("-m", "attnfuse", "run", "--tune", "--json", script).communicate()
    (found,) = json.loads(report.splitlines()[-1])["tuned"]
    assert (out, found["seconds"].keys()) == ("True\n", {"slow", "cpu", "sdpa"})

    homes, place = (tmp_path, tmp_path / "other"), f"file://{tmp_path}/store"
    others = [start(script), *(start(script, place, str(n), home=x) for n, x in enumerate(homes))]
    alone, *ranks = [x.communicate(timeout=200)[0].splitlines()[-1] for x in others]
    assert alone == "False" and ranks[0] == ranks[1]
