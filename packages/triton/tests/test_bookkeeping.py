"""The bookkeeping kernels compile for each architecture, and launch. tests/cache runs them."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from attnfuse_core import Options, Problem, Tensors
from attnfuse_triton import bookkeeping, direct
from attnfuse_triton.kernels import append, placement
from packages.triton.tests.ahead import compile_launch, disassemble
from packages.triton.tests.stub_driver import launches_seen, problem_of, stub_gpu

PLAIN = dict.fromkeys(["key_scales", "value_scales", "key_centers", "dropped", "window"])
PLAIN["max_rollback"] = 0
STORAGES = {"int8_window": torch.int8, "e4m3_window": torch.float8_e4m3fn}


def launches(kind, tokens=1):
    """Those of a step, and then that of checking the call that it makes."""

    def empty(*shape, dtype=torch.int64):
        return torch.empty(shape, dtype=dtype, device="meta")

    dtype = torch.float8_e4m3fn if kind == "fp8_slots" else torch.bfloat16
    k, slots, options = empty(8, 2, tokens, 128, dtype=dtype), empty(8), Options()
    new, pool, table = Tensors(k, k, k), empty(8, 2, 4097, 128, dtype=dtype), None
    if kind in ("packed_paged", *STORAGES):
        k, offsets, lens = empty(8 * tokens, 2, 128, dtype=dtype), empty(9).int(), empty(8)
        new = Tensors(k, k, k, (), None, None, None, lens, lens, offsets, offsets)
        options = Options("thd", max_seqlen_q=tokens, max_seqlen_kv=tokens)
        pool, table = empty(1000, 2, 16, 128, dtype=dtype), empty(8, 256)
    elif kind == "fp8_slots":
        new = new._replace(descale=empty(3, dtype=torch.float32))
    else:
        slots = None
    cache = SimpleNamespace(keys=pool, values=pool, lengths=empty(8), table=table, max_len=4096)
    vars(cache).update(PLAIN)
    if kind in STORAGES:
        pool, scales = pool.to(STORAGES[kind]), empty(1000, 2, 16, 1, dtype=torch.float32)
        vars(cache).update(keys=pool, values=pool, key_scales=scales, value_scales=scales)
        vars(cache).update(dropped=empty(8), window=31, key_centers=empty(8, 2, 128).float())
        options = options._replace(window_left=31)
    found = []
    with mock.patch.object(direct, "run", lambda _, plan, x, xs: found.extend(plan(x, *xs))):
        step = bookkeeping.place(cache, slots, Problem.of(new, options), new, 4096)
        pages = None if slots is None else step.page_table(4096)
        step.write(clear=kind != "fp8_slots")
        step.commit()
        call = new._replace(k=pool, v=pool, kv_lens=step.ends, page_table=pages, cu_seqlens_kv=None)
        bookkeeping.check_contents(Problem.of(call, options), call)
    return found


@pytest.mark.sweep(always=lambda kind, arch: (kind, arch) == ("packed_paged", 90))
@pytest.mark.parametrize("arch", [80, 90, 100])
@pytest.mark.parametrize("kind", ["contiguous", "fp8_slots", "packed_paged", *STORAGES])
def test_machine_code(kind, arch):
    place, write, commit, check = kernels = [compile_launch(x, arch) for x in launches(kind)]
    assert [disassemble(kernel).stack for kernel in (write, commit)] == [0, 0]
    assert "STG.E.128" in disassemble(write).sass
    asserts = [kernel.asm["ttir"].count("tt.assert") for kernel in kernels]
    assert (
        asserts[1:3] == [0, 0] and 0 < asserts[0] <= 7 + (kind in STORAGES) and 0 < asserts[3] <= 5
    )
    assert "__assertfail" in place.asm["ptx"] and "__assertfail" in check.asm["ptx"]


def test_a_step_reaches_the_driver_as_three_launches():
    k, pool = torch.empty(2, 1, 1, 8), torch.empty(2, 1, 9, 8)
    cache = SimpleNamespace(
        keys=pool, values=pool, lengths=torch.zeros(2).long(), table=None, max_len=8, **PLAIN
    )
    kernels = [placement.place, append.write, append.commit]
    with stub_gpu(), launches_seen(kernels) as seen:
        step = bookkeeping.place(
            cache, None, problem_of(new := Tensors(k, k, k), Options()), new, 8
        )
        step.write(clear=True)
        step.commit()
    assert [kernel.name for kernel, *_ in seen] == ["place", "write", "commit"]


def test_a_new_length_compiles_nothing():
    def hashes(tokens):
        return [compile_launch(launch, 90).hash for launch in launches("packed_paged", tokens)]

    assert hashes(1) == hashes(16) == hashes(1001)
