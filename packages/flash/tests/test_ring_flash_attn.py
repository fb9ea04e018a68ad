"""The real ring-flash-attn, unedited, over gloo, against attention in one process."""

import datetime
import importlib
import os
import sys

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import attnfuse_flash
from attnfuse_core import UnsupportedError
from packages.flash.tests import by_the_book

RANKS, LENGTHS = 3, [12, 36, 24]
OFFSETS = torch.tensor([0, *LENGTHS]).cumsum(0).int()


def contiguous(tokens, rank):
    return tokens.chunk(RANKS)[rank]


def zigzag(tokens, rank):
    chunks = tokens.chunk(2 * RANKS)
    return torch.cat([chunks[rank], chunks[-1 - rank]])


def stripe(tokens, rank):
    return tokens[rank::RANKS]


def compare(call, mine, lengths, causal, dtype=torch.bfloat16):
    """`call` takes and gives packed tokens, and `mine` lists this rank's."""
    torch.manual_seed(0)
    *qkv, grad = (torch.randn(sum(lengths), heads, 16).to(dtype) for heads in (4, 2, 2, 4))
    whole = [x.double().requires_grad_() for x in qkv]
    sequences = zip(*(x.split(lengths) for x in whole), strict=True)
    expected = torch.cat([by_the_book.attend(*x, 0, causal=causal)[0] for x in sequences])
    wanted = expected, *torch.autograd.grad(expected, whole, grad.double())

    local = [x[mine].requires_grad_() for x in qkv]
    out = call(*local, causal=causal)
    got = out, *torch.autograd.grad(out, local, grad[mine])
    tolerance = 2e-5 if dtype == torch.float32 else 2e-2
    for x, y in zip(got, wanted, strict=True):
        assert_close(x.double(), y[mine], rtol=tolerance, atol=tolerance)


def shares(share, lengths, rank):
    return torch.cat([share(x, rank) for x in torch.arange(sum(lengths)).split(lengths)])


def dense(rank, function, share, causal, **more):
    def call(*qkv, causal):
        return function(*(x.unflatten(0, (2, -1)) for x in qkv), causal=causal).flatten(0, 1)

    compare(call, shares(share, [24, 24], rank), [24, 24], causal, **more)


def varlen(rank, function, share, causal):
    def call(*qkv, causal):
        return function(*qkv, OFFSETS // RANKS, max(LENGTHS) // RANKS, causal=causal)

    compare(call, shares(share, LENGTHS, rank), LENGTHS, causal)


def llama3(rank, ring, causal, dtype):
    *sizes, keys = ring.llama3_flash_attn_prepare_cu_seqlens(OFFSETS, causal, rank, RANKS)

    def call(*qkv, causal):
        return ring.llama3_flash_attn_varlen_func(*qkv, *sizes, 2, keys, causal=causal)

    compare(call, contiguous(torch.arange(sum(LENGTHS)), rank), LENGTHS, causal, dtype)


def on_a_rank(rank, ring, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store, datetime.timedelta(minutes=2), RANKS, rank)
    for causal in (False, True):
        dense(rank, ring.ring_flash_attn_func, contiguous, causal)
        varlen(rank, ring.ring_flash_attn_varlen_func, contiguous, causal)
        llama3(rank, ring, causal, torch.bfloat16)
    dense(rank, ring.zigzag_ring_flash_attn_func, zigzag, True)
    dense(rank, ring.stripe_flash_attn_func, stripe, True)
    varlen(rank, ring.zigzag_ring_flash_attn_varlen_func, zigzag, True)

    with pytest.raises(UnsupportedError, match="Use bfloat16"):
        llama3(rank, ring, True, torch.float32)
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_outputs_and_gradients_match_one_process(tmp_path):
    attnfuse_flash.stand_in()
    arguments = importlib.import_module("ring_flash_attn"), (tmp_path / "store").as_uri()
    torch.multiprocessing.start_processes(on_a_rank, arguments, RANKS, start_method="fork")
