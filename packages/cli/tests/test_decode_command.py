import functools
import json

import pytest
import torch
import transformers

from attnfuse_cli import main
from attnfuse_cli.benchmark import serving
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
        ("--layers 3", "--layers must be at most 2"),
        ("--window 4", "--window needs a Llama, or a model with sliding layers"),
        ("--requests 2", "combined with --batch"),
        ("--dtype bfloat16 --storage float16", "needs --dtype float32"),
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


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    sizes = {"hidden_size": 64, "intermediate_size": 8, "num_attention_heads": 1, "vocab_size": 32}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, initializer_range=0.1)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return ["decode", str(folder), "--turns", "1"]


def runs_of(command, flags, capsys):
    assert main([*command, *flags.split(), "--json"]) == 0
    return {run["name"]: run for run in json.loads(capsys.readouterr().out)["runs"]}


def test_storages(llama, capsys):
    runs = runs_of(llama, "--context 91 --layers 1 --storage bfloat16 int8", capsys)
    ours = [runs[f"attnfuse, TransformersCache{x}"] for x in ("", ", bfloat16", ", int8")]
    assert runs["sdpa, DynamicCache"]["cache_bytes"] == 99 * 2 * 64 * 4
    # int8 has a scale for each row, and one center, which is a byte for each of these 200 rows.
    assert [run["cache_bytes"] // 200 for run in ours] == [64 * 4, 64 * 2, 64 + 4 + 1]
    assert ours[0]["max_difference"] < 1e-4 < ours[2]["max_difference"]


def test_incremental(llama, capsys):
    runs = runs_of(llama, "--context 20 --layers 1 --incremental", capsys)
    assert runs["sdpa, no cache"]["cache_bytes"] == 0
    assert runs["sdpa, no cache, in attnfuse.incremental"]["cache_bytes"] >= 28 * 2 * 64 * 4
    assert all(run["max_difference"] < 1e-4 for run in runs.values())


def test_a_window(llama, capsys):
    runs = runs_of(llama, "--context 700 --window 8", capsys)
    bounded, whole = (runs[f"attnfuse, TransformersCache{x}"] for x in ("", ", every token kept"))
    assert runs["sdpa, StaticCache"]["cache_bytes"] == 2 * 8 * 2 * 64 * 4
    assert bounded["cache_bytes"] < whole["cache_bytes"] / 4
    assert all(run["max_difference"] < 1e-4 for run in runs.values())


def test_requests(llama, monkeypatch, capsys):
    monkeypatch.setattr("gc.collect", lambda *_: 0)  # It would take most of the time.
    monkeypatch.setattr(serving, "STEP_TOKENS", (16,))
    runs = runs_of(llama, "--context 30 --requests 3", capsys)
    assert list(runs) == ["sdpa, 16 tokens a step", "attnfuse, 16 tokens a step"]
    for run in runs.values():
        assert run["same_answers"] == 3
        assert run["tokens_a_second"] * run["seconds"] == pytest.approx(30 + 16 + 3 + 3 * 8)
    command = [*llama, "--context", "30", "--requests", "3"]
    assert main(command) == 0
    assert "3 of 3" in capsys.readouterr().out
    monkeypatch.setattr(forward, "attention", lambda q, *_, **options: 100 * q)
    assert main(command) == 1
    assert "is off by" in capsys.readouterr().err
