"""The documented names and signatures, op schemas and command flags. Run it to record additions.

A surface maps each public thing to its facts, one line each. A parameter that callers may leave out
has " = " in its line, and one that they may pass by position starts with that position.
"""

import argparse
import importlib
import inspect
import itertools
import os
import pkgutil
import re
import sys
from pathlib import Path

import torch

import attnfuse_cli

SNAPSHOT = Path("tests/compatibility/surface.txt")
UPDATE = "tools/bazel run //tests/compatibility:record"
HEADER = f"# What every later release must keep. `{UPDATE}` writes it.\n"

# The docs show what these modules export, and its members, except for those in UNDOCUMENTED.
MODULES = ["attnfuse", "attnfuse.hf"]
MODULES += [f"attnfuse.flash_attn{x}" for x in ("", ".bert_padding", ".layers.rotary")]
UNDOCUMENTED = {
    "DotProductAttention": {
        "extra_repr",
        "reset_parameters",
        "set_context_parallel_group",
        "set_tensor_parallel_group",
    },
    "InferenceParams": {"batch_size", "cache_manager", "get_seqlens_pre_step"},
    "KVCache": {"extra_repr", "key_centers", "key_scales", "value_scales"},
    "TransformersCache": {"get_mask_sizes"},
}
# The docs show only calls of these, which run the reference with no other package.
CALLS = [f"attnfuse_core.{x}" for x in ("Options", "Problem.of", "Tensors")]
CALLS += ["attnfuse_reference.forward"]

MARKS = ("returns ", "has ", "is ", "accepts ")  # Facts that ask nothing of a caller.


def parameters(function):
    listed = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, p in enumerate(listed, 1):
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            yield f"accepts {'*args' if p.kind == p.VAR_POSITIONAL else '**kwargs'}"
        else:
            name = "_" if p.kind == p.POSITIONAL_ONLY else p.name
            fact = name if p.kind == p.KEYWORD_ONLY else f"{position}. {name}"
            default = getattr(p.default, "__name__", repr(p.default))  # with no address in it
            yield fact if p.default is p.empty else f"{fact} = {default}"


def python_object(name, thing):
    if not inspect.isclass(thing):
        yield name, [*parameters(thing)] if callable(thing) else []
        return
    ours = [kind for kind in thing.__mro__ if kind.__module__.startswith("attnfuse")]
    bases = [f"is {kind.__name__}" for kind in thing.__mro__[:-1] if kind not in ours]
    members = {x for kind in ours for x in (*vars(kind), *inspect.get_annotations(kind))}
    members -= UNDOCUMENTED.get(thing.__name__, set())
    members = sorted(x for x in members if not x.startswith("_"))
    methods = [x for x in members if inspect.isroutine(getattr(thing, x, None))]
    has_constructor = any({"__init__", "__new__"} & vars(kind).keys() for kind in ours)
    facts = [*parameters(thing)] if has_constructor else []
    yield name, [*facts, *bases, *(f"has {x}" for x in members if x not in methods)]
    for method in methods:
        yield f"{name}.{method}", [*parameters(getattr(thing, method))]


def python_names():
    for path in MODULES:
        module = importlib.import_module(path)
        for name in module.__all__:
            yield from python_object(f"{path}.{name}", getattr(module, name))
    for name in CALLS:
        yield name, [*parameters(pkgutil.resolve_name(name))]


def ops():
    for schema in torch._C._jit_get_all_schemas():
        if schema.name.startswith("attnfuse::"):
            name, arguments, results = re.fullmatch(r"(.+?)\((.*)\) -> (.+)", str(schema)).groups()
            listed = re.split(r", (?![^[]*])", arguments.replace("=", " = "))  # not inside a list
            star = listed.index("*") if "*" in listed else len(listed)
            by_position = [f"{position}. {x}" for position, x in enumerate(listed[:star], 1)]
            yield name, [*by_position, *listed[star + 1 :], f"returns {results}"]


def command(name, parser):
    """argparse has no public way to list a parser's arguments."""
    facts, positions = [], itertools.count(1)
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for word, subparser in action.choices.items():
                yield from command(f"{name} {word}", subparser)
        elif not isinstance(action, argparse._HelpAction):
            is_all = action.choices and action.default == [*action.choices]
            default = "" if action.required else f" = {'all' if is_all else repr(action.default)}"
            values = {None: " X", 0: "", "?": " [X]", "*": " [X...]", "+": " X..."}
            for flag in action.option_strings or [f"{next(positions)}."]:
                facts.append(f"{flag}{values.get(action.nargs, f' X*{action.nargs}')}{default}")
                facts += [f"accepts {flag} {choice}" for choice in action.choices or ()]
    yield f"$ {name}", facts


def command_line():
    return command("attnfuse", attnfuse_cli.make_parser(attnfuse_cli.COMMANDS))


def current():
    return dict(sorted([*python_names(), *ops(), *command_line()]))


def breaks(old, new):
    """Each way in which a program that was written for `old` could fail on `new`."""
    found = [f"{name} is gone" for name in old if name not in new]
    for name in (name for name in old if name in new):
        # What was required may gain a default.
        kept = {*new[name], *(fact.partition(" = ")[0] for fact in new[name])}
        found += [f"{name} lost `{fact}`" for fact in old[name] if fact not in kept]
        required = [x for x in new[name] if " = " not in x and not x.startswith(MARKS)]
        found += [f"{name} now requires `{fact}`" for fact in required if fact not in old[name]]
    return found


def read(path):
    blocks = [block.splitlines() for block in path.read_text().split("\n\n")[1:]]
    return {name: [fact.strip() for fact in facts] for name, *facts in blocks}


def text(surface):
    blocks = ("\n    ".join([name, *facts]) + "\n" for name, facts in surface.items())
    return "\n".join([HEADER, *blocks])


def record(path, surface):
    if found := breaks(read(path), surface):
        sys.exit("\n  ".join(["Nothing was recorded, as these would break callers:", *found]))
    path.write_text(text(surface))


if __name__ == "__main__":
    record(Path(os.environ.get("BUILD_WORKSPACE_DIRECTORY", ""), SNAPSHOT), current())
