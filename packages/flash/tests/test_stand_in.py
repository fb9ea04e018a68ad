"""Unedited code that looks for flash-attn."""

import importlib
import importlib.util
import sys
from importlib import metadata
from types import ModuleType

import pytest
import torch
import transformers
from transformers.utils import import_utils

import attnfuse_flash
from attnfuse_ops import kernels_in_profile


@pytest.fixture(autouse=True)
def undone(monkeypatch):
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path])
    yield
    for name in [name for name in sys.modules if name.startswith("flash_attn")]:
        del sys.modules[name]
    forget_what_transformers_found()


def forget_what_transformers_found():
    for name, function in vars(import_utils).items():
        if ("flash_attn" in name or "distribution" in name) and hasattr(function, "cache_clear"):
            function.cache_clear()


def test_importing_the_adapters_stands_in_for_nothing():
    assert importlib.util.find_spec("flash_attn") is None
    with pytest.raises(metadata.PackageNotFoundError):
        metadata.version("flash-attn")


def test_imports_find_the_adapters():
    attnfuse_flash.stand_in()
    attnfuse_flash.stand_in()
    assert importlib.util.find_spec("flash_attn").name == "flash_attn"
    import flash_attn

    assert flash_attn.flash_attn_func is attnfuse_flash.flash_attn_func
    assert (
        flash_attn.flash_attn_interface.flash_attn_with_kvcache
        is flash_attn.flash_attn_with_kvcache
    )
    assert importlib.util.find_spec("flash_attn") is flash_attn.__spec__

    from flash_attn.bert_padding import index_first_axis, pad_input, unpad_input  # noqa: F401
    from flash_attn.flash_attn_interface import _wrapped_flash_attn_forward  # noqa: F401
    from flash_attn.layers.rotary import apply_rotary_emb

    assert apply_rotary_emb is attnfuse_flash.layers.rotary.apply_rotary_emb

    import flash_attn_interface
    from flash_attn.layers.rotary import RotaryEmbedding
    from flash_attn.ops.triton.rotary import apply_rotary
    from flash_attn_3.flash_attn_interface import flash_attn_func

    assert RotaryEmbedding is attnfuse_flash.layers.rotary.RotaryEmbedding
    assert apply_rotary is attnfuse_flash.ops.triton.rotary.apply_rotary
    assert flash_attn_func is flash_attn_interface.flash_attn_func
    assert flash_attn_func is attnfuse_flash.flash_attn_3.flash_attn_func


@pytest.mark.parametrize(
    "name",
    ["flash_attn.cute", "flash_attn.losses", "flash_attn.ops.triton.layer_norm", "flash_attn_3._C"],
)
def test_a_module_that_we_lack_names_attnfuse_and_a_probe_finds_none(name):
    attnfuse_flash.stand_in()
    with pytest.raises(ModuleNotFoundError, match=f"'{name}': attnfuse stands in") as error:
        importlib.import_module(name)
    assert error.value.name == name
    with pytest.raises(ModuleNotFoundError, match="attnfuse stands in"):
        __import__(f"{name}.inner")
    assert importlib.util.find_spec(name) is None


@pytest.mark.parametrize("found", ["alone", "alone and imported", "beside a broken flash-attn"])
def test_an_installed_flash_attn_4_stays_in_view(found, tmp_path, monkeypatch):
    (cute := tmp_path / "flash_attn" / "cute").mkdir(parents=True)
    (cute / "__init__.py").write_text("from flash_attn.cute.interface import VERSION")
    (cute / "interface.py").write_text("VERSION = 4")
    if "broken" in found:
        for name in ("__init__.py", "losses.py"):
            (cute.parent / name).write_text("raise ImportError('undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    if "imported" in found:
        importlib.import_module("flash_attn.cute")
    attnfuse_flash.stand_in()
    import flash_attn.cute.interface

    assert flash_attn.cute.VERSION == flash_attn.cute.interface.VERSION == 4
    assert flash_attn.flash_attn_func is attnfuse_flash.flash_attn_func
    with pytest.raises(ModuleNotFoundError, match="attnfuse stands in"):
        importlib.import_module("flash_attn.losses")


def test_version_checks_find_them_and_nothing_else():
    attnfuse_flash.stand_in()
    versions = {metadata.version(name) for name in ("flash_attn", "flash-attn", "Flash.Attn")}
    assert versions == {importlib.import_module("flash_attn").__version__} == {"2.8.3"}
    assert metadata.version("flash-attn-3") == "3.0.0"
    assert torch.__version__.startswith(metadata.version("torch"))
    with pytest.raises(metadata.PackageNotFoundError):
        metadata.version("flash-attn-4")


def test_they_go_ahead_of_an_installed_one_unless_that_was_imported(tmp_path, monkeypatch):
    (tmp_path / "flash_attn.py").write_text("raise ImportError('undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    sys.modules["flash_attn"] = ModuleType("flash_attn")
    with pytest.raises(RuntimeError, match="must come before flash_attn is imported"):
        attnfuse_flash.stand_in()
    del sys.modules["flash_attn"]
    attnfuse_flash.stand_in()
    assert importlib.import_module("flash_attn").flash_attn_func is attnfuse_flash.flash_attn_func


def test_transformers_runs_its_flash_attention_on_them(monkeypatch):
    """transformers also asks for a GPU, which is the one thing that this pretends."""
    attnfuse_flash.stand_in()
    forget_what_transformers_found()
    with monkeypatch.context() as pretending:
        pretending.setattr(import_utils, "is_torch_cuda_available", lambda: True)
        assert import_utils.is_flash_attn_2_available()
    assert import_utils.is_flash_attn_greater_or_equal("2.6.0")

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 50}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
    scores = {"sliding_window": 5, "attn_logit_softcapping": 1.0, "initializer_range": 0.3}
    torch.manual_seed(0)
    model = transformers.Gemma2ForCausalLM(transformers.Gemma2Config(**sizes, **heads, **scores))
    model, tokens = model.half(), torch.randint(3, 50, (2, 12))
    padded = torch.arange(12) >= torch.tensor([[0], [4]])

    def logits(implementation):
        model.config._attn_implementation = implementation
        with torch.no_grad():
            return model(tokens).logits, model(tokens, padded.long()).logits[padded]

    with torch.profiler.profile() as profile:
        actual = logits("flash_attention_2")
    assert sum(kernels_in_profile(profile).values()) == 4
    torch.testing.assert_close(actual, logits("eager"), rtol=0, atol=0.02)
