"""The ops' kernels and fakes.

Selection happens in the kernels, on real shapes, so it costs a compiled caller no guards.
"""

from typing import Any

import torch
from torch import Tensor

from attnfuse_core import Options, Tensors, check_call, empty_outputs
from attnfuse_core.call import RESULTS
from attnfuse_core.layout import empty_in_order, out_dtype
from attnfuse_ops.library.schemas import LIBRARY, attention_backward, attention_forward
from attnfuse_ops.runtime import running
from attnfuse_ops.runtime.backends import check_backend_name


def _forward(*inputs: Any, **settings: Any) -> tuple[Tensor, Tensor]:
    return running.forward(Tensors(*inputs), Options(**settings))


def forward_fake(tensors: Tensors, options: Options) -> tuple[Tensor, Tensor]:
    check_call(tensors, options)
    check_backend_name(options.backend)
    out, lse = empty_outputs(tensors, options.layout, out_dtype(tensors, options))
    return empty_in_order(out, options.out_order), lse


def _forward_fake(*inputs: Any, **settings: Any) -> tuple[Tensor, Tensor]:
    return forward_fake(Tensors(*inputs), Options(**settings))


def _backward(*inputs: Any, **settings: Any) -> list[Tensor]:
    count = len(RESULTS)
    return running.backward(inputs[:count], Tensors(*inputs[count:]), Options(**settings))


def _backward_fake(*inputs: Any, **settings: Any) -> list[Tensor]:
    tensors, options = Tensors(*inputs[len(RESULTS) :]), Options(**settings)
    check_call(tensors, options)
    named, wanted = tensors.differentiable(), filter(None, options.gradients.split(","))
    return [empty_in_order(named[name], running.order_of(name, options)) for name in wanted]


def fp8_as_forward(descale: Tensor, dtype: torch.dtype, *inputs: Any, **settings: Any) -> Any:
    names = (name for name in Tensors._fields if name != "descale")
    tensors = dict(zip(names, inputs, strict=False))
    return attention_forward(**tensors, descale=descale, out_dtype=dtype, **settings)


LIBRARY.impl("attention_forward", _forward, "CompositeExplicitAutograd")
LIBRARY.impl("attention_backward", _backward, "CompositeExplicitAutograd")
LIBRARY.impl("attention_fp8", fp8_as_forward, "CompositeImplicitAutograd")
torch.library.register_fake(attention_forward, _forward_fake, lib=LIBRARY)
torch.library.register_fake(attention_backward, _backward_fake, lib=LIBRARY)
