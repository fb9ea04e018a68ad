"""Under torchrun, two ranks of the example follow the losses of one process."""

import os
import re
import subprocess
import sys

import pytest
import torch

import attnfuse
from examples.distributed import train

TOKENS, STEPS = 64, 3


def _losses_of_one_process(monkeypatch):
    def attend(*qkv, group, strategy, **features):
        return attnfuse.attention(*qkv, **features, backend="reference")

    monkeypatch.setattr(attnfuse, "context_parallel_attention", attend)
    torch.manual_seed(0)
    layer, x = train.Layer("ring"), torch.randn(1, TOKENS, train.HEADS * train.HEAD_DIM)
    optimizer = torch.optim.SGD(layer.parameters(), lr=20.0)
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = (layer(x) - x).square().mean()
        loss.backward()
        optimizer.step()
        yield loss.item()


def test_two_ranks(tmp_path, monkeypatch):
    command = [
        *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
        # Files and loopback, where --standalone would open a server.
        *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"),
        f"--rdzv-endpoint={tmp_path / 'rendezvous'}",
        *(train.__file__, f"--tokens={TOKENS}", f"--steps={STEPS}"),
        f"--init-method={(tmp_path / 'store').as_uri()}",
    ]
    environment = os.environ | {
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    }
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", result.stdout)]
    assert losses == pytest.approx([*_losses_of_one_process(monkeypatch)], abs=1e-5)
    assert losses[-1] < losses[0]
