"""Each private name of torch still does what we use it for."""

import torch

from attnfuse_triton.torch_private import OperatorWatcher


def test_a_watcher_sees_allocations_views_and_work():
    x, seen = torch.ones(2), []
    with OperatorWatcher(lambda op, result: seen.append((op.overloadpacket, op.is_view))):
        x.new_empty(2).view(1, 2).zero_()
    aten = torch.ops.aten
    assert seen == [(aten.new_empty, False), (aten.view, True), (aten.zero_, False)]
