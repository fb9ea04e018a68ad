"""torch's private names may change in any release, so each package keeps them in one module."""

import ast
import collections
import re
from pathlib import Path

import pytest
import torch

SOURCES = sorted(Path(__file__).absolute().parents[2].glob("packages/*/src"))
# These are public in spite of their underscores.
NAMED_TUPLE = set(dir(collections.namedtuple("Empty", [])))
# Such as "torch._C" and "aten::_softmax".
PRIVATE_PATH = re.compile(r"(torch|aten)((\.|::)\w+)*(\.|::)_[a-zA-Z][\w.]*")


def is_private(name):
    return re.match(r"_[a-zA-Z]", name) is not None


def defined_in(tree):
    """The names that a module gives to its own functions, classes, variables and attributes."""
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()):
                yield name
            case ast.Attribute(ast.Name("self" | "cls"), name, ast.Store()):
                yield name


def names_for_torch(tree):
    """What a module imports from torch, and its aliases such as `aten = torch.ops.aten`."""
    names = set()
    for node in ast.walk(tree):
        match node:
            case ast.Import(aliases):
                names |= {x.asname or "torch" for x in aliases if x.name.split(".")[0] == "torch"}
            case ast.ImportFrom(str(module), aliases) if module.split(".")[0] == "torch":
                names |= {x.asname or x.name for x in aliases}
            case ast.Assign([ast.Name(name)], value) if root_of(value) in names:
                names.add(name)
    return names


def root_of(node):
    while isinstance(node, ast.Attribute):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def private_uses(tree, ours):
    """Types are unknown here, so a private attribute that is not ours counts as torch's."""
    from_torch = names_for_torch(tree)
    inherited = {name for name in dir(torch.nn.Module()) if is_private(name)}
    ours = (ours | NAMED_TUPLE) - inherited
    for node in ast.walk(tree):
        match node:
            case ast.Import(aliases):
                found = [x.name for x in aliases if PRIVATE_PATH.fullmatch(x.name)]
            case ast.ImportFrom(str(module), aliases):
                paths = [f"{module}.{x.name}" for x in aliases]
                found = [path for path in paths if PRIVATE_PATH.fullmatch(path)]
            case ast.Constant(str(text)) if PRIVATE_PATH.fullmatch(text):
                found = [text]
            case ast.ClassDef(bases=[_, *_], body=body):
                found = [x.name for x in body if getattr(x, "name", None) in inherited]
            case ast.Attribute(owner, name) | ast.Call(
                ast.Name("getattr" | "hasattr" | "setattr"), [owner, ast.Constant(str(name)), *_]
            ) if is_private(name) and (name not in ours or root_of(owner) in from_torch):
                found = [name]
            case _:
                found = []
        yield from ((node.lineno, name) for name in found)


@pytest.fixture(scope="module")
def trees():
    files = [file for folder in SOURCES for file in folder.rglob("*.py")]
    return {file: ast.parse(file.read_text()) for file in files if file.name != "torch_private.py"}


def test_the_sources_are_here():
    assert {"core", "inductor", "te"} <= {folder.parent.name for folder in SOURCES}


@pytest.mark.parametrize("folder", SOURCES, ids=lambda folder: folder.parent.name)
def test_private_names_are_in_torch_private_alone(folder, trees):
    ours = {name for tree in trees.values() for name in defined_in(tree)}
    uses = [
        f"{file.relative_to(folder)}:{line} uses {name}"
        for file, tree in trees.items()
        if file.is_relative_to(folder)
        for line, name in private_uses(tree, ours)
    ]
    assert not uses, "\n".join(["Move these to the package's torch_private.py:", *uses])


@pytest.mark.parametrize(
    ("source", "is_flagged"),
    [
        ("import torch._dynamo", True),
        ("from torch import _C", True),
        ("from torch.utils._pytree import tree_map", True),
        ("import torch as t; _C = t._C", True),
        ("import torch; aten = torch.ops.aten; _softmax = aten._softmax.default", True),
        ("op._schema", True),
        ("getattr(node, '_erased', False)", True),
        ("import_module('torch._inductor.config')", True),
        ("class A(Module):\n def f(self): self._buffers = {}", True),
        ("class A(Module):\n def _apply(self): pass", True),
        ("import torch; torch.__version__; torch.ops.aten.add_", False),
        ("options._replace(scale=1)._asdict()", False),
        ("from attnfuse_cpu import _native", False),
        ("class A:\n def f(self, other): self._held = other._held", False),
    ],
)
def test_what_counts_as_a_use(source, is_flagged):
    tree = ast.parse(source)
    assert bool(list(private_uses(tree, set(defined_in(tree))))) == is_flagged
