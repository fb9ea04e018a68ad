"""Saved activations that leave, and come back as other tensors."""

import torch

import attnfuse_ops
from tests.conformance.check import DIFFERENTIABLE, run
from tests.conformance.table import TABLE, arguments


class Spoiling(torch.autograd.graph.saved_tensors_hooks):
    """Offloads copies, and can then spoil the originals: backward must not go around the hooks."""

    def __init__(self):
        self.originals = []
        super().__init__(self.pack, self.unpack)

    def pack(self, x):
        self.originals.append(x.data)
        return x.device, x.detach().to("cpu", copy=True)

    def unpack(self, saved):
        device, x = saved
        return x.to(device)

    def spoil(self):
        for x in self.originals:
            x.zero_()


HOOKS = {
    "save_on_cpu": torch.autograd.graph.save_on_cpu,
    "pinned": lambda: torch.autograd.graph.save_on_cpu(pin_memory=True),
    "spoiling": Spoiling,
}
ROWS = ("everything", "dropout_packed", "fused_qkv")


def check_offloading(name, hooks, compiler, dtype, device):
    attention = attnfuse_ops.attention
    if compiler:
        attention = torch.compile(attention, fullgraph=True, backend=compiler)

    def offloaded(**call):
        with (context := HOOKS[hooks]()):
            outputs = attention(**call)
        outputs = tuple(x.clone() for x in (outputs if isinstance(outputs, tuple) else [outputs]))
        if isinstance(context, Spoiling):
            assert len(context.originals) >= 5  # q, k, v, out and lse
            context.spoil()
        return outputs

    def results(function):
        call = arguments(TABLE[name], dtype, device)
        return run(function, call, [name for name in DIFFERENTIABLE if name in call], dtype)

    # A GPU adds in no fixed order.
    exact = {"rtol": 0, "atol": 0} if device == "cpu" else {"rtol": 2e-3, "atol": 2e-3}
    torch.testing.assert_close(results(offloaded), results(attnfuse_ops.attention), **exact)
