"""A step's linear layers, against torch's."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from attnfuse_inductor.decoding.linear import linear


@pytest.fixture(autouse=True)
def _four_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)


@pytest.mark.parametrize("outputs", [512, 514, 513])
@pytest.mark.parametrize("rows", [(), (1, 1), (3, 2), (16,), (17,), (0,)], ids=str)
@pytest.mark.parametrize("has_bias", [True, False])
def test_it_is_torchs_linear(outputs, rows, has_bias):
    x, weight = torch.randn(*rows, 2, 512)[..., 1, ::2], torch.randn(outputs, 256) / 16
    bias = torch.randn(2 * outputs)[::2] if has_bias else None
    found = linear(x, weight, bias)
    torch.testing.assert_close(found, torch.nn.functional.linear(x, weight, bias))
    assert found.is_contiguous()


@pytest.mark.parametrize(("rows", "op"), [(16, "bmm"), (17, "mm")])
def test_only_few_rows_are_split(rows, op):
    with FlopCounterMode(display=False) as counter:
        linear(torch.randn(rows, 256), torch.randn(512, 256))
    assert [*counter.get_flop_counts()["Global"]] == [getattr(torch.ops.aten, op)]
