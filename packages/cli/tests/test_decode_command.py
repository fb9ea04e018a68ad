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


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--context 60", "76 tokens go past its table of 64 positions. Lower --context or --turns"),
        ("--context 1000000000", "past its table of 64 positions"),
        ("--turns 6", "68 tokens go past its table of 64 positions"),
        ("--batch 1000000000", "too large for memory"),
        ("--device meta", "it holds no data"),
    ],
)
def test_it_fails_in_one_line(command, flags, message, capsys):
    assert main([*command, *flags.split()]) == 1
    (line,) = capsys.readouterr().err.strip().splitlines()
    assert message in line


def test_a_model_with_no_table_of_positions_runs_past_them(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "vocab_size": 32}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, max_position_embeddings=8)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    assert main(["decode", str(tmp_path), "--context", "20", "--turns", "1"]) == 0
