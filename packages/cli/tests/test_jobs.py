"""`attnfuse bench --suite jobs`, on tiny models."""

import json
import re
from functools import partial

import pytest
import torch
import transformers

from attnfuse_cli import main
from attnfuse_cli.benchmark import job_list, jobs
from attnfuse_cli.benchmark.job_list import Job

SIZES = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 64}
BART = {
    "d_model": 16, "vocab_size": 64, "encoder_layers": 1, "decoder_layers": 1,
    "encoder_ffn_dim": 8, "decoder_ffn_dim": 8,
}  # fmt: skip


def bert():
    return transformers.BertModel(transformers.BertConfig(**SIZES, intermediate_size=8))


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, intermediate_size=8))


def bart():
    return transformers.BartForConditionalGeneration(transformers.BartConfig(**BART))


def encoder():
    return torch.nn.TransformerEncoderLayer(16, 2, 8)


ENCODE = Job("encode", "40", bert, partial(job_list.encode, texts=40, median=9))
# Each with its calls of attention.
TINY = {
    ENCODE: 2,
    ENCODE._replace(way="unpad"): 4,  # Two of them check the trace.
    Job("tune", "3", bert, partial(job_list.fine_tune, batch=3, length=9), is_training=True): 2,
    Job("decode", "2", llama, partial(job_list.decode, batch=2, context=20, new=3)): 3,
    Job("fixed", "9", llama, partial(job_list.generate_a_fixed_text, length=9, new=3)): 3,
    Job("beams", "9", bart, partial(job_list.generate, length=9, new=3, beams=2)): 7,
    Job("torch", "5", encoder, partial(job_list.run_on_noise, shape=(5, 1, 16)), "activate"): 1,
    Job(
        "train", "5", encoder, partial(job_list.train_on_noise, shape=(5, 1, 16)), "activate", True
    ): 2,
    Job(
        "uncached",
        "3",
        partial(job_list.UncachedDecoder, 12, 1),
        partial(job_list.decode_whole_sequences, new=3),
        "incremental",
    ): 3,
}


@pytest.fixture(autouse=True)
def _briefly(monkeypatch):
    monkeypatch.setattr(jobs, "_LEAST_SECONDS", 0)


def test_each_kind_of_job_is_checked_and_timed(monkeypatch, capsys):
    monkeypatch.setattr(jobs, "JOBS", [*TINY])
    assert main(["bench", "--suite", "jobs", "--json"]) == 0
    (suite,) = json.loads(capsys.readouterr().out)["suites"]
    assert [row["calls"] for row in suite["rows"]] == [*TINY.values()]
    for row in suite["rows"]:
        assert row["max_difference"] < 1e-5 and row["product_share"] > 0
        assert [*row["seconds"]] == ["stock", "attnfuse"]


def test_the_table_says_why_a_model_is_missing(monkeypatch, capsys):
    loads = partial(job_list._built_by, "absent", "build"), partial(job_list.pretrained, "./none")
    monkeypatch.setattr(jobs, "JOBS", [ENCODE, *(ENCODE._replace(load=x) for x in loads)])
    assert main(["bench", "--suite", "jobs"]) == 0
    printed = capsys.readouterr().out
    assert re.search(r"encode +40 +optimize +[\d.]+ ms +\d+% +[\d.]+x +2", printed)
    assert "No module named 'absent'" in printed and "can't load './none'" in printed


def test_a_wrong_result_is_not_timed(monkeypatch, capsys):
    monkeypatch.setattr(jobs, "JOBS", [ENCODE])
    monkeypatch.setattr("attnfuse_hf.forward.attention", lambda q, *_, **__: 100 * q)
    assert main(["bench", "--suite", "jobs"]) == 1
    assert "encode, 40: attnfuse is off by" in capsys.readouterr().err


def test_it_is_in_float32(capsys):
    assert main(["bench", "--suite", "jobs", "--dtype", "bfloat16"]) == 1
    assert "float32 only" in capsys.readouterr().err
