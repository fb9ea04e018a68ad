"""Score functions, and what each must give: the reference, with that function as a plain bias."""

import torch

import attnfuse_ops
from tests.conformance.check import DIFFERENTIABLE, run
from tests.conformance.table import TABLE, arguments

# The others are for the ops alone, have a function already, or scores that float32 rounds away.
ROWS = {
    name: row
    for name, row in TABLE.items()
    if not (row.late_bias or "score_mod" in row.options or row.bias_fill == "min" or row.gain >= 10)
}


def check_score_mod(row, dtype, training, backend, device="cpu", attention=attnfuse_ops.attention):
    """A row, with a learned table of relative positions and a slope for each sequence."""
    call = arguments(row, dtype, device)
    q_len, kv_len = map(max, row.rooms) if row.rooms else row.lengths
    generator = torch.Generator().manual_seed(3)
    call["table"] = torch.randn(row.heads[0], q_len + kv_len, generator=generator).to(device)
    slopes = torch.rand(row.batch, generator=generator).to(device) / 16
    trained = [name for name in (*DIFFERENTIABLE, "table") if training and name in call]

    def with_function(table, **call):
        def score_mod(score, b, h, i, j):
            return score + table[h, i - j + kv_len] + slopes[b] * j

        return attention(**call, score_mod=score_mod, backend=backend)

    def with_bias(table, bias=0, **call):
        i, j = torch.arange(q_len, device=device)[:, None], torch.arange(kv_len, device=device)
        bias = bias + (table[:, i - j + kv_len] + slopes[:, None, None, None] * j)
        return attnfuse_ops.attention(**call, bias=bias, backend="reference")

    exact = {n: x.double() if n in (*DIFFERENTIABLE, "table") else x for n, x in call.items()}
    actual, expected = (
        run(with_function, call, trained, dtype),
        run(with_bias, exact, trained, dtype),
    )
    assert actual["out"].dtype == dtype
    assert actual["out"].is_contiguous()
    for name, want in expected.items():
        size = want.nan_to_num(0, 0, 0).abs().max().item() if want.numel() else 0
        allowed = {torch.float32: 64}.get(dtype, 4) * torch.finfo(dtype).eps * max(size, 1)
        torch.testing.assert_close(actual[name].double(), want, rtol=0, atol=allowed, msg=name)
