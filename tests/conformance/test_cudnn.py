"""The cuDNN backend around a model of cuDNN. test_cudnn_gpu.py runs the same cases on a GPU."""

import pytest
import torch

from attnfuse_cudnn import spec
from tests.conformance import fp8_cases
from tests.conformance.cudnn_cases import (
    ROWS,
    VIEWS,
    check_dropout,
    check_row,
    check_views,
    over_the_rows,
)
from tests.conformance.cudnn_model import modelled_gpu
from tests.conformance.first_use_cases import check_first_use
from tests.conformance.table import arguments


@over_the_rows
def test_exact_plans(row, dtype, training):
    with modelled_gpu():
        check_row(row, dtype, training, "cpu")


@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("row", ROWS.values(), ids=ROWS)
def test_bucketed_plans(row, training, monkeypatch):
    monkeypatch.setattr(spec, "EXACT_LENGTHS", 0)
    with modelled_gpu():
        check_row(row, torch.bfloat16, training, "cpu")


@pytest.mark.parametrize("name", ["packed_causal", "packed_with_gaps", "packed_three"])
def test_packed_with_padded_statistics(name):
    with modelled_gpu(arch=80):
        check_row(ROWS[name], torch.float16, True, "cpu")


@pytest.mark.parametrize("exact_lengths", [0, 4])
@pytest.mark.parametrize("length", [128, 77])
def test_dropout(length, exact_lengths, monkeypatch):
    monkeypatch.setattr(spec, "EXACT_LENGTHS", exact_lengths)
    with modelled_gpu():
        check_dropout(length, "cpu")


@pytest.mark.parametrize(("arch", "exact_lengths"), [(90, 4), (90, 0), (100, 4)])
@pytest.mark.parametrize("row", fp8_cases.ROWS.values(), ids=fp8_cases.ROWS)
def test_fp8(row, arch, exact_lengths, monkeypatch):
    monkeypatch.setattr(spec, "EXACT_LENGTHS", exact_lengths)
    with modelled_gpu(arch):
        fp8_cases.check_fp8(row, "cudnn", fp8_cases.FP8)


@pytest.mark.parametrize("name", VIEWS)
def test_views(name):
    with modelled_gpu():
        check_views(name, "cpu")


@pytest.mark.parametrize(("arch", "token_stride"), [(90, 3 * 4 * 32), (120, 4 * 32)])
def test_only_sm120_copies_packed_views(arch, token_stride):
    with modelled_gpu(arch) as built:
        check_views("packed_qkv", "cpu")
    assert {x.strides[2] for x in built[-1].operands if x.name in ("q", "k", "v")} == {token_stride}


@pytest.mark.sweep(each=["dtype", "training"], at_least=16)
@over_the_rows
def test_it_passes_its_check_at_first_use(row, dtype, training, tmp_path):
    call = arguments(row, dtype)
    with modelled_gpu():
        check_first_use(call, call.keys() - row.frozen if training else (), "cudnn", tmp_path)


@pytest.mark.sweep(each=["arch"], at_least=4)
@pytest.mark.parametrize("arch", [90, 100])
@pytest.mark.parametrize("row", fp8_cases.ROWS.values(), ids=fp8_cases.ROWS)
def test_fp8_passes_its_check_at_first_use(row, arch, tmp_path):
    with modelled_gpu(arch):
        check_first_use(fp8_cases.quantized(row, "cpu")[0], (), "cudnn", tmp_path)
