"""The whole table on the Triton kernels, in Triton's interpreter."""

import pytest
import torch

import attnfuse_ops
from attnfuse_core.sparse import BLOCK
from attnfuse_triton.tiles import Tile
from tests.conformance import flash_cases, interpreter
from tests.conformance.check import DTYPES, check
from tests.conformance.first_use_cases import check_first_use
from tests.conformance.stored_cases import ROWS, STORAGES, check_stored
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


@pytest.mark.sweep(each=["storage"], at_least=18)
@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("row", ROWS.values(), ids=ROWS)
def test_stored_keys(row, storage, monkeypatch):
    interpreter.hurry(monkeypatch)
    monkeypatch.setattr("attnfuse_triton.launch.tile_for", whole_sequences)
    check_stored(row, *STORAGES[storage], "triton")


@pytest.mark.parametrize("storage", [torch.int8, torch.float8_e4m3fn])
def test_every_byte_is_read_as_torch_reads_it(storage):
    v = torch.arange(256, dtype=torch.uint8).view(storage).view(1, 1, 1, 256)
    q = torch.zeros(1, 1, 1, 16, dtype=torch.float16)
    out = attnfuse_ops.attention(q, v[..., :16], v, descale=(1, 1, 0.5), backend="triton")
    torch.testing.assert_close(out, v.half() / 2, rtol=0, atol=0, equal_nan=True)


@pytest.mark.sweep(each=[])
@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
@pytest.mark.parametrize("name", ["causal", "decode_everything", "packed", "dropout"])
def test_it_passes_its_check_at_first_use(name, dtype, monkeypatch, tmp_path):
    interpreter.hurry(monkeypatch)
    monkeypatch.setattr("attnfuse_triton.launch.tile_for", whole_sequences)
    call = arguments(TABLE[name], dtype)
    check_first_use(call, call.keys(), "triton", tmp_path)


@pytest.mark.sweep(at_least=3)
@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("store", flash_cases.STORES)
def test_flash_attns_left_padding_is_never_read(store, queries, monkeypatch):
    interpreter.hurry(monkeypatch)
    flash_cases.force(monkeypatch, "triton")
    flash_cases.check_left_padding(store, queries, dtype=torch.float16, heads=(2, 1))


def test_one_split_gives_the_same_bits_in_any_batch(monkeypatch):
    interpreter.hurry(monkeypatch)
    flash_cases.force(monkeypatch, "triton")
    flash_cases.check_same_bits("block_table", 1, 800, heads=(2, 1))
