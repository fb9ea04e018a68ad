import functools
import json

import pytest
import torch
import transformers

from attnfuse_cli import main
from attnfuse_hf import forward


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    sizes = {"n_embd": 16, "n_head": 2, "n_layer": 2, "vocab_size": 32, "n_positions": 64}
    transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).save_pretrained(folder)
    return ["decode", str(folder), "--batch", "2", "--turns", "2", "--context", "20"]


def test_decode(command, capsys):
    assert main([*command, "--json"]) == 0
    runs = json.loads(capsys.readouterr().out)["runs"]
    assert [run["name"].partition(",")[0] for run in runs] == ["sdpa"] * 2 + ["attnfuse"] * 2
    assert all(run["seconds"] > 0 and run["max_difference"] < 1e-5 for run in runs)
    assert main(command) == 0
    assert "TransformersCache" in capsys.readouterr().out


def test_compiled(command, monkeypatch, capsys):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    assert main([*command, "--compile", "--json"]) == 0
    runs = json.loads(capsys.readouterr().out)["runs"]
    assert [run["name"].endswith("compiled") for run in runs] == [False] * 4 + [True] * 2


def test_it_does_not_time_a_wrong_result(command, monkeypatch, capsys):
    monkeypatch.setattr(forward, "attention", lambda q, k, v, **options: 100 * q)
    assert main(command) == 1
    assert "is off by" in capsys.readouterr().err


def test_a_context_that_the_model_has_no_positions_for(command, capsys):
    assert main([*command, "--context", "60"]) == 1
    assert "at this context" in capsys.readouterr().err
