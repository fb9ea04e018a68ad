"""The modules under `attnfuse` that live in other packages."""

import importlib
import pickle
import subprocess
import sys

import pytest

import attnfuse


@pytest.mark.parametrize(
    ("alias", "home"),
    [
        ("attnfuse.hf", "attnfuse_hf"),
        ("attnfuse.hf.cache", "attnfuse_hf.cache"),
        ("attnfuse.te.module", "attnfuse_te.module"),
        ("attnfuse.flash_attn", "attnfuse_flash"),
        ("attnfuse.flash_attn.bert_padding", "attnfuse_flash.bert_padding"),
        ("attnfuse.distributed", "attnfuse_distributed"),
        ("attnfuse.cli", "attnfuse_cli"),
        ("attnfuse.benchmark.ring", "attnfuse_cli.benchmark.ring"),
    ],
)
def test_an_alias_is_the_module_itself(alias, home):
    module = importlib.import_module(alias)
    assert module is importlib.import_module(home)
    assert module.__name__ == module.__spec__.name == home


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("functional", "attention"),
        ("drop_in", "scaled_dot_product_attention"),
        ("distributed.context", "context_parallel_attention"),
    ],
)
def test_a_function_that_a_pickled_model_holds_still_loads(module, name):
    assert pickle.loads(f"cattnfuse.{module}\n{name}\n.".encode()) is getattr(attnfuse, name)


@pytest.mark.parametrize("name", ["attnfuse.nothing", "attnfuse.hf.nothing"])
def test_a_module_that_is_missing_is_named(name):
    with pytest.raises(ModuleNotFoundError, match=name):
        importlib.import_module(name)


def test_an_alias_runs_as_a_program():
    command = [sys.executable, "-m", "attnfuse.benchmark.ring", "--help"]
    assert "--ranks" in subprocess.check_output(command, text=True)
