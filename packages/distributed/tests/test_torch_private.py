"""On a group of one rank. tests/distributed runs the same ops between processes."""

import sys

import pytest
import torch
import torch.distributed as dist

from attnfuse_distributed.torch_private import collectives

OPS = {
    "all_to_all": lambda x, group: collectives.all_to_all_single(x, [2], [2], group),
    "all_gather": lambda x, group: collectives.all_gather_into_tensor(x, 1, group),
    "reduce_scatter": lambda x, group: collectives.reduce_scatter_tensor(x, "sum", 1, group),
}


@pytest.fixture(scope="module")
def group():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD.group_name
    dist.destroy_process_group()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", OPS)
def test_a_collective_gives_a_plain_tensor_with_a_gradient(group, name, compiled):
    def run(x):
        started = OPS[name](x, group)
        return type(started) is torch.Tensor, collectives.wait_tensor(started)

    x, upstream = torch.randn(2, 3, requires_grad=True), torch.randn(2, 3)
    is_plain, out = (torch.compile(run, backend="aot_eager", fullgraph=True) if compiled else run)(
        x
    )
    assert is_plain and torch.equal(out, x) and out.data_ptr() != x.data_ptr()
    assert torch.equal(torch.autograd.grad(out, x, upstream)[0], upstream)
