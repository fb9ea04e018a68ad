"""Beside transformers 4, which is too old for the hook, all the rest works."""

import json
import subprocess
import sys
from importlib import metadata

import pytest
import torch
import transformers
from packaging.requirements import Requirement

import attnfuse
import attnfuse_cli
from attnfuse_ops.runtime import tally

ADVICE = "needs transformers 5.14 or later, and found 4.57. Run: pip install --upgrade transformers"
SIZES = {"hidden_size": 32, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 16}
TOKENS = torch.arange(12).view(2, 6)
PADDING = torch.tensor([[1, 1, 1, 1, 1, 1], [0, 0, 1, 1, 1, 1]])

PROGRAM = f"""
import torch, transformers
model = transformers.LlamaModel(transformers.LlamaConfig(num_hidden_layers=1, **{SIZES}))
model(torch.arange(6)[None])
"""


def make(kind):
    return kind(kind.config_class(num_hidden_layers=1, **SIZES)).eval()


def logits_and_backends(model):
    totals = tally.start()
    try:
        logits = model(TOKENS, attention_mask=PADDING).logits[PADDING.bool()]
    finally:
        kinds = tally.stop(totals)
    return logits, {kind.backend for kind in kinds}


def test_pip_would_keep_it():
    wheels = [x for x in metadata.distributions() if x.name.startswith("attnfuse")]
    required = [Requirement(text) for wheel in wheels for text in wheel.requires]
    bounds = [x.specifier for x in required if x.name == "transformers" and not x.marker]
    assert transformers.__version__.startswith("4.")
    assert bounds
    assert all(transformers.__version__ in bound for bound in bounds)


def test_the_hook_says_what_to_do():
    for use in (attnfuse.register_transformers, lambda: attnfuse.hf.TransformersCache):
        with pytest.raises(ImportError, match=ADVICE):
            use()


def test_activate_takes_its_attention():
    model = make(transformers.LlamaForCausalLM)
    expected, _ = logits_and_backends(model)
    with attnfuse.activate():
        logits, backends = logits_and_backends(model)
    assert backends == {"cpu"}
    torch.testing.assert_close(logits, expected)


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "BertForMaskedLM"])
def test_optimize_goes_on_without_the_hook(name):
    model = make(getattr(transformers, name))
    expected, _ = logits_and_backends(model)
    report = attnfuse.optimize(model)
    assert any(ADVICE in entry.text for entry in report.left)
    logits, backends = logits_and_backends(model)
    assert backends == {"cpu"}
    torch.testing.assert_close(logits, expected)
    attnfuse.restore(model)
    assert logits_and_backends(model)[1] == set()


def test_run_optimizes_a_program(tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "attnfuse", "run", "--json", "--optimize", program]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [x["backend"] for x in json.loads(done.stderr.splitlines()[-1])["calls"]] == ["cpu"]


def test_compare_runs_its_models(tmp_path, capsys):
    make(transformers.LlamaForCausalLM).save_pretrained(tmp_path)
    flags = ["--length=8", "--rounds=1", "--no-compile", "--json"]
    assert attnfuse_cli.main(["compare", str(tmp_path), *flags]) == 0
    optimized = json.loads(capsys.readouterr().out)["runs"][-1]
    assert [kernel["backend"] for kernel in optimized["kernels"]] == ["cpu"]
    assert optimized["max_difference"] < 1e-5


def test_decode_says_what_to_do(capsys):
    assert attnfuse_cli.main(["decode"]) == 1
    assert ADVICE in capsys.readouterr().err
