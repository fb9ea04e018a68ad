"""How busy the kernel's tasks would keep many threads. It is computed, by balance.cc, not timed."""

import os
import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="module", params=[8, 16])
def use_of(request, tmp_path_factory):
    program = tmp_path_factory.mktemp("balance") / "balance"
    flags = ["-std=c++20", "-w", "-Wno-psabi", f"-DATTNFUSE_LANES={request.param}", "-o", program]
    source = Path(__file__).with_name("balance.cc")
    subprocess.run([os.environ.get("CXX", "g++"), *flags, source], check=True)

    def use_of(*sizes):
        return [*map(float, subprocess.check_output([program, *map(str, sizes)]).split())]

    return use_of


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("threads", [2, 16, 64, 96])
def test_one_sequence_of_eight_heads(use_of, threads, causal):
    forward, backward = use_of(threads, 1, 8, 8, 2048, 2048, causal)
    assert min(forward, backward) >= 0.85


def test_one_long_sequence_fills_the_largest_machines(use_of):
    assert min(use_of(192, 1, 32, 8, 8192, 8192, 1)) >= 0.85


def test_decoding_one_sequence(use_of):
    forward, _ = use_of(64, 1, 32, 8, 1, 32768, 0)
    assert forward >= 0.85
