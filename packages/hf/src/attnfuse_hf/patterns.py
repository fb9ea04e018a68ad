"""Reads transformers' mask functions. They are closures, composed from a few known ones."""

from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils

_DYNAMO_READS_CLOSURES = torch.__version__ >= "2.14"


class Pattern(NamedTuple):
    """Conditions on a query and a key, all of which must hold."""

    causal: bool = False
    window: tuple[int | None, int | None] | None = None
    # [B, S]: in packed rows, the sequence that each token belongs to.
    sequence_ids: Tensor | None = None


def read_pattern(function: Callable[..., Any]) -> Pattern | None:
    """None if the function, or any part of it, is unknown."""
    if function is masking_utils.causal_mask_function:
        return Pattern(causal=True)
    if function is masking_utils.bidirectional_mask_function:
        return Pattern()
    if torch.compiler.is_compiling() and not _DYNAMO_READS_CLOSURES:
        return None
    maker = _maker(function)
    if maker == "sliding_window_overlay":
        return Pattern(window=(_captured(function, "sliding_window") - 1, None))
    if maker == "sliding_window_bidirectional_overlay":
        return Pattern(window=(_captured(function, "sliding_window"),) * 2)
    if maker == "packed_sequence_mask_function":
        return Pattern(sequence_ids=_captured(function, "packed_sequence_mask"))
    if maker == "and_masks":
        return _intersection(_captured(function, "mask_functions"))
    return None


def _intersection(functions: tuple[Callable[..., Any], ...]) -> Pattern | None:
    causal, window, sequence_ids, remapped = False, None, None, False
    for function in functions:
        # Within a packed sequence positions rise by one, so they give the band that indices give.
        if _maker(function) == "remap_positions_for_packed_sequence":
            function, remapped = _captured(function, "mask_function"), True
        part = read_pattern(function)
        if part is None or (part.window and window):
            return None
        if part.sequence_ids is not None:
            if sequence_ids is not None:
                return None
            sequence_ids = part.sequence_ids
        causal, window = causal or part.causal, window or part.window
    return None if remapped and sequence_ids is None else Pattern(causal, window, sequence_ids)


def _maker(function: Callable[..., Any]) -> str:
    """The name of the function that a closure was defined in."""
    if not isinstance(function, FunctionType):
        return ""
    return function.__code__.co_qualname.partition(".<locals>.")[0]


def _captured(function: Any, name: str) -> Any:
    return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents
