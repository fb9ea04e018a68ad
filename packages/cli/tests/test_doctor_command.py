import dataclasses
import json

import pytest
import torch

import attnfuse_cpu
from attnfuse_cli import main
from attnfuse_core import Outputs
from attnfuse_ops import installed_backends
from attnfuse_ops.runtime.plans import forget


def doctor(capsys):
    status = main(["doctor", "--json"])
    report = json.loads(capsys.readouterr().out)
    return status, report["versions"], report["devices"][0]["backends"]


def test_it_checks_every_backend(capsys):
    status, versions, on_cpu = doctor(capsys)
    assert status == 0
    assert torch.__version__.startswith(versions["torch"])
    assert list(on_cpu) == list(installed_backends())
    assert on_cpu["cpu"]["status"] == on_cpu["reference"]["status"] == "ok"
    assert on_cpu["cudnn"] == {"status": "refused", "detail": "runs on cuda, not on cpu"}


def test_it_prints_a_table(capsys):
    assert main(["doctor"]) == 0
    rows = [line.split()[:2] for line in capsys.readouterr().out.splitlines()]
    assert ["reference", "ok"] in rows


@pytest.mark.parametrize("fault", [1.1, torch.nan, RuntimeError("no such kernel")])
def test_a_faulty_backend_fails_alone(fault, capsys, monkeypatch):
    def faulty(problem, tensors, forward=attnfuse_cpu.forward):
        if isinstance(fault, Exception):
            raise fault
        out, lse = forward(problem, tensors)
        return Outputs(out * fault, lse)

    monkeypatch.setattr(attnfuse_cpu, "forward", faulty)
    monkeypatch.setattr(attnfuse_cpu, "bind", lambda *call: None)  # It would go round `forward`.
    forget()
    status, _, on_cpu = doctor(capsys)
    forget()
    assert status == 1
    assert (on_cpu["cpu"]["status"], on_cpu["reference"]["status"]) == ("failed", "ok")


@pytest.mark.sweep(each=[], always=lambda wrong_at: wrong_at)
@pytest.mark.parametrize("wrong_at", [None, 128])
def test_check_runs_the_checks_at_first_use_and_keeps_their_verdicts(
    wrong_at, capsys, monkeypatch, tmp_path
):
    def forward(problem, tensors, forward=attnfuse_cpu.forward):
        out, lse = forward(problem, tensors)
        return Outputs(out.roll(1, -1) if problem.head_dim == wrong_at else out, lse)

    support = dataclasses.replace(attnfuse_cpu.SUPPORT, dtypes=[torch.half])
    monkeypatch.setattr(attnfuse_cpu, "needs_check", lambda problem: True)
    monkeypatch.setattr(attnfuse_cpu, "SUPPORT", support)
    monkeypatch.setattr(attnfuse_cpu, "forward", forward)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    assert main(["doctor", "--check", "--json"]) == (1 if wrong_at else 0)
    ((name, tally),) = json.loads(capsys.readouterr().out)["devices"][0]["first_use"].items()
    assert (name, tally["passed"]) == ("cpu", 10 if wrong_at else 20)
    assert ["head dim 128" in x for x in tally["faults"]] == [True] * (20 - tally["passed"])
    assert len(list(tmp_path.rglob("*.json"))) == 20
