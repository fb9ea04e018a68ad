"""The host's side: refusals, the table of tiles, and the tuner."""

import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton

import attnfuse_triton
from attnfuse_core import Gpu, Problem, refusals_of
from attnfuse_triton import tile_table, tune, versions
from attnfuse_triton.kernels.blocks import part_widths
from attnfuse_triton.tiles import STAGES, TILES, TableKey, Tile, row_for

H100 = Problem(
    torch.device("cuda"), torch.bfloat16, 2, 8, 2, 512, 512, 128, 128, 0.1, gpu=Gpu(90, None, False)
)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"device": torch.device("cpu"), "gpu": None, "backend": "triton"}, "not on cpu"),
        ({"gpu": Gpu(75, None, False)}, "sm80 or later"),
        ({"gpu": None}, "NVIDIA"),
        ({"dtype": torch.float64}, "float64"),
        ({"head_dim": 577}, "above 576"),
        ({"v_head_dim": 257, "gradients": ("q",)}, "above 256 in training"),
        ({"page_size": 16, "gradients": ("q",)}, "gradients with paged"),
        ({"batch": 2**16, "q_len": 2**20}, "more tiles"),
    ],
)
def test_refusals(change, reason):
    assert refusals_of(attnfuse_triton, H100) == []
    (refusal,) = refusals_of(attnfuse_triton, H100._replace(**change))
    assert reason in refusal


def test_an_old_triton_is_refused(monkeypatch):
    assert triton.__version__.startswith("{}.{}.".format(*versions.installed()))
    monkeypatch.setattr(versions, "installed", lambda: (3, 5))
    assert refusals_of(attnfuse_triton, H100) == ["needs triton 3.6 or later, and found 3.5"]


@pytest.mark.parametrize(
    ("version", "numpy", "refused"),
    [((3, 6), "2.3.5", False), ((3, 6), "2.4.0", True), ((3, 7), "2.4.0", False)],
)
def test_the_interpreter_needs_a_numpy_that_it_knows(version, numpy, refused, monkeypatch):
    monkeypatch.setattr(versions, "installed", lambda: version)
    monkeypatch.setattr("numpy.__version__", numpy)
    assert ["older than 2.4" in x for x in versions.refusals(interpreting=True)] == [True] * refused
    assert versions.refusals(interpreting=False) == []


def test_cpu_attention_does_not_import_triton():
    script = """
import sys, torch, attnfuse_ops
x = torch.randn(1, 1, 4, 8)
attnfuse_ops.attention(x, x, x)
assert "attnfuse_triton" in sys.modules
assert not [name for name in sys.modules if name.startswith("attnfuse_triton.kernels")]
assert "triton" not in sys.modules
"""
    paths = f"import sys; sys.path[:] = {sys.path!r}"
    subprocess.run([sys.executable, "-c", paths + script], check=True)


@pytest.mark.parametrize("bits", [16, 32])
def test_parts_cover_every_head_dim(bits):
    for dim in range(577):
        *whole, last = widths = part_widths(dim, bits)
        assert sum(whole) < max(dim, 1) <= sum(widths)
        assert all(width == widths[0] for width in whole)
        assert all(width >= 16 and width.bit_count() == 1 for width in (widths[0], last))


@pytest.mark.parametrize("dim", [80, 96, 160, 192, 576])
def test_common_head_dims_are_not_padded(dim):
    first, second = part_widths(dim, 16)
    assert first + second == dim


@pytest.mark.parametrize(("arch", "rows"), [(80, 80), (89, 86), (90, 90), (103, 100), (120, 86)])
def test_every_chip_has_tiles(arch, rows):
    for dtype in (torch.float16, torch.float32):
        for dim in (1, 65, 256, 576):
            gpu = Gpu(arch, None, False)
            row = row_for(H100._replace(gpu=gpu, dtype=dtype, head_dim=dim, v_head_dim=dim))
            assert row.arch == rows
            assert tuple(TILES[row]) == (STAGES if dim <= 256 else STAGES[:2])


def test_the_tuner_writes_the_table_as_it_is():
    assert tune.source_of(TILES) == Path(tile_table.__file__).read_text()


def test_the_tuner_finds_the_cheapest_tile():
    best = Tile(128, 32, 8, 4, descriptors=True, registers=168)

    def cost(tile):
        apart = sum(abs(math.log2((a + 1) / (b + 1))) for a, b in zip(tile, best, strict=True))
        return math.inf if tile.step == 256 else 1 + apart

    assert tune.descend(Tile(64, 256, 4, 2), TableKey(90, 16, 128), cost) == best


def test_the_tuner_says_that_it_needs_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "needs a GPU" in tune.main([])
