import json

import pytest

from attnfuse_cli import main
from attnfuse_ops import installed_backends

LATENT = "--head-dim 192 --v-head-dim 128"


@pytest.fixture
def explain(capsys):
    def run(flags):
        assert main(["explain", *flags.split(), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize(
    "flags",
    [
        f"--arch sm100 --cudnn 9.11 --dtype bfloat16 {LATENT} --training",
        "--arch sm90 --cudnn 9.19 --head-dim 256 --training --causal",
        "--arch sm80 --cudnn 9.10 --head-dim 256 --window 100 0",
        "--arch sm_90a --cudnn 9.19.0 --window 100 none --softcap 30 --sinks --alibi --training",
        "--arch sm90 --cudnn 9.19 --layout thd --kv-heads 2 --causal --lengths --lse",
        "--arch sm90 --cudnn 9.19 --layout thd --page-size 48",
        "--arch sm90 --cudnn 9.19 --bias-gradient --dropout 0.25 --deterministic",
    ],
)
def test_cudnn_is_chosen(explain, flags):
    answer = explain(flags)
    assert answer.keys() == {"backend", "refused", "measured"}
    assert answer["backend"] == "cudnn"
    assert answer["refused"]["cpu"] == ["runs on cpu, not on cuda"]


@pytest.mark.parametrize("arch", ["sm80", "sm89", "sm90", "sm100", "sm120"])
def test_cudnn_leads_only_where_torch_or_transformer_engine_prefers_it(explain, arch):
    def backend(flags):
        return explain(f"--arch {arch} --cudnn 9.24 --causal --kv-len 1000 {flags}")["backend"]

    assert backend("--q-len 1000 --training") == ("sdpa" if arch in ("sm80", "sm89") else "cudnn")
    assert backend("--q-len 1000 --window 100 0") == "cudnn"
    # Growing keys would soon be copied at each step.
    assert [backend("--q-len 1"), backend("--q-len 4 --window 100 0")] == ["sdpa", "triton"]


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (f"--arch sm100 --cudnn 9.10 {LATENT} --training", "needs cuDNN 9.11"),
        ("--arch sm80 --cudnn 9.10.1", "known fault"),
        ("--arch sm80 --cudnn 9.24 --head-dim 256 --training", "256/256 on sm80"),
        ("--arch sm90 --cudnn 9.24 --dtype float32", "float32"),
        ("--arch sm90 --cudnn 9.24 --mask", "boolean mask"),
        ("--arch sm90 --cudnn 9.24 --lse --training", "through lse"),
        ("--arch sm90 --cudnn 9.24 --q-len 1 --page-size 16", "decoding"),
        ("--arch sm90 --cudnn 9.24 --scale -1", "positive"),
        ("--arch sm100 --cudnn 9.17 --training --deterministic", "9.18"),
    ],
)
def test_cudnn_says_why_not(explain, flags, reason):
    answer = explain(flags)
    assert answer["backend"] in installed_backends().keys() - {"cudnn"}
    (given,) = answer["refused"]["cudnn"]
    assert reason in given


def test_the_cpu(explain, capsys):
    assert explain("--device cpu")["backend"] == "cpu"
    main(["explain", "--device", "cpu"])
    assert "cudnn refuses: runs on cuda, not on cpu" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--cudnn 9.11", "needs --arch"),
        ("--arch sm90 --device cpu", "can't go with"),
        ("--heads 8 --kv-heads 3", "must divide"),
        ("--batch 1000000000 --heads 1000000000 --q-len 1000000000", "too large"),
        ("--layout thd --batch 1000000000 --q-len 1000000000", "too large"),
        ("--dropout 1.5", "dropout must lie"),
        ("--arch sm90 --backend cpu", "cpu refuses"),
    ],
)
def test_a_bad_question_gets_an_error(flags, message, capsys):
    assert main(["explain", *flags.split()]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags", ["--arch hopper", "--arch sm90 --cudnn 9", "--window 3 x", f"--q-len {10**30}"]
)
def test_a_bad_value_gets_the_usage(flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["explain", *flags.split()])
    assert "must " in capsys.readouterr().err


@pytest.mark.parametrize(("arch", "backend"), [("sm90", "cudnn (sdpa_fp8)"), ("sm80", "copies")])
def test_fp8_is_native_only_on_newer_gpus(arch, backend, capsys):
    main(["explain", "--arch", arch, "--cudnn", "9.24", "--fp8", "--causal"])
    assert backend in capsys.readouterr().out.splitlines()[0]
