"""Writes reference/api.md from the signatures and docstrings of the public names."""

import argparse
import dataclasses
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attnfuse
from attnfuse.hf import TransformersCache

GROUPS = {
    "Whole models": "optimize restore activate deactivate incremental OptimizationReport",
    "Calling attention": "attention attention_weights explain Explanation SparseMask KVCache",
    "transformers": "register_transformers hf.TransformersCache",
    "Compiling": "report fuse_attention decompose Report Site",
    "Several devices": "context_parallel_attention shard_sequence unshard_sequence",
    "Drop-ins": "scaled_dot_product_attention flex_attention DotProductAttention InferenceParams",
    "Errors and warnings": "UnsupportedError OutOfPagesError FallbackWarning",
}

INTRODUCTION = """\
# Public names

These names are all in the `attnfuse` package. `attnfuse.flash_attn` also has
[flash-attn's functions](../migrating.md), with flash-attn's own signatures.

This page is made from the docstrings, by
`tools/bazel run //tools/manual:api_reference -- docs/reference/api.md`."""

SECTION = re.compile(r"(Args|Attributes|Raises|Returns):\n(.*)", re.DOTALL)
CODE_OR_TEXT = re.compile(r"(`[^`]*`)|([*<])")


def page() -> str:
    names = {name for group in GROUPS.values() for name in group.split()}
    if missing := set(attnfuse.__all__) - names:
        raise ValueError(f"GROUPS has no place for {sorted(missing)}")
    blocks = [INTRODUCTION]
    for title, group in GROUPS.items():
        blocks.append(f"## {title}")
        for name in group.split():
            blocks.extend(_entry(name))
    return "\n\n".join(blocks) + "\n"


def _entry(path: str) -> Iterator[str]:
    value: Any = attnfuse
    for name in path.split("."):
        value = getattr(value, name)
    if not value.__doc__:
        raise ValueError(f"attnfuse.{path} has no docstring")
    yield f"### {name}"
    if _is_called_by_users(value):
        yield _code(_signature(f"attnfuse.{path}", value))
    yield from markdown(value.__doc__)
    if inspect.isclass(value):
        yield from _members(value)


def _code(signature: str) -> str:
    return "\n".join(["```text", *textwrap.wrap(signature, 96, subsequent_indent=" " * 4), "```"])


def _is_called_by_users(value: Any) -> bool:
    """Results, errors and masks are made by attnfuse, so their constructors are left out."""
    if not inspect.isclass(value):
        return True
    is_result = dataclasses.is_dataclass(value) or issubclass(value, Exception)
    return not is_result and value is not attnfuse.SparseMask


def _members(owner: type) -> Iterator[str]:
    """A list of the simple members, and then a heading for each that is too long for a list."""
    items: list[str] = []
    entries: list[str] = []
    for name, member in vars(owner).items():
        if name.startswith("_") or not (isinstance(member, property) or inspect.isroutine(member)):
            continue
        if _only_serves_its_base(owner, name, member.__doc__):
            continue
        title = name if isinstance(member, property) else _signature(name, getattr(owner, name))
        blocks = [*markdown(member.__doc__ or "")]
        if len(title) > 96 or any(block.startswith("**") for block in blocks):
            entries += [f"#### {owner.__name__}.{name}", _code(title), *blocks]
        else:
            text = " ".join(" ".join(blocks).split())
            items.append(f"- `{title}`: {text}" if text else f"- `{title}`")
    if items:
        yield "**Members**"
        yield "\n".join(items)
    yield from entries


def _only_serves_its_base(owner: type, name: str, docstring: str | None) -> bool:
    """Overrides that say nothing new, and those that only transformers calls, are left out."""
    if not any(hasattr(base, name) for base in owner.__bases__):
        return False
    return not docstring or owner is TransformersCache


def _signature(name: str, function: Any) -> str:
    """Without annotations, whose text changes with the versions of Python and torch.

    It also leaves out `**unknown`, which only serves to explain a misspelt keyword.
    """
    bare = [
        parameter.replace(annotation=inspect.Parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name not in ("self", "unknown")
    ]
    return f"{name}{inspect.Signature(bare)}"


def markdown(docstring: str) -> Iterator[str]:
    """The paragraphs of a docstring, with each section such as `Args:` turned into a list."""
    for paragraph in inspect.cleandoc(docstring).split("\n\n"):
        if not (section := SECTION.fullmatch(paragraph)):
            yield _escaped(paragraph)
            continue
        title, body = section[1], textwrap.dedent(section[2])
        if title == "Returns":
            yield f"**Returns:** {_escaped(body)}"
            continue
        yield f"**{'Arguments' if title == 'Args' else title}**"
        yield "\n".join(_item(x) for x in re.split(r"\n(?=\S)", body))


def _item(entry: str) -> str:
    names, text = entry.split(": ", 1)
    quoted = ", ".join(f"`{name}`" for name in names.split(", "))
    return f"- {quoted}: {_escaped(' '.join(text.split()))}"


def _escaped(text: str) -> str:
    """Outside backticks, a docstring's * and < are not markup."""
    return CODE_OR_TEXT.sub(lambda x: x[1] or {"*": r"\*", "<": "&lt;"}[x[2]], text)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.parse_args().file.write_text(page())
