"""A small kernel, for the tests of launching."""

import triton
import triton.language as tl

from attnfuse_triton.direct import Launch


@triton.jit
def copy(source, target, factor, WIDTH: tl.constexpr):
    data, stride, size = source
    i = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    tl.store(target + i, factor * tl.load(data + i * stride, i < size), i < size)


def plan_copy(factor, source, target):
    record = (source, *source.stride(), *source.shape)
    return [Launch(copy, (triton.cdiv(source.shape[0], 32),), (record, target, factor, 32), {})]
