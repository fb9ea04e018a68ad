"""The fused attention of two inference runtimes, as peers. Neither is a dependency of ours.

Each gets q, k and v as a model would hand them over, [B, S, H * D], with no copy.
"""

import contextlib
import importlib
import importlib.util
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from attnfuse_cli.benchmark.workloads import Workload

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def can_run(work: Workload, dtype: torch.dtype, *modules: str) -> bool:
    is_plain = not (work.training or work.window or work.softcap or work.sinks or work.as_mask)
    fits = work.heads_inside and work.heads == work.kv_heads and dtype == torch.float32
    return is_plain and fits and all(map(importlib.util.find_spec, modules))


def onnx_runtime(work: Workload) -> Attend:
    onnx, runtime = map(importlib.import_module, ("onnx", "onnxruntime"))
    helper, domain = onnx.helper, "com.microsoft"
    settings = {"num_heads": work.heads, "unidirectional": int(work.causal)}
    node = helper.make_node("MultiHeadAttention", [*"qkv"], ["out"], domain=domain, **settings)
    *inputs, out = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)
        for name, shape in _shapes(work).items()
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(domain, 1)]
    graph = helper.make_graph([node], "attention", inputs, [out])
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return _on_arrays(work, lambda qkv: session.run(None, dict(zip("qkv", qkv, strict=True)))[0])


def openvino(work: Workload) -> Attend:
    vino, ops = map(importlib.import_module, ("openvino", "openvino.opset13"))
    *shapes, out_shape = _shapes(work).values()
    inputs = [ops.parameter(shape, vino.Type.f32) for shape in shapes]
    q, k, v = (
        ops.transpose(ops.reshape(x, [0, 0, work.heads, -1], True), [0, 2, 1, 3]) for x in inputs
    )
    out = ops.scaled_dot_product_attention(q, k, v, causal=work.causal)
    model = vino.Model([ops.reshape(ops.transpose(out, [0, 2, 1, 3]), out_shape, False)], inputs)
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    request = vino.Core().compile_model(model, "CPU", settings).create_infer_request()
    return _on_arrays(work, lambda x: request.infer(x, share_inputs=True, share_outputs=True)[0])


@contextlib.contextmanager
def with_idle_cores() -> Iterator[None]:
    """Each library's threads spin for a while after their work, which would slow the next one."""
    time.sleep(0.2)
    yield
    time.sleep(0.2)


def _shapes(work: Workload) -> dict[str, list[int]]:
    sides = {
        "q": (work.q_len, work.head_dim),
        "k": (work.length, work.head_dim),
        "v": (work.length, work.v_dim),
        "out": (work.q_len, work.v_dim),
    }
    return {name: [work.batch, tokens, work.heads * dim] for name, (tokens, dim) in sides.items()}


def _on_arrays(work: Workload, run: Callable[[list[Any]], Any]) -> Attend:
    """The arrays are made once: a program in that runtime would hold no torch tensors."""
    arrays: dict[int, tuple[Tensor, list[Any]]] = {}

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if id(q) not in arrays:
            arrays[id(q)] = q, [x.transpose(1, 2).flatten(2).numpy() for x in (q, k, v)]
        out = run(arrays[id(q)][1]).reshape(work.batch, work.q_len, work.heads, work.v_dim)
        return torch.from_numpy(out.swapaxes(1, 2))

    return attend
