"""The choice between FlexAttention's backends, with stand-ins for their kernels."""

import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention

from attnfuse_core import FallbackWarning, Gpu, Problem
from attnfuse_flex import flash

Q = torch.ones(1, 1, 64, 64, dtype=torch.bfloat16)


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    monkeypatch.setattr(flash, "is_installed", lambda: True)
    monkeypatch.setattr(flash, "_AGREED", {})


def backends_run(calls=2, arch=90, flash_gives=lambda: Q, **changes):
    ran, gpu = [], Gpu(arch, None, present=False)

    def run(kernel):
        ran.append(kernel.backend)
        return (flash_gives() if kernel.backend == "FLASH" else Q), None

    for n in range(calls):
        problem = Problem(torch.device("cuda", 0), Q.dtype, 1, 1, 1, 64 + n, 64, 64, 64, 0.1)
        problem = problem._replace(gpu=gpu, score_mod=lambda score, *_: score, **changes)
        assert torch.equal(flash.on_the_best_kernel(problem, run, Q)[0], Q)
    return ran


@pytest.mark.parametrize("arch", [90, 100])
def test_flash_serves_once_it_has_agreed(arch):
    assert backends_run(arch=arch) == ["AUTO", "FLASH", "FLASH"]


@pytest.mark.parametrize("fault", [lambda: 2 * Q, lambda: Q.view(3)], ids=["wrong", "raises"])
def test_a_fault_costs_one_warning(fault):
    with pytest.warns(FallbackWarning, match="flash backend") as caught:
        assert backends_run(flash_gives=fault) == ["AUTO", "FLASH", "AUTO"]
    assert len(caught) == 1


@pytest.mark.parametrize(
    "changes", [{"arch": 80}, {"gradients": ("q",)}, {"head_dim": 256}, {"dtype": torch.float32}]
)
def test_what_stays_on_triton(changes):
    assert backends_run(**changes) == ["AUTO", "AUTO"]


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_torch_knows_the_names():
    for kernel in (flash.DEFAULT, *flash._FLASH.values()):
        flex_attention(Q, Q, Q, kernel_options={"BACKEND": kernel.backend})
    with pytest.raises(ValueError, match="BACKEND"):
        flex_attention(Q, Q, Q, kernel_options={"BACKEND": "OTHER"})
