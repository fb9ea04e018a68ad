"""`generate_batch` on our attention, against eager attention on one prompt at a time."""

from unittest import mock

import pytest
import torch
import transformers

from attnfuse_hf import batching, forward, versions
from tests.hf.pairs import DECODERS, assert_close, decoders, pair, tokens

pytestmark = pytest.mark.skipif(versions.installed() < batching.OLDEST, reason="an older batching")

NEW_TOKENS = 10
TEXT = tokens(80).tolist()
# The last starts as the first does, so they share pages.
PROMPTS = [TEXT[:21], TEXT[21:22], TEXT[22:30], TEXT[30:61], TEXT[61:64], TEXT[:17] + TEXT[64:69]]


@pytest.fixture(autouse=True)
def no_collections(monkeypatch):
    """transformers collects garbage after each run, which takes longer than the run."""
    monkeypatch.setattr("gc.collect", lambda *_: 0)


def serve(model, **settings):
    """Prompts come in chunks, beside other requests' single tokens, and wait for a place."""
    sizes = {"page_size": 4, "num_blocks": 64, "max_batch_tokens": 16, "max_requests_per_batch": 4}
    config = transformers.ContinuousBatchingConfig(**sizes | settings, return_logprobs=True)
    greedy = transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, eos_token_id=-1)
    return list(model.generate_batch(PROMPTS, greedy, config, warmup=False).values())


@torch.no_grad()
def assert_as_one_at_a_time(results, eager):
    assert [result.error for result in results] == [None] * len(PROMPTS)
    for prompt, result in zip(PROMPTS, results, strict=True):
        logits = eager(torch.tensor([prompt + result.generated_tokens])).logits
        best = logits[0, len(prompt) - 1 : -1].log_softmax(dim=-1).max(dim=-1)
        assert len(result.generated_tokens) == NEW_TOKENS
        assert result.generated_tokens == best.indices.tolist()
        assert_close(torch.tensor(result.logprobs), best.values)


@pytest.mark.parametrize("name", [*DECODERS, "gpt2", "deepseek_v3"])
def test_models(name):
    eager, ours = decoders(name)
    assert_as_one_at_a_time(serve(ours), eager)
    assert ours.config._attn_implementation == "attnfuse"


@pytest.mark.parametrize(
    ("window", "page_size"), [(12, 4), (6, 4), (7, 4), (4, 16), (2, 4), (64, 8)]
)
def test_a_ring_of_any_size(window, page_size):
    eager, ours = decoders("gemma2", sliding_window=window)
    assert_as_one_at_a_time(serve(ours, page_size=page_size), eager)


def test_a_model_that_tells_its_window_only_to_its_mask():
    eager, ours = decoders("phimoe", like="mistral", num_local_experts=2)
    assert_as_one_at_a_time(serve(ours), eager)


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_pages_are_read_in_place(name):
    _, ours = decoders(name)
    with (
        mock.patch.object(forward, "attention", wraps=forward.attention) as spy,
        mock.patch.object(torch, "index_select", wraps=torch.index_select) as copies,
    ):
        serve(ours)
    steps = [call.kwargs for call in spy.call_args_list if call.kwargs["layout"] == "thd"]
    decoding = [step for step in steps if step["max_seqlen_q"] == 1]
    assert len(decoding) >= NEW_TOKENS
    assert len({step[x].untyped_storage().data_ptr() for step in decoding for x in "kv"}) == 1
    # A ring is copied only for a step with a piece of a prompt in it.
    assert copies.call_count <= (0 if name == "llama" else 2 * (len(steps) - len(decoding)))


def test_requests_that_lose_their_pages_start_again():
    eager, ours = decoders("llama")
    assert_as_one_at_a_time(serve(ours, num_blocks=12), eager)


@pytest.mark.parametrize(("attention", "has_graphs"), [("attnfuse", True), ("sdpa", False)])
def test_a_gpu_gets_cuda_graphs_as_for_flash_attention(attention, has_graphs, monkeypatch):
    from transformers.generation.continuous_batching import initialization

    monkeypatch.setattr(initialization, "get_accelerator_graph_name", lambda: "cuda")
    (config := decoders("llama")[1].config)._attn_implementation = attention
    asked = transformers.ContinuousBatchingConfig()
    resolved = initialization.resolve_continuous_batching_config(
        config, asked, None, torch.device("cpu")
    )
    assert resolved.use_cuda_graph == (has_graphs, has_graphs)
    assert not resolved.max_blocks_per_request  # That is flash-attn's own way to read pages.


@pytest.mark.sweep(each=[], always=lambda stance: stance == "force_eager")
@pytest.mark.parametrize("stance", ["force_eager", "default"], ids=["padded", "compiled"])
def test_steps_padded_for_a_compiler(stance):
    """CUDA graphs pad a step in the same way."""
    torch._dynamo.reset()
    eager, ours = decoders("gemma2")
    config = transformers.CompileConfig(backend="eager", mode=None, dynamic=True)
    padding = {"q_padding_interval_size": 8, "kv_padding_interval_size": 32}
    with torch.compiler.set_stance(stance):
        results = serve(ours, varlen_compile_config=config, decode_compile_config=config, **padding)
    assert_as_one_at_a_time(results, eager)


def test_other_implementations_are_left_alone():
    theirs, ours = pair("llama", "sdpa", transformers.AutoModelForCausalLM)
    with mock.patch.object(batching, "_find_pages", side_effect=AssertionError):
        assert_as_one_at_a_time(serve(theirs), ours)
    theirs.set_attn_implementation("flex_attention")
    with pytest.raises(ValueError, match="not supported for continuous batching"):
        serve(theirs)


def test_a_model_that_changes_its_cached_values_is_refused():
    _, ours = decoders("diffllama", like="llama")
    assert all("after caching them" in result.error for result in serve(ours))
