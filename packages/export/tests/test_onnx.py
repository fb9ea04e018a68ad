"""`torch.onnx.export`, with no word to attnfuse, and then ONNX Runtime."""

import pytest
import torch
import transformers
from torch.testing import assert_close

import attnfuse_export  # noqa: F401  (as `import attnfuse` does, this tells the exporter our ops)
import attnfuse_hf
import attnfuse_ops
import attnfuse_te
from packages.export.tests import cases
from packages.export.tests.cases import Calling
from packages.export.tests.exported import CLOSE, Exported
from tests.conformance.table import TABLE

WITH_ATTENTION = 23
OPSETS = pytest.mark.parametrize("opset", [None, WITH_ATTENTION], ids=["default", "opset23"])
# ONNX Runtime refuses an empty axis, and the export refuses dropout.
ROWS = [
    name
    for name, row in TABLE.items()
    if "dropout" not in row.options and 0 not in (row.batch, *row.lengths)
]


ONCE_WRONG = ("bias_finfo_min", "paged_decode", "sparse_per_query")


@pytest.mark.sweep(each=[], always=lambda name, opset: opset and name in ONCE_WRONG)
@OPSETS
@pytest.mark.parametrize("name", ROWS)
def test_each_row(name, opset, tmp_path):
    model, inputs, expected = cases.of_row(TABLE[name], torch.float32)
    assert_close(Exported(model, inputs, tmp_path, opset)(*inputs), expected, **CLOSE)


@pytest.mark.sweep(each=[], always=lambda name, opset: opset and name == "lengths")
@OPSETS
@pytest.mark.parametrize("name", cases.DYNAMIC)
def test_dynamic_shapes_stay_dynamic(name, opset, tmp_path):
    torch.manual_seed(0)
    model, example = Calling(cases.DYNAMIC[name]), cases.dense(*cases.EXAMPLE)
    exported = Exported(model, example, tmp_path, opset, dynamic_shapes=cases.SHAPES)
    assert exported.operators.count("Attention") == (opset is not None and name in cases.FITTING)
    for sizes in cases.OTHER_SIZES:
        inputs = cases.dense(*sizes)
        assert_close(exported(*inputs), model(*inputs), **CLOSE)


SEEN, TABLE16 = torch.rand(9, 40) > 0.3, torch.randn(4, 40).half()
SMALL, GAIN = torch.arange(-20, 20, dtype=torch.int8), torch.tensor(0.5)
SCORE_MODS = {
    "no integer": lambda s, b, h, i, j: s + 0.1 * (j - i),
    "no float": lambda s, b, h, i, j: s + (j - i) % 3,
    "no number": lambda s, b, h, i, j: s * s.sigmoid(),
    "nothing": lambda s, b, h, i, j: s,
    "no score": lambda s, b, h, i, j: h - j,
    "a constant": lambda s, b, h, i, j: GAIN,
    "a scalar": lambda s, b, h, i, j: s * GAIN,
    "a mask": lambda s, b, h, i, j: torch.where(SEEN[i, j] | (j == 0), s, -torch.inf),
    "narrow": lambda s, b, h, i, j: s + TABLE16[h, i - j] * 0.3 + SMALL[j] * 9 / 99,
    "bfloat16": lambda s, b, h, i, j: s + (j + 300).bfloat16() % 8,
    "division": lambda s, b, h, i, j: s + j // 1.6 % 3 + (i - j) % 1.6 + (i - j).fmod(-2.5),
    "log2": lambda s, b, h, i, j: s + (2.0 ** (j % 20)).log2().floor() % 2,
    "log10": lambda s, b, h, i, j: s + (10.0 ** (j % 8)).log10().floor() % 2,
    "alpha": lambda s, b, h, i, j: torch.add(s, j, alpha=0.1).lerp(s.cos(), 0.3),
    "library": lambda s, b, h, i, j: sum(getattr(s.tanh(), name)() for name in LIBRARY),
    "bits": lambda s, b, h, i, j: s + ((i & 5 | j) ^ ~h) / 9 + (j >> 1) % 2,
}
LIBRARY = ["tan", "sinh", "cosh", "atan", "erf", "expm1", "exp2", "round", "trunc"]


@pytest.mark.sweep(each=[], always=lambda name: name in ("no integer", "narrow"))
@pytest.mark.parametrize("name", SCORE_MODS)
def test_a_score_mod(name, tmp_path):
    torch.manual_seed(0)
    model = Calling(lambda *qkv: attnfuse_ops.attention(*qkv, score_mod=SCORE_MODS[name]))
    inputs = cases.dense(2, 9, 40)
    assert_close(Exported(model, inputs, tmp_path, None)(*inputs), model(*inputs), **CLOSE)


def test_a_program_that_was_exported_before_is_one_operator(tmp_path):
    model, inputs = Calling(cases.DYNAMIC["top_left"]), cases.dense(2, 5, 7)
    inputs = tuple(x.half() for x in inputs)
    with torch.inference_mode():
        exported = Exported(torch.export.export(model, inputs), (), tmp_path, WITH_ATTENTION)
    assert exported.operators == ["Attention"]
    assert_close(exported(*inputs), model(*inputs), rtol=0, atol=4e-3)


@pytest.mark.sweep(each=[])
@OPSETS
def test_a_transformers_model_gives_its_eager_logits(opset, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 50}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3}
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **heads))
    # onnxscript's rewrite of rotary embeddings fails unless each sequence has its own positions.
    logits = Calling(lambda x, mask: model(x, mask, mask.cumsum(1), use_cache=False).logits)
    logits.model = model.eval()
    tokens, mask = torch.randint(50, (3, 12)), torch.arange(12) >= torch.tensor([[0], [4], [9]])
    model.set_attn_implementation("eager")
    expected = logits(tokens, mask.long())

    attnfuse_hf.register_transformers()
    model.set_attn_implementation("attnfuse")
    axes = {0: cases.Dim("batch"), 1: cases.Dim("tokens", max=1024)}
    example = tokens[:2, :7].clone(), mask[:2, :7].long()
    exported = Exported(logits, example, tmp_path, opset, dynamic_shapes=((axes, axes),))
    assert ("Attention" in exported.operators) == (opset is not None)
    assert_close(exported(tokens, mask.long())[mask], expected[mask], **CLOSE)


def test_transformer_engines_module_with_padding_anywhere(tmp_path):
    core = attnfuse_te.DotProductAttention(4, 8, attn_mask_type="padding_causal").eval()
    inputs = *torch.randn(3, 6, 2, 4, 8), torch.arange(12).view(2, 1, 1, 6) % 5 == 0
    assert_close(Exported(core, inputs, tmp_path, WITH_ATTENTION)(*inputs), core(*inputs), **CLOSE)


@pytest.mark.parametrize("argument", ["dropout", "KVCache"])
def test_what_a_file_cannot_hold_is_named(argument, tmp_path):
    model = Calling(lambda *qkv: attnfuse_ops.attention(*qkv, **options))
    model.cache = attnfuse_ops.KVCache(2, 16, 2, 8, dtype=torch.float32)
    options = {"dropout": 0.1} if argument == "dropout" else {"cache": model.cache}
    with pytest.raises(torch.onnx.OnnxExporterError, match=f"UnsupportedError.*{argument}"):
        Exported(model, cases.dense(2, 3, 3), tmp_path, None)
    assert not list(tmp_path.iterdir())
