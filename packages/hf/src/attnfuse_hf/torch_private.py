"""Every private name of transformers' that is used here, and why no public one will do."""

from typing import Any

import torch


def implementation_of(config: Any) -> str | None:
    """The attention that a transformers configuration asks for. It has a public setter only."""
    return config._attn_implementation


def is_collecting_weights() -> bool:
    """Whether a model was given `output_attentions`. Some, such as GPT-2, don't hand it down."""
    from transformers.utils.output_capturing import _active_collector as collector

    if torch.compiler.is_dynamo_compiling() and not collector.compiling:
        return False  # It is then in a ContextVar, which Dynamo can't read.
    return "attentions" in (collector.get() or ())
