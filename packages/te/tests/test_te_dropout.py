"""Dropout in `DotProductAttention`: modes, checkpointing and RNG trackers."""

import contextlib
import copy

import pytest
import torch
from torch.testing import assert_close

from attnfuse_te import DotProductAttention


class StatesTracker:
    """What TE and Megatron do for a GPU's generator, for the CPU's."""

    def seed(self, seed):
        self.state = torch.Generator().manual_seed(seed).get_state()

    @contextlib.contextmanager
    def fork(self):
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(self.state)
            yield
            self.state = torch.get_rng_state()


TRACKER = StatesTracker()


def get_tracker():
    return TRACKER


def weights(compiler=None, recompute=False, seed=0, tracker_seed=0, module=None, **settings):
    """The weights of two calls, as forward used them. Backward must have used the same."""
    module = module or DotProductAttention(2, 16, None, 0.5, "bshd", "no_mask", **settings)

    def twice(q, v, w):
        return [module(q, q, x, checkpoint_core_attention=recompute) for x in (v, w)]

    torch._dynamo.reset()
    run = torch.compile(twice, backend=compiler, fullgraph=True) if compiler else twice
    eye = torch.eye(16)[None, :, None].repeat(1, 1, 2, 1)
    values = [eye.clone().requires_grad_() for _ in range(2)]
    torch.manual_seed(seed)
    TRACKER.seed(tracker_seed)
    outs = [out.view(1, 16, 2, 16) for out in run(torch.zeros_like(eye), *values)]
    for out, grad in zip(outs, torch.autograd.grad(outs, values, [eye, eye]), strict=True):
        assert_close(grad.transpose(1, 3), out)
    return torch.stack(outs).detach()


def test_it_drops_in_training_alone():
    dropped = weights()
    assert dropped.unique().tolist() == [0, 2 / 16]
    assert 0.4 < (dropped == 0).float().mean() < 0.6
    module = DotProductAttention(2, 16, None, 0.5, "bshd", "no_mask").eval()
    assert weights(module=module).unique().tolist() == [1 / 16]


@pytest.mark.parametrize("getter", [None, get_tracker])
@pytest.mark.parametrize(
    ("compiler", "recompute"),
    [(None, True), ("aot_eager", False), ("aot_eager", True), ("inductor", True)],
)
def test_compiling_and_checkpointing_drop_the_same(compiler, recompute, getter):
    expected = weights(get_rng_state_tracker=getter)
    assert not torch.equal(*expected)
    assert_close(weights(compiler, recompute, get_rng_state_tracker=getter), expected)


def test_the_tracker_takes_the_place_of_torchs_generator():
    tracked = {"get_rng_state_tracker": get_tracker}
    first = weights(**tracked, seed=1)
    assert torch.equal(torch.get_rng_state(), torch.Generator().manual_seed(1).get_state())
    assert torch.equal(weights(**tracked, seed=2), first)
    assert not torch.equal(weights(**tracked, tracker_seed=3), first)

    module = copy.deepcopy(DotProductAttention(2, 16, None, 0.5, "bshd", "no_mask", **tracked))
    assert torch.equal(weights(module=module, seed=4), first)


def test_sequence_parallel_leaves_the_tracker_to_the_caller():
    settings = {"get_rng_state_tracker": get_tracker, "sequence_parallel": True}
    assert torch.equal(weights(**settings, seed=5), weights(seed=5))


def test_checkpointing_keeps_nothing_but_its_inputs():
    def kept(recompute):
        saved = []
        q = torch.randn(8, 1, 2, 16, requires_grad=True)
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            DotProductAttention(2, 16)(q, q, q, checkpoint_core_attention=recompute)
        return [x for x in saved if x.numel() and x.data_ptr() != q.data_ptr()]

    assert kept(False) and not kept(True)
