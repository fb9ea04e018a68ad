"""Runs the cuDNN backend on CPU tensors, with a model in place of cuDNN's own kernels.

All else is the real thing: rules, graphs, staging, and the C++ kernels in their CPU loop. The model
sees what cuDNN sees, a graph and bare addresses, and follows cudnn-frontend's headers. Wherever
they promise nothing it does the worst: padding is multiplied in, and idle rows come out as NaN.
"""

import contextlib
import ctypes
import dataclasses
import math
from types import SimpleNamespace
from unittest import mock

import torch

import attnfuse_cudnn
from attnfuse_core import Gpu, as_bhsd
from attnfuse_cudnn import _native, plans, spec
from attnfuse_ops.runtime import backends
from attnfuse_ops.runtime.plans import forget as forget_calls

LOG2_E = math.log2(math.e)
OPS = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
    "abs": torch.abs,
    "tanh": torch.tanh,
    "tanh_gradient": lambda gradient, x: gradient * (1 - x.tanh() ** 2),
    "row": lambda x: torch.arange(x.shape[-2])[:, None],
    "column": lambda x: torch.arange(x.shape[-1]),
}


@contextlib.contextmanager
def modelled_gpu(arch=90, cudnn=92400, build=None):
    """Within it, backend="cudnn" takes CPU tensors. It yields the list of graphs built."""
    built = []

    def on_gpu(function):
        gpu = {"device": torch.device("cuda", 0), "gpu": Gpu(arch, cudnn)}
        return lambda problem, *rest: function(problem._replace(**gpu), *rest)

    def recorded_build(graph, spec):
        built.append(graph)
        return build(graph, spec) if build else ModelPlan(graph)

    def checked_run(plan, operands, stream, run=plans.ExecutionPlan.run):
        check_bindings(plan, operands)
        run(plan, operands, stream)

    def remembering_spec(plan, spec, variant, init=plans.ExecutionPlan.__init__):
        plan.spec = spec
        init(plan, spec, variant)

    names = {*attnfuse_cudnn.__all__} - {"SUPPORT"}
    functions = {name: on_gpu(getattr(attnfuse_cudnn, name)) for name in names}
    support = dataclasses.replace(attnfuse_cudnn.SUPPORT, device_types=("cpu",))
    backends.backend_names()
    with (
        mock.patch.dict(backends._BACKENDS, cudnn=SimpleNamespace(SUPPORT=support, **functions)),
        mock.patch.object(_native, "driver_version", lambda: _native.RUNTIME_VERSION),
        mock.patch.object(plans, "build", recorded_build),
        mock.patch.object(plans.ExecutionPlan, "__init__", remembering_spec),
        mock.patch.object(plans.ExecutionPlan, "run", checked_run),
    ):
        forget()
        try:
            yield built
        finally:
            forget()


def forget():
    forget_calls()
    for cache in (spec.recipe_for, plans.find):
        cache.cache_clear()
    spec._exact_lengths.clear()
    plans._verdicts.clear()


def check_bindings(plan, tensors):
    """Each operand is bound to a tensor with the declared dtype, sizes and strides."""
    assert tensors.keys() == {operand.name for operand in plan.graph.operands}
    for name, dtype, dims, strides, offsets in plan.graph.operands:
        x = tensors[name]
        assert x.dtype == getattr(torch, dtype), name
        assert x.data_ptr() % 16 == 0, name
        axes = range(4)
        if offsets:  # The batch and the length are only bounds.
            x, axes = as_bhsd(x, "thd"), (1, 3)
            assert x.stride(2) == strides[2] or x.shape[2] == 1, name
            assert tensors[offsets][-1] <= x.shape[2] * strides[2], name
            bound = plan.graph.kv_tokens if offsets.startswith("kv") else plan.graph.q_tokens
            assert bound is None or tensors[offsets][-1] <= bound * strides[2], name
        elif name.removeprefix("grad_") in ("q", "out"):
            x = as_bhsd(x, plan.spec.layout)
        elif name.removeprefix("grad_") in ("k", "v"):
            x = as_bhsd(x, plan.spec.kv_layout)
        else:
            x = x[(..., *[None] * (4 - x.dim()))]
        for axis in axes:
            broadcast = dims[axis] == 1 and x.stride(axis) == 0
            assert x.shape[axis] == dims[axis] or broadcast, name
            assert x.stride(axis) == strides[axis] or dims[axis] == 1, name


class ModelPlan:
    def __init__(self, graph, tile=None):
        """With `tile`, it reads keys only to the end of the last tile that a length enters."""
        self.graph, self.tile = graph, tile

    def workspace_size(self):
        return 0

    def execute(self, addresses, workspace, stream):
        bound = {x.name: (x, at) for x, at in zip(self.graph.operands, addresses, strict=True)}
        batch = bound["q"][0].dims[0]
        grad_bias = None
        if "grad_bias" in bound:
            grad_bias = _memory(*bound["grad_bias"], bound["grad_bias"][0].dims)
            total = torch.zeros(grad_bias.shape)
        for b in range(batch):
            sequence = _Sequence(self.graph, bound, b, self.tile)
            grad_scores = sequence.backward() if self.graph.backward else sequence.forward()
            if grad_bias is not None and grad_scores is not None:
                total[b % len(total)] += grad_scores.sum_to_size(total.shape[1:])
        if grad_bias is not None:
            grad_bias.copy_(total)


def _memory(operand, address, dims, start=0):
    dtype = getattr(torch, operand.dtype)
    if 0 in dims:
        return torch.empty(dims, dtype=dtype)
    span = 1 + sum((n - 1) * stride for n, stride in zip(dims, operand.strides, strict=True))
    buffer = (ctypes.c_char * (span * dtype.itemsize)).from_address(
        address + start * dtype.itemsize
    )
    return torch.frombuffer(buffer, dtype=dtype).as_strided(dims, operand.strides)


class _Sequence:
    """One sequence, as [H, S, D] with all its padding."""

    def __init__(self, graph, bound, b, tile):
        self.graph, self.bound, self.b = graph, bound, b
        self.q_len, self.kv_len = (
            int(self[lens]) if lens in bound else bound[name][0].dims[2]
            for name, lens in (("q", "q_lens"), ("k", "kv_lens"))
        )
        assert (self.q_len == 0) == (self.kv_len == 0), "old cuDNN skips only a wholly empty one"
        self.group = len(self["q"]) // len(self["k"])
        self.q = self["q"].float()
        self.k, self.v = (self.keys(x).repeat_interleave(self.group, dim=0) for x in "kv")
        if tile:
            self.k, self.v = (x[:, : -(-self.kv_len // tile) * tile] for x in (self.k, self.v))
        self.values = {}

    def keys(self, name):
        if f"{name}_pages" not in self.bound:
            return self[name].float()
        operand, address = self.bound[name]
        pages = self[f"{name}_pages"].flatten()
        assert pages.min() >= 0 and len(pages) == -(-self.graph.kv_len // operand.dims[2])
        pool = _memory(operand, address, operand.dims).float()
        return pool[pages].transpose(0, 1).flatten(1, 2)[:, : self.graph.kv_len]

    def __getitem__(self, name):
        operand, address = self.bound[name]
        batch, heads, length, width = operand.dims
        if operand.offsets is None:
            return _memory(operand, address, operand.dims)[self.b % batch]
        starts, at = self.bound[operand.offsets]
        start, end = _memory(starts, at, starts.dims).flatten()[self.b : self.b + 2].tolist()
        room = (end - start) // operand.strides[2]
        assert room <= length
        return _memory(operand, address, (1, heads, room, width), start)[0]

    def apply(self, steps, name, x):
        self.values[name] = x
        for result, op, inputs, dtype in steps:
            x = OPS[op](*map(self.value, inputs)).to(getattr(torch, dtype))
            self.values[result] = x
        return x

    def value(self, source):
        if not isinstance(source, str):
            return source
        return self.values[source] if source in self.values else self[source]

    def scalar(self, name):
        """A scale that only FP8 graphs have."""
        return float(self[name]) if name in self.bound else 1.0

    def scores(self):
        graph = self.graph
        scale = graph.scale * self.scalar("descale_q") * self.scalar("descale_k")
        scores = self.apply(graph.score_steps, "scores", self.q @ self.k.mT * scale)
        row, column = OPS["row"](scores), OPS["column"](scores)
        visible = (row < self.q_len) & (column < self.kv_len)
        offset = self.kv_len - self.q_len if graph.bottom_right else 0
        if graph.right_bound is not None:
            visible = visible & (row + offset + graph.right_bound >= column)
        if graph.left_bound is not None:
            visible = visible & (column + graph.left_bound - offset > row)
        return scores.where(visible, -torch.inf)

    def dropout(self, shape):
        """A mask that changes with the declared sizes, as cuDNN's may."""
        if "seed" not in self.bound:
            return 1.0
        sizes = self.bound["q"][0].dims, self.bound["k"][0].dims
        key = hash((int(self["seed"]), int(self["seed_offset"]), self.b, sizes))
        noise = torch.rand(shape, generator=torch.Generator().manual_seed(key))
        return (noise >= self.graph.dropout) / (1 - self.graph.dropout)

    def forward(self):
        self["out"].fill_(torch.nan)
        self["stats"].fill_(torch.nan)
        if self.q_len:
            scores = self.scores() * LOG2_E
            peak = scores.amax(dim=-1, keepdim=True)
            p = torch.exp2(scores - peak)
            total = p.sum(dim=-1, keepdim=True)
            weights = self.narrow(p * self.dropout(p.shape) * self.scalar("scale_s"))
            scale = math.prod(map(self.scalar, ("descale_s", "descale_v", "scale_o")))
            self["out"].copy_(weights @ self.v * scale / total)
            self["stats"][:, : p.shape[1]] = peak / LOG2_E + total.log()

    def backward(self):
        for name in "qkv":
            self[f"grad_{name}"].fill_(torch.nan)
        if not self.q_len:
            return None
        grad_out, scores = self["grad_out"].float(), self.scores()
        p = torch.exp2(scores * LOG2_E - self["stats"][:, : scores.shape[1]] * LOG2_E)
        keep = self.dropout(p.shape)
        delta = (grad_out * self["out"]).sum(dim=-1, keepdim=True)
        grad_scores = p * (grad_out @ self.v.mT * keep - delta)
        grad_product = self.apply(self.graph.gradient_steps, "gradient", grad_scores)
        grad_product = self.narrow(grad_product * self.graph.scale)

        def by_group(x):
            return x.unflatten(0, (-1, self.group)).sum(dim=1)[:, : self.kv_len]

        self["grad_q"][:, : self.q_len] = (grad_product @ self.k)[:, : self.q_len]
        self["grad_k"][:, : self.kv_len] = by_group(grad_product.mT @ self.q)
        self["grad_v"][:, : self.kv_len] = by_group(self.narrow(p * keep).mT @ grad_out)
        return grad_scores

    def narrow(self, x):
        return x.to(self["q"].dtype).float()
