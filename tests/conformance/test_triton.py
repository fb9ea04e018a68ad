"""The whole table on the Triton kernels, in Triton's interpreter."""

import pytest
import torch

from attnfuse_core.sparse import BLOCK
from attnfuse_triton.tiles import Tile
from tests.conformance import interpreter
from tests.conformance.check import DTYPES, check
from tests.conformance.first_use_cases import check_first_use
from tests.conformance.table import TABLE, arguments

pytestmark = interpreter.MARKS


def whole_sequences(problem, stage):
    """The interpreter's time goes by the number of tiles, and hardly by their size."""
    rows = problem.q_len * (problem.group if stage == "decode" else 1)
    most = BLOCK if problem.has("sparse_queries") else 1024
    rows, keys = (1 << (min(max(n, 16), most) - 1).bit_length() for n in (rows, problem.kv_len))
    return Tile(keys, rows, 4, 1) if stage == "grad_keys" else Tile(rows, keys, 4, 1)


@pytest.mark.sweep(each=["dtype"], at_least=36)
@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
@pytest.mark.parametrize("row", TABLE.values(), ids=TABLE)
def test_triton(row, dtype, monkeypatch):
    interpreter.hurry(monkeypatch)
    # float16 crosses the edges of tiles: those of sm90, but for the many small ones of a bias.
    if dtype != torch.float16:
        monkeypatch.setattr("attnfuse_triton.launch.tile_for", whole_sequences)
    elif row.bias:
        interpreter.use_tile(monkeypatch, Tile(128, 128, 4, 1, descriptors=True))
    # Training runs the same forward kernel as inference, and checks its outputs too.
    training = row.page_size is None and max(row.dims) <= 256
    check(row, dtype, training, "triton", draws=4)


@pytest.mark.sweep(each=[])
@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
@pytest.mark.parametrize("name", ["causal", "decode_everything", "packed", "dropout"])
def test_it_passes_its_check_at_first_use(name, dtype, monkeypatch, tmp_path):
    interpreter.hurry(monkeypatch)
    monkeypatch.setattr("attnfuse_triton.launch.tile_for", whole_sequences)
    call = arguments(TABLE[name], dtype)
    check_first_use(call, call.keys(), "triton", tmp_path)
