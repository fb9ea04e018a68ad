"""One forward or backward call: adapts the operands to cuDNN, and its results back."""

import functools

import torch
from torch import Tensor

from attnfuse_core import Gradients, Outputs, Problem, Tensors, empty_outputs
from attnfuse_cudnn import plans
from attnfuse_cudnn.graph import (
    PAGE_TABLES,
    GraphVariant,
    has_packed_stats,
    shift_shape,
    split_offsets_name,
)
from attnfuse_cudnn.sequences import SequenceKernels
from attnfuse_cudnn.spec import bucket, recipe_for
from attnfuse_cudnn.terms import RTX_BLACKWELL
from attnfuse_cudnn.torch_private import current_stream

_ALIGNMENT = 16  # bytes


class GraphCall:
    """The commonest calls, with no padding and no idle row, launch nothing but cuDNN's kernels."""

    def __init__(self, problem: Problem, tensors: Tensors) -> None:
        self.problem, self.tensors = problem, tensors
        self.recipe = recipe_for(problem)
        self.spec = self.recipe.spec
        self.operands = {
            "q": self._input(False, tensors.q),
            "k": self._input(True, tensors.k),
            "v": self._input(True, tensors.v),
        }
        self._add_extras()

    @functools.cached_property
    def sequences(self) -> SequenceKernels:
        return SequenceKernels(self.problem, self.tensors)

    def forward(self) -> Outputs:
        outputs = self._empty_outputs()
        sinks = self.tensors.sinks
        finish = self.recipe.idle_queries or self.recipe.stage_queries or sinks is not None
        out = self._resized(False, outputs.out)
        stats = self._empty_stats() if finish else outputs.lse
        self._attend(out, stats)
        if finish:
            # Training with return_lse is refused, so only backward will read a shifted lse.
            shifts = self.operands.get("shifts")
            self.sequences.finish(out, stats, shifts, sinks, outputs, self.problem.training)
        return outputs

    def backward(self, outputs: Outputs, grad_out: Tensor) -> Gradients:
        """The graph has no sinks: given the lse and `out` that include them, it needs none."""
        tensors, shifts = self.tensors, self.operands.get("shifts")
        out, grad_out = (_addressable(x, self.spec.layout) for x in (outputs.out, grad_out))
        if self.spec.layout == "thd" and out.stride() != grad_out.stride():  # See faults.py.
            out, grad_out = out.contiguous(), grad_out.contiguous()
        self.operands["out"] = self._input(False, out)
        self.operands["grad_out"] = self._input(False, grad_out)
        if self.recipe.idle_queries or self.recipe.stage_queries:
            stats = self._empty_stats()
            self.sequences.restore_stats(outputs.lse, shifts, stats)
        else:
            stats = _aligned(outputs.lse)

        gradients = {name: x.new_empty(x.shape) for name, x in zip("qkv", tensors[:3], strict=True)}
        raw = {f"grad_{name}": self._resized(name != "q", x) for name, x in gradients.items()}
        if self.spec.bias_gradient:
            raw["grad_bias"] = self.operands["bias"].new_zeros(self.operands["bias"].shape)
        self._run(True, {"stats": stats, **raw})

        for name, gradient in gradients.items():
            of_keys, layout, result = name != "q", self.spec.layout, raw[f"grad_{name}"]
            idle = self.recipe.idle_keys if of_keys else self.recipe.idle_queries
            if idle or result is not gradient:
                self.sequences.copy_rows(of_keys, result, layout, gradient, layout)
        if self.spec.bias_gradient:
            shape = tensors.biases[0].shape
            gradients["bias0"] = raw["grad_bias"][..., : shape[-2], : shape[-1]].reshape(shape)
        if tensors.sinks is not None and "sinks" in self.problem.gradients:
            gradients["sinks"] = self.sequences.sink_gradient(
                Outputs(out, outputs.lse), grad_out, shifts, tensors.sinks
            )
        return gradients

    def _empty_outputs(self) -> Outputs:
        return empty_outputs(self.tensors, self.problem.layout)

    def _attend(self, out: Tensor, stats: Tensor) -> None:
        self._run(False, {"out": out, "stats": stats})

    def _run(self, backward: bool, results: dict[str, Tensor]) -> None:
        inputs = self.operands
        if not (inputs["q"].numel() and inputs["k"].numel()):  # Packed, and every row is idle.
            return
        strides = tuple([(n, x.stride()) for n, x in inputs.items() if not x.is_contiguous()])
        tokens = self._token_bounds() if backward and has_packed_stats(self.spec) else None
        pool = self.spec.page_size and len(inputs["k"])
        plan = plans.find(self.spec, GraphVariant(backward, strides, tokens, pool))
        if isinstance(plan, str):  # `refusals` only tried contiguous tensors.
            inputs = {name: x.contiguous() for name, x in inputs.items()}
            plan = plans.find(self.spec, GraphVariant(backward, pool=pool))
        if isinstance(plan, str):
            raise RuntimeError(f"cuDNN rejects a graph that it accepted before: {plan}")
        operands = inputs | results
        for name in plan.names[len(operands) :]:
            operands[name] = self.sequences.offsets(self.spec.batch, *split_offsets_name(name))
        plan.run(operands, current_stream(self.tensors.q))

    def _token_bounds(self) -> tuple[int, int]:
        spec = self.spec
        return (
            min(bucket(len(self.tensors.q)), spec.batch * spec.q_len),
            min(bucket(len(self.tensors.k)), spec.batch * spec.kv_len),
        )

    def _input(self, of_keys: bool, x: Tensor) -> Tensor:
        source = "paged" if of_keys and self.problem.page_size else self.spec.layout
        if source == "thd" and self.spec.gpu.arch // 10 == RTX_BLACKWELL:  # See faults.py.
            x = x.contiguous()
        x = _addressable(x, source)
        if not (self.recipe.stage_keys if of_keys else self.recipe.stage_queries):
            # One query is often a slice of a growing tensor, and each new stride needs a new plan.
            return x.contiguous() if self.spec.q_len == 1 and not of_keys else x
        staged = x.new_empty(self._shape(of_keys, x))
        layout = self.spec.kv_layout if of_keys else self.spec.layout
        self.sequences.copy_rows(of_keys, x, source, staged, layout)
        return staged

    def _resized(self, of_keys: bool, result: Tensor) -> Tensor:
        """`result` itself, or a larger buffer if the plan is for a padded length."""
        if not self.spec.lengths:
            return result
        shape = self._shape(of_keys, result)
        return result if shape == result.shape else result.new_empty(shape)

    def _shape(self, of_keys: bool, x: Tensor) -> tuple[int, ...]:
        spec = self.spec
        layout = spec.kv_layout if of_keys else spec.layout
        if layout == "thd":
            return x.shape
        heads, length = (spec.kv_heads, spec.kv_len) if of_keys else (spec.q_heads, spec.q_len)
        sizes = {"b": spec.batch, "h": heads, "s": length, "d": x.shape[-1]}
        return tuple(sizes[axis] for axis in layout)

    def _empty_stats(self) -> Tensor:
        spec, q = self.spec, self.tensors.q
        rows = q.shape[:2] if has_packed_stats(spec) else (spec.batch, spec.q_heads, spec.q_len)
        return q.new_empty((*rows, 1), dtype=torch.float32)

    def _add_extras(self) -> None:
        spec, tensors, operands = self.spec, self.tensors, self.operands
        if spec.lengths:
            operands["q_lens"], operands["kv_lens"] = self.sequences.lengths(spec.batch)
        if spec.page_size is not None and tensors.page_table is not None:
            table = tensors.page_table.int()
            if spare := spec.batch - len(table):
                table = torch.nn.functional.pad(table, (0, 0, 0, spare))
            operands |= dict.fromkeys(PAGE_TABLES, _aligned(table)[:, None, :, None])
        if spec.dropout and tensors.seed is not None:
            operands["seed"] = _aligned(tensors.seed)
            operands["seed_offset"] = torch.zeros_like(tensors.seed)
        if tensors.alibi is not None:
            slopes = tensors.q.new_zeros((spec.batch, spec.q_heads), dtype=torch.float32)
            slopes[: self.problem.batch] = tensors.alibi
            operands["slopes"] = slopes
        if spec.bias is not None:
            bias = tensors.biases[0].view(self.problem.biases[0].shape)
            operands["shifts"] = self.sequences.shifts(bias, shift_shape(spec))
            operands["bias"] = _padded_bias(bias, spec.bias.shape, spec.bias_gradient)


def _addressable(x: Tensor, layout: str) -> Tensor:
    """x, or a copy if its rows are broadcast, or can't be read sixteen bytes at a time."""
    if not x.is_contiguous():
        *strides, last = x.stride()
        spaced = all(
            n == 1 or (s > 0 and s * x.itemsize % _ALIGNMENT == 0)
            for n, s in zip(x.shape, strides, strict=False)
        )
        by_token = layout != "thd" or strides[0] >= strides[1] * x.shape[1] > 0
        if last == 1 and spaced and by_token and x.data_ptr() % _ALIGNMENT == 0:
            return x
    return _aligned(x)


def _aligned(x: Tensor) -> Tensor:
    if x.data_ptr() % _ALIGNMENT:
        return x.clone(memory_format=torch.contiguous_format)
    return x.contiguous()


def _padded_bias(bias: Tensor, shape: tuple[int, ...], has_gradient: bool) -> Tensor:
    """The bias at the plan's size. Broadcast axes stay broadcast."""
    if not has_gradient:
        bias = bias[tuple(slice(None if stride else 1) for stride in bias.stride()[:3])]
    rows = shape[2] - bias.shape[2] if bias.shape[2] > 1 else 0
    columns = shape[3] - bias.shape[3]
    if rows or columns:
        bias = torch.nn.functional.pad(bias, (0, columns, 0, rows))
    return _aligned(bias).expand(shape)
