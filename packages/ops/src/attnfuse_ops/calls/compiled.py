"""What Inductor's generated code calls in place of our ops. This loads only once Inductor has.

The dispatcher takes longer to parse an op's arguments than a small attention takes. These go
through `enter` as an eager call does, and call the op if that declines. Each has its op's name and
arguments, which code in Inductor's caches on disk relies on.
"""

from functools import partial
from typing import Any

from torch import Tensor

from attnfuse_core import Options, Tensors
from attnfuse_core.call import RESULTS
from attnfuse_ops.cache import op as cache_ops
from attnfuse_ops.library import schemas
from attnfuse_ops.library.autograd import backward, bind
from attnfuse_ops.runtime.memo import enter
from attnfuse_ops.torch_private import replace_in_generated_code


def attention_forward(*inputs: Any, **settings: Any) -> tuple[Tensor, Tensor]:
    outputs = enter(bind, (Tensors(*inputs), Options(**settings)))
    return outputs or schemas.attention_forward(*inputs, **settings)


def attention_backward(*inputs: Any, **settings: Any) -> list[Tensor]:
    results, tensors = inputs[: len(RESULTS)], Tensors(*inputs[len(RESULTS) :])
    return backward(None, (*results, *tensors.flattened()), Options(**settings))


def _step(op: Any, *inputs: Any, **settings: Any) -> tuple[Tensor, Tensor]:
    outputs = enter(cache_ops.bind_step, (*cache_ops.split(op, inputs), Options(**settings)))
    return outputs or op(*inputs, **settings)


attention_cached = partial(_step, cache_ops.attention_cached)
attention_compact = partial(_step, cache_ops.attention_compact)
attention_centered = partial(_step, cache_ops.attention_centered)

for _op in (schemas.attention_forward, schemas.attention_backward, *cache_ops.STORE_FIELDS):
    replace_in_generated_code(_op, __name__)
