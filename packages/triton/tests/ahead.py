"""Compiles the kernels of a call for a GPU that is not here, and reads the machine code."""

import re
import subprocess
import tempfile
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from attnfuse_core import Gpu, Problem, check_call
from attnfuse_triton import passes
from attnfuse_triton.tiles import tile_for

# The most that a block can opt in to, in KiB.
SHARED_MEMORY = {80: 163, 86: 99, 90: 227, 100: 227, 120: 99}


class Driver:
    """All that Triton asks of a driver before it would load a kernel."""

    def __init__(self, arch):
        self.arch = arch

    def get_current_target(self):
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self):
        return self.arch  # Triton keeps its kernels by device.

    def get_current_stream(self, device):
        return 0


class Code(NamedTuple):
    registers: int
    stack: int  # bytes a thread: what it spills
    sass: str


def compile_launch(launch, arch):
    """Goes through Triton's own launch path, so the kernel is specialised as it would be there."""
    with mock.patch.object(triton.runtime.driver, "_active", Driver(arch)):
        return launch.kernel.warmup(*launch.arguments, grid=launch.grid, **launch.options)


def launches(arch, tensors, options, choose=tile_for):
    """Every launch of forward and, if the options name gradients, of backward."""
    check_call(tensors, options)
    problem = Problem.of(tensors, options)._replace(gpu=Gpu(arch, None, present=False))
    found = []

    def record(problem, stage, plan, tensors, *own):
        found.extend(plan(problem, choose(problem, stage), tensors, *own))

    outputs = passes.forward(problem, tensors, record)
    if problem.training:
        grad_lse = torch.empty_like(outputs.lse) if options.return_lse else None
        passes.backward(problem, tensors, outputs, torch.empty_like(outputs.out), grad_lse, record)
    return found


def disassemble(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        text = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", text).groups()
    return Code(int(registers), int(stack), text)


def occupancy(kernel, code, arch):
    """How many programs a multiprocessor has registers, shared memory and tensor memory for."""
    about = kernel.metadata
    registers = 32 * about.num_warps * 8 * -(-code.registers // 8)
    # The driver keeps 1 KiB for each program.
    shared = (SHARED_MEMORY[arch] + 1) * 1024 // (about.shared + 1024)
    return min(2**16 // registers, shared, 512 // (about.tmem_size or 1))
