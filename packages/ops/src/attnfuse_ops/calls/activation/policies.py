"""Selective checkpointing. A policy names torch's ops, and has never heard of ours."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.checkpoint import CheckpointPolicy

from attnfuse_ops.calls.activation.decision import Given, Settings
from attnfuse_ops.calls.activation.torch_private import CPU_FLASH, modes_with_a_policy
from attnfuse_ops.library.schemas import attention_forward

_SAVES = (True, CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE)


@contextlib.contextmanager
def saved_as_sdpa(given: Given, settings: Settings) -> Iterator[None]:
    """Inside, a policy that would save torch's fused op for this call saves ours."""
    with contextlib.ExitStack() as stack:
        for mode in modes_with_a_policy():
            stack.callback(setattr, mode, "policy_fn", mode.policy_fn)
            mode.policy_fn = functools.partial(_ask, mode.policy_fn, given, settings)
        yield


def _ask(
    policy: Callable[..., Any],
    given: Given,
    settings: Settings,
    context: object,
    op: object,
    /,
    *arguments: Any,
    **keywords: Any,
) -> Any:
    if op is attention_forward:
        (*qkv, mask), (dropout_p, is_causal, scale, _) = given, settings
        answer = policy(context, CPU_FLASH, *qkv, dropout_p, is_causal, attn_mask=mask, scale=scale)
        if answer in _SAVES:
            return answer
    return policy(context, op, *arguments, **keywords)
