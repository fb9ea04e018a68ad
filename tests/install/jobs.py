"""Each package's job, as a user's script: `jobs.py JOB ARGUMENT...`, in a venv of few wheels."""

import importlib
import importlib.util
import pkgutil
import shutil
import sys

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from attnfuse_core import Gpu, Options, Problem, Tensors, check_call

q, k, v = qkv = torch.randn(3, 1, 2, 16, 16, requires_grad=True)
TENSORS = Tensors(*qkv.detach())
CAUSAL = Problem.of(TENSORS, Options(causal=True))
ON_A_GPU = CAUSAL._replace(
    device=torch.device("cuda"), dtype=torch.bfloat16, gpu=Gpu(90, 92400, present=False)
)


def refused(call, kind):
    try:
        call()
    except kind as error:
        return str(error)
    raise AssertionError(f"no {kind.__name__}")


def core():
    assert (CAUSAL.q_heads, CAUSAL.scale) == (2, 0.25)
    assert "layout" in refused(lambda: check_call(TENSORS, Options(layout="dshb")), ValueError)


def attend(package):
    out, _ = importlib.import_module(package).forward(CAUSAL, TENSORS)
    torch.testing.assert_close(out, sdpa(q, k, v, is_causal=True))


def attend_with_no_compiler(package):
    assert not any(map(shutil.which, ["cc", "c++", "gcc", "g++"]))
    assert importlib.util.find_spec("triton") is None
    attend(package)


def accept_a_gpu(package):
    assert importlib.import_module(package).refusals(ON_A_GPU) == []


def ops(backend):
    """torch's own kernels take plain attention, but a softcap needs one of ours."""
    from attnfuse_ops import attention, explain

    def agree(out, expected):
        torch.testing.assert_close(out, expected)
        gradients = (torch.autograd.grad(x.sum(), qkv) for x in (out, expected))
        torch.testing.assert_close(*gradients)

    assert explain(q, k, v).backend == backend
    agree(attention(q, k, v, causal=True), sdpa(q, k, v, is_causal=True))
    assert explain(q, k, v, softcap=2.0).backend == ("reference" if backend == "sdpa" else backend)
    agree(attention(q, k, v, softcap=2.0), (2 * torch.tanh(q @ k.mT / 8)).softmax(-1) @ v)


def te():
    from attnfuse_te import DotProductAttention

    out = DotProductAttention(2, 16)(*(x.permute(2, 0, 1, 3) for x in qkv))
    torch.testing.assert_close(out, sdpa(q, k, v, is_causal=True).permute(2, 0, 1, 3).flatten(2))


def export():
    from attnfuse_export import decompose
    from attnfuse_ops import attention

    model = type("Model", (torch.nn.Module,), {"forward": lambda self, *x: attention(*x)})()
    inputs = tuple(x.clone() for x in qkv.detach())
    plain = decompose(torch.export.export(model, inputs))
    torch.testing.assert_close(plain.module()(*inputs), sdpa(*inputs))


def flash():
    importlib.import_module("attnfuse_flash").stand_in()
    out = importlib.import_module("flash_attn").flash_attn_func(*(x.transpose(1, 2) for x in qkv))
    torch.testing.assert_close(out, sdpa(q, k, v).transpose(1, 2))


def inductor():
    from attnfuse_inductor import report

    def by_hand(q, k, v):
        return (q @ k.mT / 4).softmax(-1) @ v

    assert [site.fused for site in report(by_hand, *qkv.detach()).sites] == [True]
    compiled = torch.compile(by_hand, backend="attnfuse", fullgraph=True)
    torch.testing.assert_close(compiled(*qkv.detach()), sdpa(q, k, v))


def save_a_model(folder):
    import transformers

    sizes = {"n_embd": 16, "n_head": 2, "n_layer": 1, "vocab_size": 32, "n_positions": 64}
    transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).save_pretrained(folder)


def import_everything():
    for top in (x.name for x in pkgutil.iter_modules() if x.name.startswith("attnfuse")):
        package = importlib.import_module(top)
        assert package.__file__.startswith(sys.prefix)
        for module in pkgutil.walk_packages(package.__path__, f"{top}."):
            if not module.name.endswith(".__main__"):
                importlib.import_module(module.name)


if __name__ == "__main__":
    import_everything()
    globals()[sys.argv[1]](*sys.argv[2:])
