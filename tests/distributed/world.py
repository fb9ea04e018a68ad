"""Real ranks for tests: started once for a file, they then run one function after another.

    world = world_fixture(4)

    def ring(size):                      # at module level; runs on every rank
        group = group_of(size)           # the 4 ranks as groups of 1, 2, 3 or 4
        ...                              # assert here

    def test_ring(world):
        world.run(ring, 2, ranks=2)      # each rank's result; a rank's exception is raised here

Ranks are forked where that is safe, because importing torch takes longer than most tests.
"""

import contextlib
import datetime
import functools
import importlib
import multiprocessing
import os
import sys
import tempfile
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

TIMEOUT = datetime.timedelta(minutes=10)
_GROUPS = {}


class RankError(AssertionError):
    pass


def group_of(size):
    """On a rank: the process group of the first `size` ranks."""
    return _GROUPS[size]


@functools.cache
def mesh_of(*shape):
    """On a rank: a mesh of the first ranks. One of two dimensions takes every rank."""
    if len(shape) == 1:
        return DeviceMesh.from_group(group_of(*shape), device().type)
    return init_device_mesh(device().type, shape)


def collectives(*groups):
    """On a rank: how many collectives these groups have run so far, in compiled code too."""
    return sum(group._get_sequence_number_for_group() for group in groups)


def device():
    """On a rank: where its tensors belong."""
    if dist.get_backend() == "nccl":
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


class World:
    def __init__(self, size, backend="gloo", timeout=TIMEOUT):
        self.size, self.backend, self.timeout = size, backend, timeout
        self.processes, self.pipes = [], []

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.stop()

    def run(self, function, *args, ranks=None, **kwargs):
        """Calls a module-level function on the first `ranks` ranks, and returns their results."""
        pipes = self.submit(function, *args, ranks=ranks, **kwargs)
        results = {}
        while len(results) < len(pipes):
            for pipe in wait([pipe for pipe in pipes if pipe not in results]):
                try:
                    results[pipe] = self.result(pipes.index(pipe))
                except BaseException:
                    self.stop()  # The others may be waiting for it. The next test starts anew.
                    raise
        return [results[pipe] for pipe in pipes]

    def submit(self, function, *args, ranks=None, **kwargs):
        if not self.processes:
            self._start()
        for pipe in self.pipes[:ranks]:
            pipe.send((function.__module__, function.__name__, args, kwargs))
        return self.pipes[:ranks]

    def result(self, rank):
        try:
            failure, result = self.pipes[rank].recv()
        except EOFError:
            failure = "it died"
        if failure:
            raise RankError(f"rank {rank} failed: {failure}")
        return result

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        if self.processes:
            self.folder.cleanup()
        self.processes, self.pipes = [], []

    def _start(self):
        context = multiprocessing.get_context("fork" if _can_fork() else "spawn")
        self.folder = tempfile.TemporaryDirectory()
        store = Path(self.folder.name, "store").as_uri()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = (theirs, rank, self.size, self.backend, store, self.timeout)
            self.processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()


def world_fixture(size, backend="gloo"):
    """A fixture to assign to `world`. With "nccl" it skips unless there are enough GPUs."""

    @pytest.fixture(scope="module")
    def world():
        if backend == "nccl" and torch.cuda.device_count() < size:
            pytest.skip(f"needs {size} GPUs")
        # A first compile imports for seconds. Ranks that are forked afterwards need not.
        torch.compile(torch.sin, backend="aot_eager")(torch.ones(1))
        with World(size, backend) as ranks:
            yield ranks

    return world


def _can_fork():
    """CUDA does not survive a fork, nor does autograd once this process has run a backward."""
    if torch.cuda.is_available():
        return False
    probe = multiprocessing.get_context("fork").Process(target=_differentiate)
    probe.start()
    probe.join()
    return probe.exitcode == 0


def _differentiate():
    try:
        torch.ones((), requires_grad=True).backward()
    except RuntimeError:
        sys.exit(1)


def _serve(pipe, rank, size, backend, store, timeout):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    torch.set_num_threads(1)
    if backend == "nccl":
        torch.cuda.set_device(rank)
    dist.init_process_group(backend, store, timeout, size, rank)
    _GROUPS[size] = dist.group.WORLD
    _GROUPS.update({n: dist.new_group(range(n), timeout) for n in range(1, size)})
    parent = multiprocessing.parent_process().sentinel
    with contextlib.suppress(EOFError):
        while parent not in wait([pipe, parent]):
            module, name, args, kwargs = pipe.recv()
            try:
                pipe.send((None, getattr(importlib.import_module(module), name)(*args, **kwargs)))
            except BaseException:
                pipe.send((traceback.format_exc(), None))
