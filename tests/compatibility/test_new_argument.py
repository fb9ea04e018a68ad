"""Follows docs/contributing.md on a copy of the source, to add `gain`: a factor for each head."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import attnfuse_core
import attnfuse_ops

# Each file, and the lines that go after others in it.
EDITS = {
    "attnfuse_core/features.py": {
        '    SINKS = "sinks"\n': '    GAIN = "gain"\n    GAIN_GRADIENT = "the gradient of gain"\n',
    },
    "attnfuse_core/call.py": {
        "CENTERED_KEYS)\n    ] = None\n": "    gain: Annotated[Tensor | None, "
        'TensorRow("h", FLOATS, Feature.GAIN, Feature.GAIN_GRADIENT)] = None\n',
    },
    "attnfuse_ops/functional.py": {
        "    backward: str | None = None,\n": "    gain: Tensor | None = None,\n",
        "page_table, seed,": " gain=gain,",
    },
}

USE_IT = """
import types, pytest, torch, attnfuse, attnfuse_ops, attnfuse_reference as reference
from attnfuse_core import Feature, Outputs, Support
from tests.compatibility import surface

assert surface.breaks(surface.read(surface.SNAPSHOT), surface.current()) == []

x, gain = torch.randn(2, 3, 5, 8), torch.randn(3, requires_grad=True)
with pytest.raises(attnfuse.UnsupportedError, match="reference refuses: does not support gain"):
    attnfuse.attention(x, x, x, gain=gain)
with pytest.raises(ValueError, match=r"gain must have shape .Hq. = .3,., got .2,."):
    attnfuse.attention(x, x, x, gain=gain[:2])
with pytest.raises(TypeError, match="gain must have dtype .* got torch.int64"):
    attnfuse.attention(x, x, x, gain=gain.long())

def forward(problem, tensors):
    out, lse = reference.forward(problem, tensors)
    return Outputs(out * tensors.gain[:, None, None], lse)

def backward(problem, tensors, outputs, grad_out, grad_lse):
    return {"gain": (outputs.out * grad_out).sum((0, 2, 3)) / tensors.gain}

features = [Feature.GAIN, Feature.GAIN_GRADIENT, Feature.BACKWARD]
attnfuse_ops.register_backend("mine", types.SimpleNamespace(
    SUPPORT=Support(None, [torch.float32], features), priority=lambda problem: 1,
    kernel_name=lambda problem: "mine", forward=forward, backward=backward,
))

def ours(gain):
    return attnfuse.attention(x, x, x, gain=gain).square().sum()

def by_hand(gain):
    return (attnfuse.attention(x, x, x, backend="cpu") * gain[:, None, None]).square().sum()

expected = torch.autograd.grad(by_hand(gain), gain)
for function in (ours, torch.compile(ours, fullgraph=True, backend="aot_eager")):
    torch.testing.assert_close(torch.autograd.grad(function(gain), gain), expected)
gains = torch.randn(4, 3)
torch.testing.assert_close(*(torch.vmap(torch.func.grad(f))(gains) for f in (ours, by_hand)))
"""


def test_three_files_are_enough(tmp_path):
    for package in (attnfuse_core, attnfuse_ops):
        shutil.copytree(Path(package.__file__).parent, tmp_path / package.__name__)
    for name, additions in EDITS.items():
        text = (tmp_path / name).read_text()
        for old, new in additions.items():
            assert text.count(old) == 1, old
            text = text.replace(old, old + new)
        (tmp_path / name).unlink()
        (tmp_path / name).write_text(text)
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    subprocess.run([sys.executable, "-c", USE_IT], env=env, check=True)
