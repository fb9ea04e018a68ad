"""A call for each seed: its shapes, features, dtypes and strides."""

import random
from typing import NamedTuple

import torch

from attnfuse_core import from_bhsd
from tests.conformance.check import DIFFERENTIABLE
from tests.conformance.table import Row, arguments, bent

# (queries, keys) at most, and how often. Tiles end near 16 to 64 queries and at 96 keys, and only
# a few hundred keys are worth splitting among threads.
SIZES = {"tiny": ((9, 20), 4), "tiles": ((140, 230), 3), "decode": ((3, 1000), 3)}
HEAD_DIMS = (1, 3, 8, 8, 15, 16, 16, 17, 24, 32, 32, 40, 64, 64, 72, 128)


class Case(NamedTuple):
    size: str
    row: Row
    dtype: torch.dtype
    threads: int
    training: bool


def draw_case(seed):
    rng = random.Random(seed)
    (size,) = rng.choices(list(SIZES), [often for _, often in SIZES.values()])
    tiny = size == "tiny"

    def sometimes(chance, *choices):
        return rng.choice(choices) if rng.random() < chance else None

    def up_to(most):
        return rng.choice([0, min(most, 1), most]) if rng.random() < 0.2 else rng.randint(0, most)

    def axes():
        return "".join(axis if rng.random() < 0.6 else "1" for axis in "bhqk")[up_to(2) :]

    batch, kv_heads = rng.choice([0, 1, 2, 2, 3, 3, 4, 5]), rng.randint(1, 3)
    if not tiny:
        batch, kv_heads = rng.choice([(1, 1), (1, 1), (2, 1), (1, 2)])
    group = rng.choice([1, 1, 2] if size == "tiles" else [1, 2, 3, 4, 7])
    lengths = tuple(up_to(n) if tiny else rng.randint(1 + n // 5, n) for n in SIZES[size][0])
    head_dim = rng.choice(HEAD_DIMS)
    layout = rng.choice(["bhsd", "bshd", "sbhd", "thd"] if batch else ["bhsd", "sbhd"])
    fields = {"dims": (head_dim, sometimes(0.3, *HEAD_DIMS) or head_dim)}

    rooms = [[n] * batch for n in lengths]
    if layout == "thd":
        rooms = [rng.sample([n, *(up_to(n) for _ in range(batch - 1))], batch) for n in lengths]
        if rng.random() < 0.4:  # One long sequence among many short ones.
            batch += 6
            rooms = [
                rng.sample([n, *(up_to(min(n, 4)) for _ in range(batch - 1))], batch)
                for n in lengths
            ]
        fields["rooms"] = tuple(map(tuple, rooms))
    page_size = sometimes(0.12, 1, 5, 16, 64) if batch and lengths[1] else None
    for name, room in zip(("q_lens", "kv_lens"), rooms, strict=True):
        if rng.random() < 0.25 or (page_size and name == "kv_lens"):
            fields[name] = tuple(map(up_to, room))

    options = {
        "scale": sometimes(0.2, -0.1, 0.0, 0.05, 0.2),
        "causal": sometimes(0.4, True),
        "align": sometimes(0.3, "top_left"),
        "window": sometimes(0.3, tuple(sometimes(0.7, up_to(n)) for n in lengths[::-1])),
        "softcap": sometimes(0.2, 0.5, 3.0, 50.0),
        "dropout": sometimes(0.12, 0.1, 0.5),
        "return_lse": sometimes(0.4, True),
    }
    bias, mask = sometimes(0.3, axes()), sometimes(0.25, axes())
    late_bias = sometimes(0.1, axes())
    if late_bias:  # That call goes straight to the op, which spells these in other ways.
        options |= {"window": None, "dropout": None, "return_lse": None}
        options["reset_after"] = sometimes(0.5, int(bool(bias))) if mask else None
    if mask and not late_bias:
        fields["sparse"] = sometimes(0.5, "documents", "blocks", "noise")
    if not late_bias:
        options["score_mod"] = sometimes(0.12, bent)
    row = Row(
        batch=batch,
        heads=(kv_heads * group, kv_heads),
        lengths=lengths,
        layout=layout,
        options={name: x for name, x in options.items() if x is not None},
        bias=bias,
        # Only -inf: what finfo.min swallows in float32, float64 keeps.
        bias_fill=sometimes(0.3, "inf") if lengths[0] > 3 else None,
        float32_bias=rng.random() < 0.3,
        late_bias=late_bias,
        mask=mask,
        alibi=sometimes(0.2, "h", "bh"),
        sinks=rng.random() < 0.25,
        page_size=page_size,
        frozen=tuple(name for name in DIFFERENTIABLE if rng.random() < 0.2),
        **fields,
    )
    dtype = rng.choice([torch.float32, torch.float32, torch.bfloat16, torch.float16])
    return Case(size, row, dtype, rng.choice([1, 2, 2]), not page_size and rng.random() < 0.6)


def draw_arguments(case, seed):
    rng = random.Random(seed)
    call = arguments(case.row, case.dtype, seed=seed)
    return {name: _restrided(x, rng) if torch.is_tensor(x) else x for name, x in call.items()}


def with_nan_in_hidden_keys(call):
    """The same call, with NaN in each key and value that the mask hides from its whole sequence."""
    if "mask" not in call or call["layout"] == "thd" or call.keys() & {"page_table", "reset_after"}:
        return call
    mask = call["mask"].to_dense()
    mask = mask[(None,) * (4 - mask.dim())]
    seen = from_bhsd(mask.any(dim=(1, 2))[:, None, :, None], call["layout"])
    return call | {name: call[name].where(seen, torch.nan) for name in "kv"}


def _restrided(x, rng):
    """x in storage that ends at its last element, with junk in any gaps. It may be expanded."""
    if x.dtype == torch.int32 and rng.random() < 0.5:
        x = x.long()
    if rng.random() < 0.5 or not x.numel():
        return x
    order = list(range(x.dim()))
    if rng.random() < 0.5:
        rng.shuffle(order)
    strides, step = [0] * x.dim(), rng.choice([1, 1, 1, 2])
    for axis in reversed(order):
        strides[axis] = step
        step = step * x.shape[axis] + rng.choice([0, 0, 1, 8])
    start = rng.choice([0, 1, 3])
    span = start + 1 + sum((n - 1) * stride for n, stride in zip(x.shape, strides, strict=True))
    junk = torch.nan if x.is_floating_point() else -1
    x = x.new_full((span,), junk).as_strided(x.shape, strides, start).copy_(x)
    may_broadcast = x.dtype == torch.bool or (x.is_floating_point() and not x.isnan().any())
    if may_broadcast and x.dim() and rng.random() < 0.2:
        x = x.narrow(rng.choice(order[:-1] or order), 0, 1).expand(x.shape)
    return x
