"""The modules under `attnfuse` that live in other packages."""

import importlib

import pytest


@pytest.mark.parametrize("part", ["", ".bert_padding", ".flash_attn_interface", ".layers.rotary"])
def test_an_alias_is_the_module_itself(part):
    module = importlib.import_module(f"attnfuse.flash_attn{part}")
    assert module is importlib.import_module(f"attnfuse_flash{part}")
    assert module.__name__ == module.__spec__.name == f"attnfuse_flash{part}"


@pytest.mark.parametrize("name", ["attnfuse.cli", "attnfuse.flash_attn.nothing"])
def test_a_module_that_is_missing_is_named(name):
    with pytest.raises(ModuleNotFoundError, match=name):
        importlib.import_module(name)
