"""The real cuDNN accepts and compiles our graphs. Nothing here runs them."""

import contextlib
import itertools
import random
from unittest import mock

import pytest
import torch

import attnfuse_core
from attnfuse_cudnn import _native, plans, spec, support
from attnfuse_cudnn.graph import GraphVariant, describe
from packages.cudnn.tests.absent_gpu import checked_plan, cudnn_version
from packages.cudnn.tests.sweep import FEATURES, problem_with
from tests.conformance.cudnn_cases import ROWS, VIEWS, check_row, check_views
from tests.conformance.cudnn_model import ModelPlan, modelled_gpu

ARCHS = [80, 90, 100]
MODES = pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])


def plan_for(problem):
    """Backward's, if it trains: the inference sweep has the same forward graph."""
    graph = describe(spec.recipe_for(problem).spec, GraphVariant(backward=problem.training))
    return checked_plan(graph, problem.gpu.arch)


def rejection(problem):
    try:
        plan_for(problem)
    except _native.Rejected as error:
        return plans.summary(str(error))
    return None


@pytest.mark.sweep
@MODES
@pytest.mark.parametrize("arch", [*ARCHS, 86, 120])
def test_cudnn_accepts_what_the_table_accepts(arch, training):
    pairs = list(itertools.combinations(FEATURES, 2))
    sample = random.Random(2 * arch + training).sample(pairs, 120 if arch in ARCHS else 0)
    problems = {
        names: problem_with(names, arch, cudnn_version(), training)
        for names in [*((name,) for name in FEATURES), *sample]
    }
    accepted = {names: p for names, p in problems.items() if not support.refusals(p)}
    assert len(accepted) > len(problems) / 4
    assert {names: why for names, p in accepted.items() if (why := rejection(p))} == {}


@pytest.mark.parametrize("arch", [90, 100])
def test_cudnn_accepts_and_compiles_fp8(arch):
    problems = [problem_with([x, "fp8"], arch, cudnn_version(), False) for x in FEATURES]
    accepted = [problem for problem in problems if not support.refusals(problem)]
    assert len(accepted) > 15
    assert [why for problem in accepted if (why := rejection(problem))] == []
    plan_for(problem_with(["fp8", "causal", "grouped"], arch, cudnn_version(), False)).build(0)


# For each rule that is cuDNN's rather than ours, and that binds today, a problem that breaks it.
BREAKERS = [
    (90, False, {"head_dim": 36}),
    (90, True, ["bias_float32", "bias_gradient"]),
    (80, True, ["packed", "40/24"]),
    (80, True, ["packed", "deterministic"]),
    (80, False, ["fp8"]),
    (90, False, ["fp8", "40/24"]),
    (90, False, ["fp8", "one_query"]),
    (90, False, ["fp8", "causal", "odd_lengths"]),
    (100, False, ["fp8", "160/160"]),
]


def test_a_rule_says_why_unless_cudnn_refuses_too():
    confirmed = set()
    for arch, training, how in BREAKERS:
        names, fields = (how, {}) if isinstance(how, list) else ([], how)
        problem = problem_with(names, arch, cudnn_version(), training)._replace(**fields)
        (rule,) = support.broken_rules(problem)
        assert rejection(problem), rule.reason
        confirmed.add(rule.reason)
    binding = [rule for rule in support.RULES if cudnn_version() in rule.versions]
    assert {rule.reason for rule in binding if not rule.ours} == confirmed


@pytest.mark.parametrize(
    ("arch", "dims"), [(80, "192/128"), (80, "256/256"), (100, "160/160"), (120, "192/128")]
)
def test_cudnn_refuses_to_train_the_head_dims_that_the_table_lacks(arch, dims):
    problem = problem_with([dims], arch, cudnn_version(), training=True)
    assert support.refusals(problem)
    assert "hidden_dim" in rejection(problem)


@pytest.mark.parametrize(
    ("arch", "training", "features"),
    [
        (80, False, "256/256 causal softcap bias_per_key top_left"),
        (80, True, "packed causal grouped"),
        (90, False, "packed paged window alibi"),
        (90, False, "packed one_query grouped"),
        (90, True, "256/256 causal"),
        (90, True, "bias_gradient softcap top_left lengths dropout"),
        (90, False, "cached_pages one_query grouped causal"),
        (90, False, "cached_pages packed causal softcap"),
        (100, False, "grouped 256/256"),
        (100, True, "192/128 causal packed"),
    ],
)
def test_cudnn_compiles(arch, training, features):
    """A build also checks that the tensors which cuDNN wants bound are the graph's operands."""
    problem = problem_with(features.split(), arch, cudnn_version(), training)
    assert support.refusals(problem) == []
    plan = plan_for(problem)
    plans.build_first_sound(plan, ())
    assert plan.engine().startswith("eng")
    assert plan.workspace_size() > 0 or not training


def test_an_operand_that_cudnn_does_not_read_is_an_error():
    problem = problem_with([], 80, cudnn_version(), training=False)
    graph = describe(spec.recipe_for(problem).spec, GraphVariant(backward=False))
    spare = graph.operands[0]._replace(name="spare")
    plan = checked_plan(graph._replace(operands=(*graph.operands, spare)), 80)
    with pytest.raises(RuntimeError, match="not the graph's operands"):
        plan.build(0)


def vetted_model(graph, spec):
    checked_plan(graph, spec.gpu.arch)
    return ModelPlan(graph)


@pytest.mark.parametrize("arch", ARCHS)
def test_cudnn_accepts_the_strides_of_real_calls(arch):
    with (
        modelled_gpu(arch, cudnn_version(), vetted_model) as graphs,
        mock.patch.object(plans, "summary", side_effect=AssertionError),
    ):
        for name in VIEWS:
            with contextlib.suppress(attnfuse_core.UnsupportedError):
                check_views(name, "cpu")
        for name in ("fused_qkv", "packed_with_gaps", "sbhd_lengths"):
            check_row(ROWS[name], torch.float16, True, "cpu")
    assert len(graphs) > 20


@pytest.mark.parametrize("arch", [*ARCHS, 120])
@pytest.mark.parametrize("page_size", [None, 16, 512], ids=["contiguous", "paged", "slots"])
def test_cudnn_accepts_a_cache_as_it_lies(arch, page_size):
    """Or the backend would copy it. A contiguous one has room for a token more than it shows."""
    rows = 16 if page_size == 16 else 513
    strides = tuple((name, (4 * rows * 64, rows * 64, 64, 1)) for name in "kv")
    for queries in (["one_query"], ["causal"], ["packed", "window"]):
        problem = problem_with(["cached", *queries], arch, cudnn_version(), False)
        if page_size or "packed" not in queries:
            shape = spec.recipe_for(problem._replace(page_size=page_size)).spec
            assert shape.page_size == page_size
            graph = describe(shape, GraphVariant(False, strides, pool=page_size and 77))
            assert checked_plan(graph, arch).engines()


def test_a_rejection_carries_cudnns_own_words():
    problem = problem_with(["softcap"], 80, cudnn_version(), training=True)
    assert rejection(problem).startswith("Backward activations are not supported in Ampere")
