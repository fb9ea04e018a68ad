"""A first verdict on each backend. `tools/gpu_check` runs these before any other test.

It reads the backend's name from the start of a case's id.
"""

import contextlib

import pytest
import torch

from tests.conformance import interpreter
from tests.conformance.check import check
from tests.conformance.cudnn_model import modelled_gpu
from tests.conformance.devices import DEVICE, REHEARSAL, needs_gpu, needs_gpu_or_rehearsal
from tests.conformance.long_cases import LONG_ROWS, trains
from tests.conformance.score_mod_cases import check_score_mod
from tests.conformance.table import TABLE

pytestmark = needs_gpu_or_rehearsal

NAMES = ["causal", "softcap_window_sinks", "packed", "decode", "paged_decode"]
SHORT_ROWS = TABLE | {"softcap_window_sinks": TABLE["softcap_window"]}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("backend", ["cudnn", "triton", "sdpa", "fa4"])
def test_backend(backend, name, monkeypatch):
    row = (SHORT_ROWS if REHEARSAL else LONG_ROWS)[name]
    if REHEARSAL and backend == "triton":
        interpreter.hurry(monkeypatch)
    with modelled_gpu() if REHEARSAL and backend == "cudnn" else contextlib.nullcontext():
        check(row, torch.bfloat16, trains(row), backend, DEVICE)


@needs_gpu
@pytest.mark.parametrize("backend", ["flex"])
def test_score_mod(backend):
    check_score_mod(LONG_ROWS["causal"], torch.float16, True, backend, DEVICE)
