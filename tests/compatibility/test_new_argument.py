"""Follows docs/contributing.md on a copy of the source, to add a tensor and an option.

`gain` is a factor for each head's output, and `shift` a number that is added to every output.
"""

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
        '    DROPOUT = "dropout"\n': '    SHIFT = "shift"\n',
    },
    "attnfuse_core/call.py": {
        "CENTERED_KEYS)\n    ] = None\n": "    gain: Annotated[Tensor | None, "
        'TensorRow("h", FLOATS, Feature.GAIN, Feature.GAIN_GRADIENT)] = None\n',
        "BATCH_INVARIANCE)] = False\n": "    shift: Annotated[float, "
        'OptionRow("float", Feature.SHIFT, "be at least 0", lambda x: x >= 0)] = 0.0\n',
    },
    "attnfuse_ops/calls/functional.py": {
        "    backward: str | None = None,\n": "    gain: Tensor | None = None,\n"
        "    shift: float = 0.0,\n",
        "score_mod, descale, backward,": " gain, shift,",
    },
}

USE_IT = """
import types, pytest, torch, attnfuse, attnfuse_ops, attnfuse_reference as reference
from attnfuse_core import Feature, Outputs, Support
from tests.compatibility import surface

assert surface.breaks(surface.read(surface.SNAPSHOT), surface.current()) == []

torch.set_default_dtype(torch.float64)
x, gain = torch.randn(2, 3, 5, 8), torch.randn(3, requires_grad=True)
with pytest.raises(attnfuse.UnsupportedError, match="reference refuses: does not support gain"):
    attnfuse.attention(x, x, x, gain=gain)
with pytest.raises(ValueError, match=r"gain must have shape .Hq. = .3,., got .2,."):
    attnfuse.attention(x, x, x, gain=gain[:2])
with pytest.raises(TypeError, match="gain must have dtype .* got torch.int64"):
    attnfuse.attention(x, x, x, gain=gain.long())
with pytest.raises(attnfuse.UnsupportedError, match="reference refuses: does not support shift"):
    attnfuse.attention(x, x, x, shift=1.0)
with pytest.raises(ValueError, match="shift must be at least 0, got -1.0"):
    attnfuse.attention(x, x, x, shift=-1.0)
with pytest.raises(TypeError, match="shift must be a float, got str"):
    attnfuse.attention(x, x, x, shift="1")

def forward(problem, tensors):
    out, lse = reference.forward(problem, tensors)
    return Outputs(out * tensors.gain[:, None, None] + problem.option("shift"), lse)

def backward(problem, tensors, outputs, grad_out, grad_lse):
    scaled = outputs.out - problem.option("shift")
    return {"gain": (scaled * grad_out).sum((0, 2, 3)) / tensors.gain}

features = [Feature.GAIN, Feature.GAIN_GRADIENT, Feature.SHIFT, Feature.BACKWARD]
attnfuse_ops.register_backend("mine", types.SimpleNamespace(
    SUPPORT=Support(None, [torch.float64], features), priority=lambda problem: 1,
    kernel_name=lambda problem: "mine", forward=forward, backward=backward,
))

def ours(gain, shift=0.5):
    return attnfuse.attention(x, x, x, gain=gain, shift=shift).square().sum()

def by_hand(gain, shift=0.5):
    out = attnfuse.attention(x, x, x, backend="-mine")
    return (out * gain[:, None, None] + shift).square().sum()

for shift in (0.0, 2.0, 3.0, 0.0):
    torch.testing.assert_close(ours(gain, shift), by_hand(gain, shift))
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
