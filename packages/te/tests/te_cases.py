"""TransformerEngine's conventions in plain torch, and calls that must follow them."""

import math
from dataclasses import dataclass, field

import torch

from attnfuse_te import DotProductAttention

HEADS, GROUPS, QK_DIM, V_DIM = 6, 2, 16, 8
MASK_TYPES = [
    *("no_mask", "causal", "causal_bottom_right", "arbitrary"),
    *("padding", "padding_causal", "padding_causal_bottom_right"),
]
FORMATS_AND_MASKS = [
    (qkv_format, mask_type)
    for qkv_format in ("sbhd", "bshd", "thd")
    for mask_type in MASK_TYPES
    if qkv_format != "thd" or "padding" in mask_type
]


def alibi_slopes(heads):
    n = 2 ** math.floor(math.log2(heads))
    first = [2 ** (-8 * k / n) for k in range(1, n + 1)]
    return torch.tensor(first + [2 ** (-4 * k / n) for k in range(1, 2 * (heads - n), 2)])


def one_sequence(
    q, k, v, mask_type="no_mask", window=(-1, -1), bottom_right=True, *,
    scale=None, pre=0, post=0, slopes=None, hidden=None, offsets=None, cap=0,
):  # fmt: skip
    """From [s, h, d] real tokens to the [s, h * dv] output and the masked [h, sq, skv] scores."""
    q, k, v = (x.double().transpose(0, 1) for x in (q, k, v))
    k, v = (x.repeat_interleave(len(q) // len(k), 0) for x in (k, v))
    i, j = torch.arange(q.shape[1])[:, None], torch.arange(k.shape[1])
    left, right = window
    if "causal" in mask_type:
        bottom_right, right = "bottom_right" in mask_type, 0
    diagonal = i + (len(j) - len(i) if bottom_right else 0)

    s = (q @ k.mT + pre) * (scale or 1 / math.sqrt(q.shape[-1]))
    s = (cap * (s / cap).tanh() if cap else s) + post
    if slopes is not None:
        s = s - slopes[:, None, None] * (diagonal - j).abs()
    if hidden is not None:
        s = s.masked_fill(hidden, -math.inf)
    if left != -1:
        s = s.masked_fill(j < diagonal - left, -math.inf)
    if right != -1:
        s = s.masked_fill(j > diagonal + right, -math.inf)
    extra = 0 if offsets is None else offsets.double().exp()[:, None, None]
    total = s.exp().sum(-1, keepdim=True) + extra
    return (s.exp() / total.where(total > 0, 1) @ v).transpose(0, 1).flatten(1), s


def cumulative(lengths):
    return torch.tensor([0, *lengths]).cumsum(0).int()


@dataclass
class Case:
    """One call. Whatever is padding holds NaN."""

    qkv_format: str = "bshd"
    mask_type: str = "padding_causal"
    # How padding is told. Dense: by a mask ("left", "right", "holes") or "lengths". Packed: "gaps".
    padding: str = "left"
    cross: bool = True
    window: tuple = (-1, -1)
    bottom_right: bool | None = None
    bias_type: str = "no_bias"
    # A letter for each of the bias's axes that is not 1, or the axes of the slopes.
    bias_shape: str = ""
    softmax_type: str = "vanilla"
    scale: float | None = None
    dtype: torch.dtype = torch.float32
    device: str = "cpu"
    more: dict = field(default_factory=dict)
    softcap: float = 0.0

    def __post_init__(self):
        torch.manual_seed(0)
        self.sizes = {"b": 3, "h": HEADS, "q": 7, "k": 10 if self.cross else 7}
        self.q_at = self._positions([4, 7, 5], self.sizes["q"])
        self.kv_at = self._positions([9, 3, 0], self.sizes["k"]) if self.cross else self.q_at
        self.q = self._tokens(self.q_at, "q", HEADS, QK_DIM)
        self.k = self._tokens(self.kv_at, "k", GROUPS, QK_DIM)
        self.v = self._tokens(self.kv_at, "k", GROUPS, V_DIM)
        self.hidden = torch.rand(3, 1, self.sizes["q"], self.sizes["k"]) < 0.4
        self.hidden[0, 0, 2] = True
        shape = [self.sizes.get(axis, 1) for axis in self.bias_shape]
        self.bias = torch.rand(shape, requires_grad=True) if shape else None
        self.module = DotProductAttention(
            *(HEADS, (QK_DIM, V_DIM), GROUPS, 0.0, self.qkv_format, self.mask_type),
            window_size=None if self.window == (-1, -1) else self.window,
            bottom_right_diagonal=self.bottom_right,
            attention_type="cross" if self.cross else "self",
            softmax_scale=self.scale,
            softmax_type=self.softmax_type,
            return_max_logit=True,
            softcap=self.softcap,
        ).to(self.device)
        for parameter in self.module.parameters():
            torch.nn.init.normal_(parameter)

    def check(self, compiler=None):
        """Compares the output, the max logits and every gradient."""
        module = self.module
        if compiler:
            torch._dynamo.reset()
            module = torch.compile(module, backend=compiler, fullgraph=True)
        laid_out = [self._laid_out(x, at) for x, at in self._sides(self.q, self.k, self.v)]
        out, largest = module(*(x.to(self.device) for x in laid_out), **self.arguments())
        expected, expected_largest = self._expected()
        assert out.dtype == largest.dtype == self.dtype and not largest.requires_grad

        leaves = [self.q, self.k, self.v, *self.module.parameters()]
        leaves += [] if self.bias is None else [self.bias]
        grad = torch.randn(expected.shape).to(self.dtype)
        got = [out, largest, *torch.autograd.grad(out, leaves, grad.to(self.device))]
        wanted = [expected, expected_largest, *torch.autograd.grad(expected, leaves, grad.double())]
        tolerance = {torch.float32: 2e-5, torch.float64: 1e-6}.get(self.dtype, 4e-2)
        for x, y in zip(got, wanted, strict=True):
            torch.testing.assert_close(
                x.double().cpu(), y.double().cpu(), rtol=tolerance, atol=tolerance
            )

    def arguments(self):
        given = {"core_attention_bias_type": self.bias_type}
        given["alibi_slopes" if self.bias_type == "alibi" else "core_attention_bias"] = self.bias
        masks = []
        for side, positions, size in (("q", self.q_at, "q"), ("kv", self.kv_at, "k")):
            lengths = [len(at) for at in positions]
            masks.append(torch.ones(3, 1, 1, self.sizes[size], dtype=torch.bool))
            for row, at in zip(masks[-1], positions, strict=True):
                row[..., at] = False
            if self.qkv_format == "thd" or self.padding == "lengths":
                given[f"cu_seqlens_{side}"] = cumulative(lengths)
            if self.qkv_format == "thd" and self.padding == "gaps":
                given[f"cu_seqlens_{side}_padded"] = cumulative([self.sizes[size]] * 3)
                given[f"max_seqlen_{side}"] = max(lengths)
        masks = [mask.to(self.device) for mask in masks]
        if self.mask_type == "arbitrary":
            given["attention_mask"] = self.hidden
        elif "cu_seqlens_q" not in given:
            given["attention_mask"] = tuple(masks) if self.cross else masks[0]
        moved = {name: x.to(self.device) for name, x in given.items() if torch.is_tensor(x)}
        return given | moved | self.more

    def _positions(self, lengths, size):
        if "padding" not in self.mask_type:
            return [torch.arange(size)] * 3
        if self.padding == "holes":
            return [torch.randperm(size)[:n].sort().values for n in lengths]
        return [torch.arange(n) + (size - n) * (self.padding == "left") for n in lengths]

    def _tokens(self, positions, size, heads, dim):
        x = torch.full((3, self.sizes[size], heads, dim), math.nan, dtype=self.dtype)
        for row, at in zip(x, positions, strict=True):
            row[at] = torch.randn(len(at), heads, dim).to(self.dtype)
        return x.requires_grad_()

    def _sides(self, q, k, v):
        return (q, self.q_at), (k, self.kv_at), (v, self.kv_at)

    def _laid_out(self, x, positions):
        if self.qkv_format != "thd":
            return x.transpose(0, 1) if self.qkv_format == "sbhd" else x
        if self.padding == "gaps":
            return x.flatten(0, 1)
        return torch.cat([row[at] for row, at in zip(x, positions, strict=True)])

    def _expected(self):
        out = torch.zeros(3, self.sizes["q"], HEADS * V_DIM, dtype=torch.float64)
        scores = []
        for b, (rows, keys) in enumerate(zip(self.q_at, self.kv_at, strict=True)):
            terms = {"scale": self.scale, "hidden": self.hidden[b]}
            terms["cap"] = self.more.get("softcap", self.softcap)
            if self.mask_type != "arbitrary":
                del terms["hidden"]
            if self.bias_type == "alibi":
                slopes = alibi_slopes(HEADS) if self.bias is None else self.bias
                terms["slopes"] = slopes.expand(3, HEADS)[b]
            elif self.bias is not None:
                bias = self.bias.expand(*self.sizes.values())[b][:, rows][:, :, keys]
                terms[self.bias_type.split("_")[0]] = bias
            if self.softmax_type != "vanilla":
                learnt = self.module.softmax_offset
                terms["offsets"] = torch.zeros(HEADS) if learnt is None else learnt.cpu()
            tokens = (x[b, at[b]] for x, at in self._sides(self.q, self.k, self.v))
            bottom_right = self.bottom_right is not False
            band = self.mask_type, self.window, bottom_right
            for policy in self.more.get("thd_attention_policies", ()):
                if b in policy["sequence_ids"]:
                    own = policy.get("bottom_right_diagonal", bottom_right)
                    band = policy["mask_type"], policy["window_size"] or (-1, -1), own
            out[b, rows], s = one_sequence(*tokens, *band, **terms)
            scores.append(s.detach().flatten(1))
        return self._laid_out(out, self.q_at), torch.cat(scores, 1).amax(1)
