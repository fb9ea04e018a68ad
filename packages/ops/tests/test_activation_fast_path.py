"""The `eval()` fast path of torch's modules while attnfuse is active, against stock torch."""

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import attnfuse
from packages.ops.tests.activated import served_by

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")

BATCH, TOKENS, WIDTH, HEADS = 3, 40, 32, 4
FUTURE = torch.ones(TOKENS, TOKENS, dtype=torch.bool).triu(1)
PADDING = torch.arange(TOKENS) >= torch.tensor([[TOKENS], [17], [32]])
RANDOM = torch.rand(BATCH * HEADS, TOKENS, TOKENS, generator=torch.Generator().manual_seed(0))

# Each is an attention mask and a padding mask.
MASKS = {
    "none": (None, None),
    "causal": (FUTURE, None),
    "padding": (None, PADDING),
    "both": (FUTURE, PADDING),
    "for_each_head": (RANDOM > 0.7, None),
    "empty_sequence": (None, PADDING | torch.tensor([[False], [True], [False]])),
    "rows_hidden_whole": (FUTURE, PADDING.flip(1)),
    "one_head_sees_nothing": (RANDOM > 0.05, None),
    "float_bias": (RANDOM[0] * FUTURE, None),
}


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield
    attnfuse.deactivate()


def layer(**options):
    module = nn.TransformerEncoderLayer(WIDTH, HEADS, 48, batch_first=True, **options).eval()
    nn.init.normal_(module.self_attn.in_proj_bias)
    nn.init.normal_(module.self_attn.out_proj.bias)
    return module


def assert_same(call, backend="cpu", reason="", **tolerances):
    expected = call()
    with attnfuse.activate(), served_by(backend, reason=reason):
        results = call(), call()  # The second finds the first's decision.
    for got in results:
        torch.testing.assert_close(got, expected, equal_nan=True, check_stride=True, **tolerances)
    with served_by():
        call()


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("masks", MASKS)
def test_layer(masks, norm_first):
    module, x = layer(norm_first=norm_first), torch.randn(BATCH, TOKENS, WIDTH)
    assert_same(lambda: module(x, *MASKS[masks]))


@pytest.mark.parametrize("masks", [name for name in MASKS if name != "float_bias"])
def test_attention(masks):
    module, x = layer().self_attn, torch.randn(TOKENS, BATCH, WIDTH).transpose(0, 1)
    mask, padding = MASKS[masks]
    assert_same(lambda: module(x, x, x, padding, need_weights=False, attn_mask=mask))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_encoder_packs_its_padded_batch(mode):
    encoder, x = nn.TransformerEncoder(layer(), 2).eval(), torch.randn(BATCH, TOKENS, WIDTH)
    with mode():
        assert_same(lambda: encoder(x, src_key_padding_mask=PADDING))


def test_nested_tensors():
    module = layer().self_attn
    x = torch.nested.nested_tensor([torch.randn(n, WIDTH) for n in (50, 0, 1, 45)])
    assert_same(lambda: module(x, x, x, need_weights=False)[0].unbind())


def test_frozen_weights_with_gradients_on():
    module, x = layer().requires_grad_(False), torch.randn(BATCH, TOKENS, WIDTH)
    with torch.enable_grad():
        assert_same(lambda: module(x))


def test_autocast():
    module, x = layer(), torch.randn(BATCH, TOKENS, WIDTH)
    exact = module(x, FUTURE)
    with torch.autocast("cpu"):
        stock = module(x, FUTURE)
        with attnfuse.activate(), served_by("cpu"):
            got = module(x, FUTURE)
    assert got.dtype == stock.dtype
    assert (got - exact).norm() <= 1.25 * (stock - exact).norm()


def test_what_stays_on_torch():
    module, x = layer().self_attn, torch.randn(BATCH, TOKENS, WIDTH)
    assert_same(lambda: module(x, x, x), "torch", "its weights")
    with sdpa_kernel(SDPBackend.MATH):
        assert_same(lambda: module(x, x, x, need_weights=False), "torch", "sdpa_kernel")
    empty, short = x[:0], x[:, :8]
    assert_same(lambda: module(short, short, short, need_weights=False), "torch", "so few tokens")
    assert_same(lambda: module(empty, empty, empty, need_weights=False), "torch", "empty")
    module, x = module.double(), x.double()
    assert_same(lambda: module(x, x, x, need_weights=False), "torch", "float64")


@pytest.mark.parametrize(("width", "padding"), [(WIDTH + 1, None), (WIDTH, PADDING[:, 1:])])
def test_bad_input_raises_torchs_error(width, padding):
    module, x = layer().self_attn, torch.randn(BATCH, TOKENS, width)
    with pytest.raises(RuntimeError) as stock:
        module(x, x, x, padding, need_weights=False)
    with attnfuse.activate(), pytest.raises(RuntimeError) as ours:
        module(x, x, x, padding, need_weights=False)
    assert str(ours.value) == str(stock.value)


def test_compiled_code_follows_the_switch():
    module, x = torch.compile(layer(), backend="eager"), torch.randn(BATCH, TOKENS, WIDTH)
    assert_same(lambda: module(x))
