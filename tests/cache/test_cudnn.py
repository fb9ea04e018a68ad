"""Chunked prefill on the cuDNN backend, around a model of cuDNN. It leaves decoding to Triton."""

import pytest
import torch

from tests.cache.harness import as_on_a_device, check_decoding, over_the_kinds
from tests.conformance.cudnn_model import modelled_gpu


@over_the_kinds
@pytest.mark.parametrize("variant", ["plain", "window", "softcap", "sinks", "alibi"])
def test_equals_a_full_pass(variant, paging, monkeypatch):
    as_on_a_device(monkeypatch)
    with modelled_gpu():
        check_decoding("cudnn", variant, paging, torch.float16, steps=[20, 17])
