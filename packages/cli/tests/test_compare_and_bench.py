import json
import re
from dataclasses import replace

import pytest
import torch
import transformers

from attnfuse_cli import main
from attnfuse_cli.benchmark import contenders, derivatives, growth, programmable, workloads
from attnfuse_cli.benchmark.timing import peak
from attnfuse_cli.benchmark.workloads import Workload
from attnfuse_cpu import current_instruction_set


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    sizes = {"n_embd": 16, "n_head": 2, "n_layer": 1, "vocab_size": 32, "n_positions": 64}
    transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).save_pretrained(folder)
    return str(folder)


def test_compare(tiny_model, capsys):
    arguments = ["compare", tiny_model, "--batch", "2", "--length", "12"]
    assert main([*arguments, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    eager, stock, activated, optimized, _, ours = result["runs"]
    assert [x["backend"] for x in (*stock["kernels"], *activated["kernels"])] == ["torch", "cpu"]
    assert activated["max_difference"] < 1e-5
    assert (optimized["name"], optimized["kernels"]) == ("optimize()", activated["kernels"])
    assert (result["sites_found"], eager["sites_fused"], ours["sites_fused"]) == (1, 0, 1)
    assert ours["kernels"] == [{"backend": "cpu", "kernel": current_instruction_set()}]
    assert ours["max_difference"] < 1e-5 and ours["peak_bytes"] > 0

    assert main(arguments) == 0
    printed = capsys.readouterr()
    assert "1 of 1" in printed.out and "modeling_gpt2.py" in printed.out
    assert "Compiling" in printed.err and "activate() makes it" in printed.out
    assert "optimize() makes it" in printed.out and "changed GPT2LMHeadModel" in printed.out


SIZES = {
    "hidden_size": 16,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
    "intermediate_size": 8,
}
TEXT = SIZES | {"vocab_size": 32, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
IMAGE = SIZES | {"image_size": 16, "patch_size": 4}
WHISPER = {
    "d_model": 12, "encoder_layers": 2, "decoder_layers": 1, "encoder_ffn_dim": 8,
    "decoder_ffn_dim": 8, "max_source_positions": 20, "max_target_positions": 9,
}  # fmt: skip
WAVES = {"conv_dim": [8, 8], "conv_stride": [5, 2], "conv_kernel": [10, 3]}
# A model's type and config, the flags, the inputs that it should get, and its calls of SDPA.
KINDS = {
    "vit": ("vit", IMAGE, "--batch 2", {"pixel_values": [2, 3, 16, 16]}, 2),
    "video": ("videomae", IMAGE | {"num_frames": 4}, "", {"pixel_values": [1, 4, 3, 16, 16]}, 2),
    "clip": (
        "clip",
        {"text_config": TEXT, "vision_config": IMAGE},
        "",
        {"input_ids": [1, 77], "pixel_values": [1, 3, 16, 16]},
        4,
    ),
    "whisper": (
        "whisper",
        WHISPER,
        "",
        {"input_features": [1, 80, 40], "decoder_input_ids": [1, 9]},
        4,
    ),
    "whisper's encoder": ("whisper", WHISPER, "--encoder", {"input_features": [1, 80, 40]}, 2),
    "wav2vec2": ("wav2vec2", SIZES | WAVES, "--length 30", {"input_values": [1, 300]}, 2),
    "spectrogram": (
        "audio-spectrogram-transformer",
        SIZES | {"max_length": 30, "num_mel_bins": 20},
        "",
        {"input_values": [1, 30, 20]},
        2,
    ),
    "no attention": ("resnet", {"depths": [1], "hidden_sizes": [8]}, "", {}, 0),
}


@pytest.mark.parametrize(("kind", "config", "flags", "shapes", "calls"), KINDS.values(), ids=KINDS)
def test_compare_takes_any_model(kind, config, flags, shapes, calls, tmp_path, capsys):
    config = transformers.AutoConfig.for_model(kind, **config)
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path)
    quickly = ["--no-compile", "--rounds", "1", "--json"]
    assert main(["compare", str(tmp_path), *quickly, *flags.split()]) == 0
    result = json.loads(capsys.readouterr().out)
    assert shapes.items() <= result["inputs"].items()
    _, stock, activated, optimized = result["runs"]
    assert activated["sites_fused"] == stock["sites_fused"] == optimized["sites_fused"] == calls
    assert max(activated["max_difference"], optimized["max_difference"]) < 1e-4


def test_compare_times_generation(tiny_model, capsys):
    flags = ["--length", "12", "--generate", "3", "--rounds", "1", "--json"]
    assert main(["compare", tiny_model, *flags]) == 0
    *_, activated, optimized = json.loads(capsys.readouterr().out)["runs"]
    for run in (activated, optimized):
        assert run["sites_fused"] == 3 and run["max_difference"] < 1e-5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["./no/such/model"], "can't load './no/such/model': there is no such folder"),
        (["./missing"], "there is no such folder"),
        (["missing/"], "there is no such folder"),
        (["{}/config.json"], "it is a file"),
        (["{}/.."], "that folder has no config.json"),
        (["{}", "--device", "meta"], "can't use device 'meta': it holds no data"),
        (["{}", "--length", "64", "--batch", "1000000000"], "too large for memory"),
        (["{}", "--length", "65"], "--length must be at most 64"),
        (["{}", "--length", "64", "--generate", "9"], "Lower --length or --generate"),
        (["{}", "--sdpa", "--no-compile"], "--sdpa compiles"),
        (["{}", "--encoder"], "--encoder needs an encoder-decoder"),
        (["{}", "--device", "abacus"], "can't use device 'abacus'"),
    ],
)
def test_compare_fails_in_one_line(tiny_model, arguments, message, capsys):
    assert main(["compare", *(x.format(tiny_model) for x in arguments)]) == 1
    (line,) = capsys.readouterr().err.strip().splitlines()
    assert message in line


def test_compare_on_a_model_with_fewer_positions_than_it_states(tmp_path, capsys):
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1, "vocab_size": 999}
    config = transformers.RobertaConfig(**sizes, max_position_embeddings=16)
    transformers.RobertaModel(config).save_pretrained(tmp_path)
    assert main(["compare", str(tmp_path), "--length", "16"]) == 1
    assert "past its table of 16 positions. Lower --length" in capsys.readouterr().err


@pytest.fixture
def small_suite(monkeypatch):
    small = [Workload(1, 4, 2, 70, 16, causal=True), Workload(1, 2, 2, 50, 16, training=True)]
    monkeypatch.setitem(workloads.SUITES, "prefill", small)
    return ["bench", "--suite", "prefill", "--dtype", "float32", "--peers", "sdpa"]


def test_bench(small_suite, tmp_path, capsys):
    assert main([*small_suite, "--json", "--chart", str(tmp_path / "chart.png")]) == 0
    (suite,) = json.loads(capsys.readouterr().out)["suites"]
    assert suite["geometric_mean"].keys() == {"attnfuse", "sdpa"}
    flop = 4 * 4 * 70 * 70 * 16 / 2
    row = suite["rows"][0]
    assert row["share"]["sdpa"] == pytest.approx(
        flop / row["seconds"]["sdpa"] / suite["ceiling"] / 1e9
    )
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("folder.png", "is a folder"),
        ("chart.txt", "ends in .png, .svg, .pdf"),
        ("missing/chart.png", "can't write"),
        ("x" * 300 + ".png", "can't write"),
    ],
    ids=["folder", "type", "no folder", "long"],
)
def test_bench_refuses_a_chart_before_it_runs(small_suite, name, message, tmp_path, capsys):
    (tmp_path / "folder.png").mkdir()
    assert main([*small_suite, "--chart", str(tmp_path / name)]) == 1
    printed = capsys.readouterr()
    assert message in printed.err and not printed.out


def test_bench_does_not_time_a_wrong_result(small_suite, monkeypatch, capsys):
    zeros = contenders.Contender(lambda q, k, v: torch.zeros_like(q))
    monkeypatch.setitem(contenders.PEERS, "sdpa", lambda *_: zeros)
    assert main(small_suite) == 1
    assert "sdpa is off by" in capsys.readouterr().err


def test_bench_times_a_models_memory_order_against_each_peer(monkeypatch, capsys):
    small = [replace(work, batch=1, heads=2, kv_heads=2) for work in workloads.SUITES["everyday"]]
    monkeypatch.setitem(workloads.SUITES, "everyday", [small[0], small[-1]])
    assert small[0].inputs(torch.float32, torch.device("cpu")).k.transpose(1, 2).is_contiguous()
    assert main(["bench", "--suite", "everyday", "--dtype", "float32", "--peers", "sdpa"]) == 0
    assert re.search(r"MiniLM 1x2x14x32 +[\d.]+ µs +[\d.]+x", capsys.readouterr().out)


def test_bench_gives_the_cost_of_each_derivative(monkeypatch, capsys):
    monkeypatch.setattr(derivatives, "_SIZES", [(1, 40, True, True), (1, 50, False, False)])
    monkeypatch.setattr(derivatives, "best_times", lambda calls, *_, **__: dict.fromkeys(calls, 1))
    assert main(["bench", "--suite", "derivatives", "--dtype", "float32"]) == 0
    assert re.search(r"1x1x40x64 causal +jvp +(1000 ms +0 MiB +){2}", capsys.readouterr().out)


def test_bench_times_a_step_of_each_kind_of_cache(monkeypatch, capsys):
    monkeypatch.setattr("attnfuse_cli.benchmark.steps._ROUNDS", 1)
    assert main(["bench", "--suite", "steps"]) == 0
    rows = re.findall(r"(\w+) 1x4x32x32 +[\d.]+ µs +[\d.]+x", capsys.readouterr().out)
    assert rows == ["contiguous", "paged", "int8"] * 2


def test_bench_races_masks_and_score_functions(monkeypatch, capsys):
    for size in ("_MASKED_TOKENS", "_SCORED_TOKENS", "_PACKED_TOKENS"):
        monkeypatch.setattr(programmable, size, 256)
    monkeypatch.setattr(programmable, "_MASKS", {"documents": (programmable._documents, 256)})
    monkeypatch.setattr(programmable, "best_times", lambda calls, *_, **__: dict.fromkeys(calls, 1))
    assert (
        main(["bench", "--suite", "programmable", "--dtype", "float32", "--json", "--peers"]) == 0
    )
    (suite,) = json.loads(capsys.readouterr().out)["suites"]
    peers = [list(row["seconds"])[1:] for row in suite["rows"]]
    assert peers == [["drop-in", "compiled", "drop-in, compiled"], [], [], [], ["packed"]]


@pytest.mark.parametrize("feature", growth.FEATURES)
def test_memory_grows_no_faster_than_the_size(feature):
    make, axes = growth.FEATURES[feature]
    usual = growth.Size(batch=1, heads=2, tokens=200, dim=8)
    for axis in axes:
        larger = replace(usual, **{axis: 10 * getattr(usual, axis)})
        assert peak(make(larger)) <= 10.5 * peak(make(usual)), axis
