"""The table of rules, against the limits that NVIDIA publishes."""

import itertools
import re
import tomllib
from pathlib import Path

import pytest

import attnfuse_cudnn
from attnfuse_core import refusals_of
from attnfuse_cudnn import backend
from attnfuse_cudnn.terms import copies_keys
from attnfuse_ops.runtime.first_use.small_case import small_case
from packages.cudnn.tests.absent_gpu import problem_on
from packages.cudnn.tests.sweep import FEATURES, problem_with


def takes(arch, cudnn, dims, training):
    problem = problem_on(arch, cudnn, head_dim=dims[0], v_head_dim=dims[1], training=training)
    return not attnfuse_cudnn.refusals(problem)


@pytest.mark.parametrize(
    ("arch", "dims", "training", "last_without", "first_with"),
    [
        (80, (256, 256), False, 90900, 91002),
        (89, (192, 128), False, 90900, 91002),
        (120, (256, 256), False, 90900, 91002),
        (90, (256, 256), False, 90000, 90100),
        (100, (256, 256), False, 90800, 90900),
        (90, (256, 256), True, 90400, 90500),
        (90, (192, 128), True, 90400, 90500),
        (100, (128, 128), True, 90600, 90700),
        (100, (192, 128), True, 91002, 91100),
        (103, (192, 128), True, 91002, 91100),
        (100, (256, 256), True, 92200, 92300),
    ],
)
def test_the_first_version_for_head_dims(arch, dims, training, last_without, first_with):
    assert not takes(arch, last_without, dims, training)
    assert takes(arch, first_with, dims, training)
    assert takes(arch, 92400, dims, training)


@pytest.mark.parametrize(
    ("arch", "dims"),
    [(80, (136, 136)), (120, (192, 128)), (100, (192, 192)), (100, (160, 128)), (90, (256, 128))],
)
def test_forward_is_refused_where_backward_would_be(arch, dims):
    assert takes(arch, 92400, dims, training=False)
    assert not takes(arch, 92400, dims, training=True)


@pytest.mark.parametrize(
    ("arch", "cudnn", "dims"),
    [(75, 92400, (64, 64)), (90, None, (64, 64)), (90, 91001, (64, 64)), (90, 92400, (264, 64))],
)
def test_never(arch, cudnn, dims):
    assert not takes(arch, cudnn, dims, training=False)


@pytest.mark.parametrize("arch", [80, 90, 100])
def test_dropout_has_one_backend_with_gradients_and_without(arch):
    for name in FEATURES:
        inference, training = (problem_with([name, "dropout"], arch, 92400, x) for x in (0, 1))
        calls = inference._replace(deterministic=False), training
        assert len({bool(attnfuse_cudnn.refusals(call)) for call in calls}) == 1, name


@pytest.mark.parametrize("arch", [80, 90, 100, 120])
def test_it_takes_the_small_case_of_each_call_that_it_takes(arch):
    """Or the check at first use would turn that call away."""
    for *names, training in itertools.product(FEATURES, [*FEATURES, "fp8"], (False, True)):
        problem = problem_with(names, arch, 92400, training and "fp8" not in names)
        if not refusals_of(attnfuse_cudnn, problem):
            case = small_case(problem)._replace(backend="cudnn")
            assert refusals_of(attnfuse_cudnn, case) == [], (names, training)
            assert copies_keys(case) == copies_keys(problem)


def test_a_large_pool_of_pages_is_gathered_only_on_request():
    paged = problem_on(90, 92400, page_size=16, has_kv_lens=True, batch=256)
    paged = paged._replace(q_len=8192, kv_len=32768)
    (reason,) = attnfuse_cudnn.refusals(paged)
    assert "would gather pages" in reason
    assert attnfuse_cudnn.refusals(paged._replace(backend="cudnn")) == []


def test_a_short_step_of_a_large_cache_is_left_to_kernels_that_read_in_place():
    step = problem_on(90, 92400, has_kv_lens=True, q_len=64, kv_len=32768)
    (reason,) = attnfuse_cudnn.refusals(step)
    assert "would copy all of a cache's room" in reason
    assert attnfuse_cudnn.refusals(step._replace(q_len=4096)) == []


@pytest.mark.parametrize("page_size", [None, 1, 16, 48])
def test_a_cache_decodes_in_place_unless_its_pages_are_no_power_of_two(page_size):
    step = problem_on(90, 92400, has_kv_lens=True, page_size=page_size, q_len=1, kv_len=2**20)
    assert attnfuse_cudnn.refusals(step)
    assert bool(attnfuse_cudnn.refusals(step._replace(finite_padding=True))) == (page_size == 48)


def test_without_the_extension_only_a_real_gpu_is_refused(monkeypatch):
    monkeypatch.setattr(backend, "HAS_EXTENSION", False)
    absent = problem_on(90, 92400)
    assert attnfuse_cudnn.refusals(absent) == []
    (reason,) = attnfuse_cudnn.refusals(absent._replace(gpu=absent.gpu._replace(present=True)))
    assert "ATTNFUSE_GPU=1" in reason


def test_pip_and_bazel_build_with_the_same_wheels():
    project = tomllib.loads(Path("packages/cudnn/pyproject.toml").read_text())
    asked = [text for text in project["build-system"]["requires"] if text.startswith("nvidia")]
    lock = Path("third_party/cuda/toolkit.lock").read_text()
    assert asked == re.findall(r"^nvidia\S+", lock, re.MULTILINE)
