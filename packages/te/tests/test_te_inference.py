"""Steps through `InferenceParams` equal one pass over each whole sequence."""

import collections
import random

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

from attnfuse_core import UnsupportedError
from attnfuse_te import DotProductAttention, InferenceParams
from packages.te.tests.te_cases import alibi_slopes, one_sequence

FORMATS = ["sbhd", "bshd", "thd"]
HEADS, WINDOW = [(4, 16), (2, 16), (2, 8)], (9, 0)


class Decoder:
    """Two layers, and every token that they have been given."""

    def __init__(self, qkv_format="bshd", length=64, pages=None, page_size=4):
        self.qkv_format = qkv_format
        paging = (True, pages, page_size) if pages else (False, None, None)
        self.params = InferenceParams(
            3, length, 2, 16, torch.float32, 8, *paging, length, qkv_format, device="cpu"
        )
        settings = {"softmax_type": "learnable", "return_max_logit": True}
        self.layers = [
            DotProductAttention(
                4, (16, 8), 2, 0.0, qkv_format, "padding_causal", WINDOW, layer_number=n, **settings
            ).cpu()
            for n in (1, 2)
        ]
        for layer in self.layers:
            torch.nn.init.normal_(layer.softmax_offset)
            if layer.layer_number not in self.params.cache_manager.cache:
                self.params.allocate_memory(layer.layer_number)
        self.history = {}

    def model(self, q, k, v, hidden=None):
        settings = {"inference_params": self.params, "core_attention_bias_type": "alibi"}
        return [layer(q, k, v * layer.layer_number, hidden, **settings) for layer in self.layers]

    def step(self, counts, batch=None, left=False):
        self.params.pre_step(collections.OrderedDict(counts))
        new = {name: [torch.randn(n, *shape) for shape in HEADS] for name, n in counts.items()}
        for name, tokens in new.items():
            old = self.history.get(name, [x[:0] for x in tokens])
            self.history[name] = [torch.cat(pair) for pair in zip(old, tokens, strict=True)]
        self.history = {name: self.history[name] for name in counts}

        inputs = [self._batch(x, torch.nan, batch, left) for x in zip(*new.values(), strict=True)]
        if left:
            q = inputs[0].transpose(0, 1) if self.qkv_format == "sbhd" else inputs[0]
            inputs.append(q[:, None, None, :, 0, 0].isnan())
        for layer, (out, largest) in zip(self.layers, self.model(*inputs), strict=True):
            rows, scores = [], []
            for name, (q, k, v) in self.history.items():
                terms = {"slopes": alibi_slopes(4), "offsets": layer.softmax_offset.detach()}
                whole, s = one_sequence(q, k, v * layer.layer_number, "causal", WINDOW, **terms)
                rows.append(whole[len(q) - counts[name] :].float())
                scores.append(s[:, len(q) - counts[name] :].flatten(1).float())
            assert_close(out, self._batch(rows, 0, batch, left))
            assert_close(largest, torch.cat(scores, 1).amax(1))

    def _batch(self, rows, fill, batch, left):
        if self.qkv_format == "thd":
            return torch.cat(rows)
        rows = [*rows, *[rows[0][:0]] * ((batch or len(rows)) - len(rows))]
        side = "left" if left else "right"
        return torch.nn.utils.rnn.pad_sequence(rows, self.qkv_format == "bshd", fill, side)


@pytest.mark.parametrize("pages", [None, 48])
@pytest.mark.parametrize("qkv_format", FORMATS)
def test_sequences_come_and_go_in_any_order_and_by_any_count(qkv_format, pages):
    decoder, rng = Decoder(qkv_format, pages=pages), random.Random(0)
    for _ in range(25):
        names = rng.sample(range(4), rng.choice([2, 3, 3]))
        counts = {name: rng.choice([0, 1, 1, 5]) for name in names} | {
            names[-1]: rng.choice([1, 2])
        }
        decoder.step(
            counts, batch=rng.choice([None, 3]), left=rng.random() < 0.3 and qkv_format != "thd"
        )


@pytest.mark.sweep(each=[], always=lambda compiler, **_: compiler != "inductor")
@pytest.mark.parametrize(
    ("qkv_format", "pages", "compiler"),
    [("sbhd", None, "aot_eager"), ("thd", 30, "aot_eager"), ("bshd", 30, "inductor")],
)
def test_a_prefill_a_chunk_and_200_steps_make_three_graphs(qkv_format, pages, compiler):
    torch._dynamo.reset()
    decoder, counter = Decoder(qkv_format, 256, pages, 16), CompileCounterWithBackend(compiler)
    decoder.model = torch.compile(decoder.model, backend=counter, fullgraph=True)
    decoder.step({7: 11, 3: 6})
    decoder.step({7: 3, 3: 5})
    for step in range(200):
        decoder.step({7: 1, 3: 1} if step < 100 else {"late": 1, 7: 1})
    assert counter.frame_count <= 3


def test_the_bookkeeping_that_models_read():
    params = Decoder().params
    params.pre_step({9: 4, 2: 3})
    params.pre_step({5: 2, 2: 6})
    assert list(params.sequences.items()) == [(5, 2), (2, 9)]
    assert params.get_seqlens_pre_step().tolist() == [0, 3, 0]
    assert params.cu_seqlens_q.tolist() == [0, 2, 8, 8]
    assert params.cu_seqlens_kv.tolist() == [0, 2, 11, 11]


def test_reset_forgets():
    decoder = Decoder(pages=3)
    decoder.step({0: 12})
    decoder.params.reset()
    decoder.history = {}
    decoder.step({1: 3, 0: 7})


def test_a_pass_can_be_repeated():
    decoder = Decoder()
    decoder.step({0: 5})
    decoder.params.pre_step({0: 2})
    tokens = [torch.randn(1, 2, *shape) for shape in HEADS]
    assert_close(decoder.model(*tokens), decoder.model(*tokens))


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("max_batch_size", dict.fromkeys(range(4), 1)),
        ("max_sequence_length", {0: 12}),
        ("total_num_pages", {0: 4, 1: 9}),
        ("step_dict", {0: -1}),
    ],
)
def test_a_step_that_does_not_fit_changes_nothing(name, counts):
    decoder = Decoder(length=16, pages=5)
    decoder.step({0: 5, 2: 1})
    with pytest.raises(ValueError, match=name):
        decoder.params.pre_step(counts)
    decoder.step({0: 1, 2: 3})


def test_misuse_is_named():
    decoder = Decoder()
    params, layer = decoder.params, decoder.layers[0]
    q, k, v = (torch.randn(1, 2, *shape) for shape in HEADS)
    params.pre_step({0: 2})
    with pytest.raises(ValueError, match="attn_mask_type"):
        layer(q, k, v, inference_params=params, attn_mask_type="causal")
    with pytest.raises(UnsupportedError, match="no gradients"):
        layer(q.clone().requires_grad_(), k, v, inference_params=params)
    with pytest.raises(ValueError, match="attention_mask"):
        layer(q, k, v, torch.tensor([[[[True, False]]]]), inference_params=params)
    params.pre_step({0: 2})
    with pytest.raises(ValueError, match="each layer must run"):
        layer(q, k, v, inference_params=params)
    params.pre_step({1: 2, 2: 2})
    with pytest.raises(ValueError, match="a row for each sequence"):
        layer(q, k, v, inference_params=params)
    layer.layer_number = 3
    with pytest.raises(ValueError, match=r"allocate_memory\(3\)"):
        layer(q, k, v, inference_params=params)
    with pytest.raises(UnsupportedError, match="custom_cache_manager"):
        InferenceParams(1, 8, 1, 8, torch.float32, custom_cache_manager=object)
    with pytest.raises(TypeError, match="num_heads_kv"):
        InferenceParams(1, 8, dtype=torch.float32)
    with pytest.raises(TypeError, match="page_size"):
        InferenceParams(1, 8, 1, 8, torch.float32, is_paged=True)
