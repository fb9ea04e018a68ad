"""Loads transformers' models for the commands that run one."""

import contextlib
import copy
import importlib.util
import logging
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

from attnfuse_cli.common import CommandError, first_line, is_too_large

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_UNUSED_POSITIONS = 2  # RoBERTa and its kin start to count past their padding's index.


def find_device(name: str) -> torch.device:
    try:
        device = torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise CommandError(f"can't use device {name!r}: {first_line(error)}") from error
    if device.type == "meta":
        raise CommandError(f"can't use device {name!r}: it holds no data, so nothing runs on it")
    return device


def load_model(
    name: str,
    attention: str | None,
    dtype: torch.dtype,
    edit: Callable[[Any], Any] = lambda config: config,
) -> Any:
    """With no `attention`, the model has its default: SDPA, if it is written for that.

    `edit` gives the configuration to use in place of the model's own.
    """
    _check_name(name)
    if importlib.util.find_spec("transformers") is None:
        raise CommandError("loading a model needs transformers. Run: pip install transformers")
    import transformers  # It takes seconds, and most commands don't need it.

    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # about absent CUDA
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        config = edit(transformers.AutoConfig.from_pretrained(name, trust_remote_code=False))
        kind: Any = transformers.AutoModel
        if type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
            kind = transformers.AutoModelForSeq2SeqLM
        elif any(x.endswith(("CausalLM", "LMHeadModel")) for x in config.architectures or ()):
            kind = transformers.AutoModelForCausalLM
        elif type(config) not in transformers.MODEL_MAPPING and config.architectures:
            kind = getattr(transformers, config.architectures[0])  # an encoder and a decoder, say
        model = kind.from_pretrained(
            name, config=config, attn_implementation=attention, dtype=dtype
        )
    except Exception as error:  # The hub, HTTP and file libraries each raise their own kinds.
        raise CommandError(f"can't load {name!r}: {first_line(error)}") from error
    return model


def sharing_weights(model: torch.nn.Module) -> torch.nn.Module:
    """A copy that can be changed, and that reads the same memory, as a fair race needs."""
    return copy.deepcopy(model, {id(x): x for x in model.parameters()})


def check_room(model: Any, batch: int, tokens: int) -> None:
    """Linux may grant memory that it lacks, and kill the process once that is filled."""
    width = getattr(model.config.get_text_config(), "hidden_size", 1)
    least = batch * tokens * width * model.dtype.itemsize
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if model.device.type == "cpu" and least > memory:
        raise CommandError(
            f"these sizes are too large for memory: {batch} x {tokens} tokens need at least "
            f"{least / 2**30:.0f} GiB, and this machine has {memory / 2**30:.0f}"
        )


def positions_of(model: Any) -> int | None:
    """The config's position limit. A model with no position embeddings can exceed it."""
    config = model.config.get_text_config()
    limit = getattr(
        config, "max_position_embeddings", getattr(config, "max_target_positions", None)
    )
    return limit if limit is None or limit > 0 else None


@contextlib.contextmanager
def blaming_positions(model: Any, tokens: int, flags: str) -> Iterator[None]:
    """Explains the failure of a model that has run past its table of positions."""
    try:
        yield
    except (IndexError, RuntimeError) as error:
        limit = positions_of(model)
        if limit is None or tokens <= limit - _UNUSED_POSITIONS or is_too_large(error):
            raise
        raise CommandError(
            f"can't run {model.name_or_path} at this context: {tokens} tokens go past its table "
            f"of {limit} positions. Lower {flags}"
        ) from error


def _check_name(name: str) -> None:
    """transformers takes any non-folder for a hub name, and gives a confusing error."""
    if os.path.isdir(name):
        if not os.path.isfile(os.path.join(name, "config.json")):
            raise CommandError(f"can't load {name!r}: that folder has no config.json")
    elif os.path.exists(name):
        raise CommandError(f"can't load {name!r}: it is a file, and a model is a folder")
    elif not _HUB_NAME.fullmatch(name):
        raise CommandError(f"can't load {name!r}: there is no such folder")
