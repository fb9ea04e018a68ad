"""Fixtures for tests that run the Triton kernels in Triton's interpreter."""

import dataclasses
import functools
import types

import pytest

from attnfuse_triton.backend import interpreting

# The interpreter computes in numpy, which warns of what a GPU does quietly, such as exp(-inf).
MARKS = [
    pytest.mark.skipif(not interpreting(), reason="needs TRITON_INTERPRET=1"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter"),
]


def hurry(monkeypatch):
    """Spares the interpreter work that changes no result, and that is most of its time."""
    from triton.runtime import interpreter

    from attnfuse_triton import direct

    # A plan holds its tile, and each test may choose others.
    monkeypatch.setattr(direct, "_planned", functools.cache(direct._planned.__wrapped__))

    # It rebinds all of triton.language at each call of each function. Once a launch is enough.
    patch_language, patched = interpreter._patch_lang, {}

    def restore():
        while patched:
            patched.popitem()[1].restore()

    def patch_once(function):
        package = function.__module__.partition(".")[0]
        if package not in patched:
            patched[package] = patch_language(function)
        return types.SimpleNamespace(restore=restore)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    # It repeats integer arithmetic in 64 bits, for assertions that are off.
    builder = interpreter.interpreter_builder
    options = dataclasses.replace(builder.options, sanitize_overflow=False)
    monkeypatch.setattr(builder, "options", options)
    # It widens bfloat16 field by field.
    convert = interpreter._convert_float

    def convert_quickly(x, source, target, rounding):
        if source.is_bf16() and target.is_fp32():
            return x.view("uint16").astype("uint32") << 16
        return convert(x, source, target, rounding)

    monkeypatch.setattr(interpreter, "_convert_float", convert_quickly)


def use_tile(monkeypatch, tile):
    monkeypatch.setattr("attnfuse_triton.launch.tile_for", lambda problem, stage: tile)
