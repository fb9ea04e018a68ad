"""Facts about a problem that the support rules, the known faults and the specs all use."""

from attnfuse_core import Problem

# Architectures, by their major version.
AMPERE, HOPPER, BLACKWELL, RTX_BLACKWELL = 8, 9, 10, 12
EVERY = (AMPERE, HOPPER, BLACKWELL, RTX_BLACKWELL)
ANY_VERSION = range(10**6)


def band(problem: Problem) -> tuple[int | None, bool]:
    """The right bound, and whether the diagonal is bottom-right, in their simplest spelling."""
    right = problem.right
    if problem.align == "top_left":
        return right, False
    if problem.q_len == 1:  # The only query sees the last key.
        right = None
    matters = problem.left is not None or right is not None or problem.has_alibi
    return right, matters and (problem.uneven or problem.q_len != problem.kv_len)


def copies_keys(problem: Problem) -> bool:
    """Whether `kv_lens` costs a copy: cuDNN multiplies whole tiles, and 0 * NaN is NaN."""
    if not problem.has_kv_lens:
        return False
    assert problem.gpu is not None
    # A bias would have the keys padded to a multiple of 8.
    in_place = problem.finite_padding and not (problem.biases or problem.dropout)
    if (size := problem.page_size) is not None:
        in_place = in_place and size & (size - 1) == 0 and (problem.gpu.cudnn or 0) >= 91002
    return not in_place


def reads_pages(problem: Problem) -> bool:
    """Whether cuDNN itself follows the page table."""
    return problem.page_size is not None and not copies_keys(problem)
