"""Seeded chains of steps, near misses among them. Fused or not, each must equal eager."""

import random

import pytest
import torch

from packages.inductor.tests.harness import noise, run_fused

MIN = torch.finfo(torch.float32).min


def keep(m):
    """Never hides the first key: a row of -inf would be NaN in eager code."""
    return (m > -0.5) | (torch.arange(m.size(-1)) == 0)


def refolded(s, m):
    return (s.flatten(0, 1) * 1.5).view(s.shape)


HEADS = {
    "own": lambda x: x,
    "expanded": lambda x: x[:, :2, None].expand(-1, -1, 2, -1, -1).flatten(1, 2),
    "interleaved": lambda x: x[:, :2].repeat_interleave(2, 1),
    "tiled": lambda x: x[:, :2].repeat(1, 2, 1, 1),
    "shared": lambda x: x[:, :1].expand_as(x),
}
PRODUCTS = [
    lambda q, k: q @ k.mT,
    lambda q, k: torch.einsum("bhqd,bhkd->bhqk", q / 2, k),
    lambda q, k: torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).unflatten(0, (-1, 4)),
    lambda q, k: (k @ q.transpose(2, 3)).permute(0, 1, 3, 2),
]
CAPS = [lambda s, m: s * 0.5, lambda s, m: torch.tanh(s / 3) * 3, lambda s, m: s * m[..., :1]]
STEPS = [
    lambda s, m: s / 1.5,
    lambda s, m: s + m,
    lambda s, m: torch.sub(s, m[0, :, :1], alpha=2),
    lambda s, m: m[:, :1] + s,
    lambda s, m: s.masked_fill(~keep(m[:, :1]), -torch.inf),
    lambda s, m: s.masked_fill(m[0, 0] > 0, -1e9),
    lambda s, m: torch.where(m > 1, 0.5, s),
    lambda s, m: s + torch.full(s.shape[-2:], -torch.inf).triu(1),
    lambda s, m: s.masked_fill(torch.ones(s.shape[-2:]).tril() == 0, MIN),
    lambda s, m: s.double().float(),
    refolded,
]
NEAR_MISSES = [
    lambda s, m: 2 * s.tanh(),
    lambda s, m: s.clamp(min=-1.0),
    lambda s, m: s.flip(-1),
    lambda s, m: s.maximum(m),
]


def with_sinks(s, m):
    s = torch.cat([s, m[:1, :, :1, :1].expand(*s.shape[:-1], 1)], -1)
    return (s - s.max(-1, keepdim=True).values).softmax(-1)[..., :-1]


SOFTMAXES = [
    lambda s, m: s.softmax(-1),
    lambda s, m: torch.nn.functional.softmax(s.mT, dim=2, dtype=torch.float32).mT,
    with_sinks,
]
SECOND_PRODUCTS = [
    lambda p, v: p @ v,
    lambda p, v: torch.einsum("bhqk,bhkd->bqhd", p, v),
    lambda p, v: (p @ v).transpose(1, 2).flatten(2),
    lambda p, v: (v.mT @ p.mT).permute(3, 0, 1, 2).contiguous(),
]


@pytest.mark.sweep(each=[], always=lambda seed: seed < 30)
@pytest.mark.parametrize("seed", range(150))
def test_chain(seed):
    rng = random.Random(seed)
    k_heads = rng.choice([*HEADS.values()])
    v_heads = k_heads if rng.random() < 0.8 else rng.choice([*HEADS.values()])
    product, softmax, second = map(rng.choice, (PRODUCTS, SOFTMAXES, SECOND_PRODUCTS))
    steps = rng.sample(CAPS, rng.randrange(3)) + rng.choices(STEPS, k=rng.randrange(4))
    flaw = rng.choice([None] * 6 + ["step", "axis", "mutation", "reuse"])
    if flaw == "step":
        steps.append(rng.choice(NEAR_MISSES))

    def attend(q, k, v, m):
        assert q.size(1) == k.size(1) == 4  # As in a model, the number of heads is a constant.
        scores = product(q, k_heads(k))
        for step in steps:
            scores = step(scores, m)
        if flaw == "mutation":
            k.mul_(2)
        p = scores.clamp(min=-9).softmax(1) if flaw == "axis" else softmax(scores, m)
        out = second(p, v_heads(v))
        return out + p.square().sum() if flaw == "reuse" else out

    batch, q_len, kv_len, dim = rng.choice([(4, 4, 4, 4), (1, 4, 4, 4), (2, 5, 7, 3), (3, 1, 6, 8)])
    inputs = noise(batch, 4, q_len, dim), *noise(batch, 4, kv_len, dim, count=2)
    training = flaw != "mutation" and rng.random() < 0.7
    bias = noise(batch, 4, q_len, kv_len)
    (site,) = run_fused(attend, *inputs, bias, training=training, dynamic=seed % 5 == 0).sites

    # A cap that differs from query to query is not softcap.
    scaled_after_cap = CAPS[1] in steps and CAPS[2] in steps[steps.index(CAPS[1]) :]
    if flaw is None and not scaled_after_cap:
        assert site.reason is None
    if flaw in ("axis", "reuse"):
        assert not site.fused
