"""Small random programs around SDPA. What stock torch gets right must be right with us too."""

import contextlib
import dataclasses
import functools
import random
import warnings
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import attnfuse
from attnfuse_ops.calls.activation.torch_private import FLAGGED

SHAPE = 2, 4, 6, 8
# It drops nothing, so values can be compared with torch's, but it takes dropout's path.
NEVER, OFTEN = 1e-12, 0.3

# From q, k and v of `SHAPE` to those of a call, and its options.
SHAPES = {
    "plain": lambda q, k, v: (q, k, v, {}),
    "by token": lambda *qkv: (*(x.transpose(1, 2).contiguous().transpose(1, 2) for x in qkv), {}),
    "three axes": lambda *qkv: (*(x.flatten(0, 1) for x in qkv), {}),
    "five axes": lambda *qkv: (*(x.unflatten(1, (2, 2)) for x in qkv), {}),
    "grouped": lambda q, k, v: (q, k[:, :2], v[:, :2], {"enable_gqa": True}),
    "shared keys": lambda q, k, v: (q, k[:1], v[:1], {}),
    "wide values": lambda q, k, v: (q, k, torch.cat([v, v], dim=-1), {}),
    "one tensor": lambda q, k, v: (q, q, q, {}),
}
MASKS = [None, "causal", "bool", "float", "trained", "expanded bool", "expanded float"]
EDITS = ["q", "k", "v", "mask", "out", "out by a weight", "q by out"]
CONTEXTS = {
    None: contextlib.nullcontext,
    "math": lambda: sdpa_kernel(SDPBackend.MATH),
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "active": attnfuse.activate,
}


class Recomputed(torch.autograd.Function):
    """A reentrant checkpoint as other libraries write their own."""

    @staticmethod
    def forward(ctx, function, *inputs):
        ctx.function, ctx.device = function, inputs[0].device
        ctx.generator = torch.get_rng_state(), ctx.device.type == "cuda" and _cuda_state()
        ctx.autocast = torch.is_autocast_enabled(ctx.device.type)
        ctx.save_for_backward(*inputs)
        return function(*inputs)

    @staticmethod
    def backward(ctx, grad):
        inputs = [x.detach().requires_grad_(x.requires_grad) for x in ctx.saved_tensors]
        on_gpu = ctx.device.type == "cuda"
        with torch.random.fork_rng([ctx.device] * on_gpu), torch.enable_grad():
            torch.set_rng_state(ctx.generator[0])
            if on_gpu:
                torch.cuda.set_rng_state(ctx.generator[1])
            with _autocast(ctx.device.type, ctx.autocast):
                out = ctx.function(*inputs)
        out.backward(grad)
        return None, *[x.grad for x in inputs]


def _cuda_state():
    return torch.cuda.get_rng_state()


def _autocast(device, enabled):
    return torch.autocast(device, torch.bfloat16, enabled)


def selectively(function, *inputs, saving):
    contexts = functools.partial(create_selective_checkpoint_contexts, saving)
    return checkpoint(function, *inputs, use_reentrant=False, context_fn=contexts)


def offloaded(function, *inputs):
    with torch.autograd.graph.save_on_cpu():
        return function(*inputs)


aten = torch.ops.aten
FUSED_OPS = [
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_cudnn_attention.default,
]
CHECKPOINTS = {
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "not reentrant": functools.partial(checkpoint, use_reentrant=False),
    "saving attention": functools.partial(selectively, saving=FUSED_OPS),
    "saving products": functools.partial(selectively, saving=[aten.bmm.default, aten.mul.Tensor]),
    "another library's": Recomputed.apply,
    "offloaded": offloaded,
}


def exported(function, inputs, decompose=False):
    model = torch.nn.Module()
    model.forward = function
    program = torch.export.export(model, inputs)
    return (program.run_decompositions() if decompose else program).module()


TRACERS = {
    None: lambda function, inputs: function,
    "jit": lambda function, inputs: torch.jit.trace(function, inputs, check_trace=False),
    "export": exported,
    "decomposed": functools.partial(exported, decompose=True),
    "compile": lambda function, inputs: torch.compile(function, backend="aot_eager"),
}


@dataclasses.dataclass(frozen=True)
class Call:
    shape: str
    mask: str | None
    dropout: float
    context: str | None
    edit: str | None  # what is written into after the call
    from_inference: str | None  # what was made in inference mode


@dataclasses.dataclass(frozen=True)
class Program:
    calls: tuple[Call, ...]
    dtype: torch.dtype
    autocast: bool
    checkpoints: tuple[str, ...]  # the innermost first
    tracer: str | None
    traces_checkpoints: bool
    forward: frozenset[str]  # the contexts that it runs in
    backward: frozenset[str]
    ending: str
    edits_masks: bool  # between forward and backward
    is_drop_in: bool

    @classmethod
    def of(cls, seed, tracers=tuple(TRACERS)):
        draw = random.Random(seed)

        def maybe(chance, choices):
            return draw.choice([*choices]) if draw.random() < chance else None

        def contexts(math):
            return frozenset(x for x, p in (("active", 0.65), ("math", math)) if draw.random() < p)

        dropout, tracer = draw.choice([NEVER, OFTEN]), draw.choice(tracers)
        # If stock torch fails to trace inference mode, it leaves the thread in a bad state.
        # A block of ours would break Dynamo's graph, and so make another program than stock's.
        ruled_out = {None, tracer and "inference_mode", tracer == "compile" and "active"}
        inner = [x for x in CONTEXTS if x not in ruled_out]
        calls = [
            Call(
                maybe(0.6, SHAPES) or "plain",
                draw.choice(MASKS),
                draw.choice([0.0, dropout]),
                maybe(0.25, inner),
                maybe(0.3, EDITS),
                maybe(0.15, ["mask", "mask", "k"]),
            )
            for _ in range(draw.randint(1, 3))
        ]
        return cls(
            tuple(calls),
            maybe(0.3, [torch.float64, torch.bfloat16, torch.float16]) or torch.float32,
            draw.random() < 0.15,
            tuple(draw.choices([*CHECKPOINTS], k=draw.choice([0, 1, 1, 2]))),
            tracer,
            draw.random() < 0.3,
            contexts(math=0.15),
            contexts(math=0.1),
            draw.choice(["once", "once", "twice", "in a thread", "second order"]),
            draw.random() < 0.15,
            draw.random() < 0.2,
        )

    def run(self, device, is_stock):
        """The output and the gradients."""
        generator = torch.Generator().manual_seed(0)
        x, weights, upstream = (
            torch.randn(shape, generator=generator).to(device, self.dtype)
            for shape in (SHAPE, (4, SHAPE[-1]), SHAPE)
        )
        given = [_given(call, generator, x) for call in self.calls]
        inputs = x.requires_grad_(), weights.requires_grad_(), *(y for pair in given for y in pair)
        leaves = [y for y in inputs if y.requires_grad]
        attend = attnfuse.scaled_dot_product_attention if self.is_drop_in and not is_stock else sdpa

        # The drop-in has no other kernel to choose.
        ignored = {"active", "math" if self.is_drop_in else None} if is_stock else set()

        def layers(x, weights, *given):
            for n, call in enumerate(self.calls):
                context = None if call.context in ignored else call.context
                x = x + _layer(call, context, attend, x, weights, *given[2 * n : 2 * n + 2])
            return x

        def checkpointed(function):
            for name in self.checkpoints:
                function = _wrapped(CHECKPOINTS[name], function)
            return function

        def inside(names):
            stack = contextlib.ExitStack()
            for name in sorted(names - ignored):
                stack.enter_context(CONTEXTS[name]())
            return stack

        with inside(self.forward), _autocast(device, self.autocast):
            if self.traces_checkpoints:
                function = TRACERS[self.tracer](checkpointed(layers), inputs)
            else:
                function = checkpointed(TRACERS[self.tracer](layers, inputs))
            torch.manual_seed(1)
            out = function(*inputs)
        if self.edits_masks:
            for mask, _ in given:
                with torch.inference_mode(mask.is_inference()), torch.no_grad():
                    mask.fill_(1)
        loss = (out * upstream).sum()
        with inside(self.backward):
            if self.ending == "second order":
                (first,) = torch.autograd.grad(loss, x, create_graph=True)
                loss = first.square().sum()
            if self.ending == "twice":
                loss.backward(retain_graph=True)
            if self.ending == "in a thread":
                with ThreadPoolExecutor(1) as pool:
                    pool.submit(loss.backward).result()
            else:
                loss.backward()
        return [out.detach(), *[torch.zeros_like(y) if y.grad is None else y.grad for y in leaves]]


def _wrapped(wrap, function):
    return lambda *inputs: wrap(function, *inputs)


def _given(call, generator, x):
    """A call's mask and keys, whether or not it uses them."""
    length = SHAPE[2]
    with torch.inference_mode(call.from_inference == "mask" and call.mask != "trained"):
        rows = 1 if "expanded" in str(call.mask) else length
        mask = torch.randn(rows, length, generator=generator).to(x.device, x.dtype)
        mask = mask > -0.5 if "bool" in str(call.mask) else mask
    with torch.inference_mode(call.from_inference == "k"):
        keys = torch.randn(SHAPE, generator=generator).to(x.device, x.dtype)
    return mask.requires_grad_() if call.mask == "trained" else mask, keys


def _layer(call, context, attend, x, weights, mask, keys):
    q, k, v = (x * weights[n] / 2 for n in range(3))
    q, k, v, options = SHAPES[call.shape](q, keys if call.from_inference == "k" else k, v)
    mask = mask.clone() if call.edit == "mask" else mask
    if call.mask == "causal":
        options["is_causal"] = True
    elif call.mask is not None:
        options["attn_mask"] = mask.expand(SHAPE[2], -1) if "expanded" in call.mask else mask
    if context is None:  # Dynamo would break its graph at most contexts.
        out = attend(q, k, v, dropout_p=call.dropout, **options)
    else:
        with CONTEXTS[context]():
            out = attend(q, k, v, dropout_p=call.dropout, **options)
    if call.edit == "out":
        out.mul_(2)
    elif call.edit == "out by a weight":
        out += weights[3, :1]
    elif call.edit == "q by out":
        q += out[..., : SHAPE[-1]]
        out = q
    elif call.edit == "mask":
        mask.fill_(1)
    elif call.edit is not None and not (call.edit == "k" and call.from_inference == "k"):
        {"q": q, "k": k, "v": v}[call.edit].mul_(2)
    return out[..., : SHAPE[-1]].reshape(SHAPE)


def _distance(actual, expected):
    pairs = zip(actual, expected, strict=True)
    errors = [(a.double() - e.double()).norm() / (e.double().norm() + 1) for a, e in pairs]
    return float(torch.stack(errors).max())


def check(program, device):
    """Returns whether there was anything to check, which is if stock torch gets it right."""
    plain = dataclasses.replace(program, checkpoints=())
    is_narrow = program.autocast or program.dtype.itemsize == 2
    tolerance = 0.1 if is_narrow else 1e-4

    def run(program, is_stock):
        if program.tracer == "compile":
            torch.compiler.reset()
        # A graph that fails halfway may leave its `sdpa_kernel` in force.
        with warnings.catch_warnings(action="ignore"), sdpa_kernel(list(FLAGGED)):
            return program.run(device, is_stock)

    try:
        stock = run(program, is_stock=True)
        if program.checkpoints and not _distance(stock, run(plain, is_stock=True)) < tolerance / 5:
            return False
    except Exception:
        return False
    actual = run(program, is_stock=False)
    assert [(x.shape, x.dtype) for x in actual] == [(x.shape, x.dtype) for x in stock], program
    if all(call.dropout != OFTEN for call in program.calls):
        assert _distance(actual, stock) < tolerance, program
    # A trace forgets which kernel a block of code asked for, except inside an opaque checkpoint.
    switches = any(call.context in ("math", "active") for call in program.calls)
    if program.checkpoints and not (program.tracer and program.traces_checkpoints and switches):
        assert _distance(actual, run(plain, is_stock=False)) < tolerance, program
    return True
