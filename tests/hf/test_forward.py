"""attn_implementation="attnfuse" against transformers' own attention: outputs and gradients."""

import pytest
import torch
import transformers
from torch._dynamo.testing import AotEagerAndRecordGraphs

import attnfuse_core
from attnfuse_hf.forward import attention_forward
from tests.hf import tiny
from tests.hf.pairs import DECODERS, T5, assert_close, left_padded, no_square_mask, pair, tokens
from tests.models import zoo

POSITIONS = torch.tensor([[*range(7), *range(1), *range(4)], [*range(3), *range(9)]])


def results(model, inputs, real=None):
    """The output at real tokens, and every parameter's gradient."""
    out = model(**inputs, use_cache=False)[0]
    out = out if real is None else out[real.bool()]
    weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(2)) / 8
    parameters = [x for x in model.parameters() if x.requires_grad]
    return out, torch.autograd.grad(out, parameters, weights, materialize_grads=True)


@pytest.mark.parametrize("name", [*DECODERS, "bert", "modernbert", "gpt2", "deepseek_v3"])
@pytest.mark.parametrize("padding", ["none", "left", "right"])
def test_training(name, padding):
    eager, ours = pair(name)
    inputs = {"none": {"input_ids": tokens(2, 11)}, "left": left_padded()}.get(padding)
    inputs = inputs or zoo.inputs(eager, 2)
    real = inputs.get("attention_mask")
    with no_square_mask():
        assert_close(results(ours, inputs, real), results(eager, inputs, real))


@pytest.mark.parametrize("name", ["llama", "mistral", "bart", T5, "whisper", "vit"])
def test_against_sdpa(name):
    sdpa, ours = pair(name, "sdpa")
    inputs = zoo.inputs(sdpa, 2)
    assert_close(results(ours, inputs), results(sdpa, inputs))


@pytest.mark.parametrize("name", DECODERS)
def test_packed_through_position_ids(name):
    eager, ours = pair(name)
    inputs = {"input_ids": tokens(2, 12), "position_ids": POSITIONS}
    if name == "gpt_oss":  # It does not show its masks the positions, so the rows stay whole.
        assert_close(results(ours, inputs), results(eager, inputs))
        return
    with no_square_mask():
        actual = results(ours, inputs)
    assert_close(actual, results(eager, inputs))
    assert_close(actual[0][1:, 3:], eager(inputs["input_ids"][1:, 3:])[0])


@pytest.mark.parametrize("name", DECODERS)
@pytest.mark.parametrize("use_cache", [False, True])
def test_packed_through_cu_seq_lens(name, use_cache):
    eager, ours = pair(name)
    texts = tokens(12).split([7, 1, 4])
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    batch = collator([{"input_ids": text.tolist()} for text in texts])
    del batch["labels"]
    with no_square_mask():
        actual = ours(**batch, use_cache=use_cache)[0]
    assert_close(actual, torch.cat([eager(text[None])[0] for text in texts], dim=1))


@pytest.mark.parametrize("additive", [False, True])
def test_a_mask_of_the_callers_own(additive):
    sdpa, ours = pair("mistral", "sdpa")
    mask = (torch.rand(2, 1, 9, 9) < 0.5) | torch.eye(9, dtype=torch.bool)
    inputs = {"input_ids": tokens(2, 9), "attention_mask": mask.float().log() if additive else mask}
    assert_close(results(ours, inputs), results(sdpa, inputs))


def test_an_unknown_pattern_gets_a_real_mask():
    masking = transformers.masking_utils
    masks = [
        masking.create_causal_mask(
            model.config,
            torch.empty(2, 9, 0),
            None,
            None,
            or_mask_function=lambda b, h, i, j: j < 3,
        )
        for model in pair("llama")
    ]
    assert torch.equal(*masks)


def test_a_decoder_as_an_encoder():
    eager, ours = pair("mistral", is_causal=False)
    inputs = zoo.inputs(eager, 2)
    with no_square_mask():
        assert_close(results(ours, inputs), results(eager, inputs))


def test_dropout_under_checkpointing():
    _, ours = pair("llama", attention_dropout=0.5)
    inputs = left_padded()
    without_dropout = results(ours, inputs)
    torch.manual_seed(0)
    expected = results(ours.train(), inputs)
    assert not torch.allclose(expected[0], without_dropout[0])
    ours.gradient_checkpointing_enable()
    torch.manual_seed(0)
    assert_close(results(ours, inputs), expected)


@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("llama", {"input_ids": tokens(2, 12)}),
        ("gemma2", {"input_ids": tokens(2, 12), "position_ids": POSITIONS}),
        ("mistral", left_padded(12)),
    ],
    ids=["plain", "packed", "padded"],
)
def test_compiled_training_is_one_graph(name, inputs):
    torch._dynamo.reset()
    eager, ours = pair(name)
    real = inputs.get("attention_mask")
    recorder = AotEagerAndRecordGraphs()  # Without fullgraph=True, Dynamo breaks at more.
    actual = results(torch.compile(ours, backend=recorder), inputs, real)
    assert_close(actual, results(eager, inputs, real))
    (graph,) = recorder.graphs
    if torch.__version__ >= "2.14":  # Before that, Dynamo can't look into a mask function.
        values = [node.meta.get("example_value") for node in graph.graph.nodes]
        assert not any("12, 12]" in str(x.shape) for x in values if torch.is_tensor(x))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"head_mask": torch.ones(4)}, "head_mask"),
        ({"indices": torch.zeros(2, 9, 3)}, "indices"),
        ({f"cu_seq_lens_{x}": torch.tensor([0, 9, 18]) for x in "qk"}, "together with padding"),
    ],
)
def test_what_cannot_be_honoured_raises(keywords, message):
    with pytest.raises(attnfuse_core.UnsupportedError, match=message):
        pair("llama")[1](**left_padded(), **keywords)


@pytest.mark.parametrize("groups", [None, 2])
def test_keys_chosen_by_index(groups):
    q, k, v = torch.randn(3, 2, 4, 9, 8)
    indices = torch.rand(2, groups or 1, 9, 9).argsort()[..., :3]
    indices[..., ::2, 2] = -1
    visible = (indices[..., None] == torch.arange(9)).any(3)
    visible = visible.repeat_interleave(4 // (groups or 1), dim=1)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, visible)
    actual, _ = attention_forward(None, q, k, v, indices=indices if groups else indices[:, 0])
    assert_close(actual.transpose(1, 2), expected)


def test_cross_attention_that_does_not_say_so_is_not_causal():
    states = torch.randn(2, 5, tiny.WIDTH)
    results = []
    for attention in ("eager", "attnfuse"):
        model = tiny.build("mllama", attention).model.language_model
        results.append(model(tokens(2, 9), cross_attention_states=states)[0])
    assert_close(*results)
    assert not torch.allclose(results[0], model(tokens(2, 9))[0], atol=1e-2)


@pytest.mark.parametrize("packed", [False, True])
def test_the_output_and_gradients_need_no_copy(packed):
    leaves = [torch.randn(2, 9, heads, 8, requires_grad=True) for heads in (4, 2, 2)]
    offsets = {f"cu_seq_lens_{x}": torch.tensor([0, 4, 9, 18]).int() for x in "qk" if packed}
    upstream = torch.randn(2, 9, 32)
    with torch.profiler.profile(record_shapes=True) as profile:
        heads_first = [x.transpose(1, 2) for x in leaves]
        out, _ = attention_forward(None, *heads_first, is_causal=True, **offsets)
        gradients = torch.autograd.grad(out.view(2, 9, 32), leaves, upstream)
    assert out.is_contiguous()
    assert [x.stride() for x in gradients] == [x.stride() for x in leaves]
    copied = [x.input_shapes[0] for x in profile.events() if x.name == "aten::copy_"]
    assert not [shape for shape in copied if len(shape) > 1]  # Offsets may be.


@pytest.mark.parametrize("causal", [False, True])
def test_without_a_mask_the_flags_speak(causal):
    q, k, v = torch.randn(3, 1, 2, 9, 8)
    distance = torch.arange(9)[:, None] - torch.arange(9)
    visible = (distance.abs() < 3) & ((distance >= 0) | (not causal))
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, visible)
    actual, _ = attention_forward(None, q, k, v, None, is_causal=causal, sliding_window=3)
    assert_close(actual.transpose(1, 2), expected)
