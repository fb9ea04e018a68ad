"""Which calls go to FlashAttention 4."""

import itertools

import pytest

from attnfuse_fa4 import library
from attnfuse_ops import explain_problem
from packages.fa4.tests.real_package import CALLS, problem_on


@pytest.mark.parametrize(
    ("arch", "changes", "backend"),
    [
        *(
            (arch, CALLS[name], "fa4")
            for arch, name in itertools.product((90, 100), ("softcap", "packed_pages"))
        ),
        (100, CALLS["decode"], "fa4"),
        (90, CALLS["decode"], "triton"),
        (80, CALLS["softcap"], "triton"),
        (90, {}, "sdpa"),
        (90, CALLS["packed_pages"] | {"finite_padding": False}, "triton"),
        (90, CALLS["packed"] | {"align": "top_left"}, "triton"),
    ],
)
def test_its_place_among_the_backends(arch, changes, backend):
    assert explain_problem(problem_on(arch, **changes)).backend == backend


def test_without_the_package_it_says_so(monkeypatch):
    assert library.__version__.startswith("4.")
    monkeypatch.setattr(library, "is_installed", lambda: False)
    assert "not installed" in explain_problem(problem_on(90)).refused["fa4"][0]
