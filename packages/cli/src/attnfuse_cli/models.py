"""Loads transformers' text models for the commands that run one."""

import logging
from typing import Any

import torch

from attnfuse_cli.common import CommandError


def find_device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise CommandError(f"can't use device {name!r}: {_first_line(error)}") from error


def load_model(name: str, attention: str, dtype: torch.dtype) -> Any:
    import transformers  # It takes seconds, and most commands don't need it.

    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # about absent CUDA
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        kind: Any = transformers.AutoModel
        if type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
            kind = transformers.AutoModelForSeq2SeqLM
        elif any(x.endswith(("CausalLM", "LMHeadModel")) for x in config.architectures or ()):
            kind = transformers.AutoModelForCausalLM
        model = kind.from_pretrained(name, attn_implementation=attention, dtype=dtype)
    except Exception as error:  # The hub, HTTP and file libraries each raise their own kinds.
        raise CommandError(f"can't load {name!r}: {_first_line(error)}") from error
    if model.main_input_name != "input_ids":
        raise CommandError(f"{name} takes {model.main_input_name}; only text models run here")
    return model


def _first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]
