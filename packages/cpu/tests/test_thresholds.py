"""The accuracy rule on both sides of each size at which the kernel changes its way of working."""

import pytest

import attnfuse_cpu
from tests.conformance.check import DTYPES, check, on_threads
from tests.conformance.table import CAUSAL, Row

BUILDS = [name for name, runs_here in attnfuse_cpu.instruction_sets().items() if runs_here]
SKEWED = {"layout": "thd", "batch": 9, "rooms": 2 * ((3, 0, 300, 4, 4, 70, 1, 2, 260),)}

ROWS = {
    # The vectors of a tile, and the rows of its last register tile.
    **{
        f"{n}_tokens": Row(lengths=(n, n), layout="bshd")
        for n in (7, 8, 9, 15, 16, 17, 32, 33, 48, 49, 64, 65)
    },
    # The chunks of a head dim, and whether its rows can be read in place.
    **{f"dim_{n}": Row(lengths=(21, 50), dims=(n, n)) for n in (16, 30, 48, 64, 79, 80, 96, 144)},
    # Rows or tiles.
    **{
        f"{m}_queries_{n}_keys": Row(lengths=(m, n), sinks=True, options=CAUSAL)
        for m, n in ((4, 192), (5, 192), (8, 192), (8, 193), (9, 193))
    },
    # Groups of queries: each width of the last, each way to share prefetching, and too many.
    **{
        f"{m}_queries_dim_{dim}": Row(lengths=(m, 450), dims=(dim, dim), sinks=True, options=CAUSAL)
        for dim, counts in {
            32: (2, 3, 5, 6, 7, 10, 11, 12, 13),
            64: (12, 13, 16, 17),
            96: (9, 14, 15),
            128: (16, 17, 19, 22, 24, 25),
        }.items()
        for m in counts
    },
    "groups_with_terms": Row(
        heads=(6, 2), lengths=(4, 700), dims=(64, 32), bias="bhqk", mask="b11k", alibi="bh"
    ),
    "groups_in_pages": Row(
        heads=(5, 1), lengths=(2, 900), dims=(64, 64), page_size=16, kv_lens=(900, 333)
    ),
    # Values that lie a page apart, in place or copied.
    **{
        f"{m}_queries_on_crowded_values": Row(
            heads=(8, 8), lengths=(m, 100), dims=(32, 128), layout="bshd"
        )
        for m in (24, 25)
    },
    # Values in place or copied, and one task or two to a KV head's gradients.
    **{f"{m}_queries": Row(batch=8, lengths=(m, 100)) for m in (128, 129, 256, 257, 384, 385)},
    "alone_under_a_window": Row(batch=8, lengths=(20, 400), options={"window": (9, 0)}),
    "alone_with_unseen_keys": Row(lengths=(20, 400), options={**CAUSAL, "align": "top_left"}),
    # Heads interleaved, or one after another.
    **{
        f"{m}_queries_{n}_keys_bshd": Row(heads=(3, 3), lengths=(m, n), layout="bshd", sinks=True)
        for m, n in ((1, 767), (1, 768), (16, 1200), (17, 800), (64, 800), (65, 800))
    },
    "several_visits": Row(batch=8, heads=(6, 2), lengths=(2, 1600), layout="bshd", sinks=True),
    "interleaved_uneven": Row(
        batch=3, heads=(4, 2), lengths=(2, 2000), layout="bshd", kv_lens=(2000, 0, 500), mask="b11k"
    ),
    # Sequences with different numbers of tasks, and sums that are kept for each query.
    "skewed": Row(**SKEWED, sinks=True, alibi="bh", frozen=(), options=CAUSAL),
    "skewed_bias_of_queries": Row(**SKEWED, sinks=True, bias="bhq1"),
    "skewed_bias_of_heads": Row(**SKEWED, sinks=True, bias="h11"),
    "mask_of_queries": Row(lengths=(200, 300), mask="q1", options={"window": (64, 0)}),
}


@pytest.mark.sweep(at_least=60)
@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
@pytest.mark.parametrize("row", ROWS.values(), ids=ROWS)
def test_a_row(row, dtype, threads, build, monkeypatch):
    monkeypatch.setenv("ATTNFUSE_CPU_ISA", build)
    with on_threads(threads):
        check(row, dtype, row.page_size is None, "cpu")


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
@pytest.mark.parametrize(
    "more",
    [{"options": CAUSAL}, {"options": {"window": (90, 0)}}, {"options": CAUSAL, "bias": "qk"}],
)
def test_many_threads_take_turns_at_one_head(more, dtype):
    """Short tasks leave before the long ones ahead of them, and later tasks must still wait."""
    with on_threads(16):
        check(Row(batch=1, heads=(2, 1), lengths=(600, 600), **more), dtype, True, "cpu")
