"""The table of faults, against NVIDIA's own guards and the engines that the real cuDNN offers."""

import hashlib
import itertools
import os
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from attnfuse_core import ScoreTerm
from attnfuse_cudnn import _native, faults, plans, spec, support
from attnfuse_cudnn.graph import GraphVariant, describe, raw_out_dtype
from packages.cudnn.tests.absent_gpu import checked_plan, cudnn_version, problem_on

# The guards in the wheel that third_party/cuda/toolkit.lock pins, by their folder.
GUARDS = {Path(x).parent.name: Path(x) for x in os.environ["CUDNN_GUARDS"].split()}
READ = {
    "fwd": "39b24e6707ccf9805643e7606a6a15d08150b9c5e6bf6041b627af24ed9c7434",
    "bwd": "8219cc7ab3df74c0d875f1522f8077cc2be5c9f1416ad154bfa1b1702e7c72ba",
}


def test_the_table_was_written_from_these_guards():
    digests = {name: hashlib.sha256(x.read_bytes()).hexdigest() for name, x in GUARDS.items()}
    assert digests == READ, "read what changed in NVIDIA's guards, and bring faults.py up to date"


def dims(qk, v):
    return {"head_dim": qk, "v_head_dim": v}


PACKED, FP8, WIDE = {"layout": "thd"}, {"fp8": True}, dims(128, 128)
LONG = {"q_len": 8192, "kv_len": 8192}
CACHED = {"has_kv_lens": True, "finite_padding": True}
PAGED = CACHED | {"page_size": 16}
ONE = {"q_len": 1}
FLOAT_BIAS = {"biases": (ScoreTerm((1, 1, 512, 512), torch.float32),)}


def built_engine(problem):
    """cuDNN's favourite engine, and the one that the backend builds."""
    shape = spec.recipe_for(problem).spec
    plan = checked_plan(describe(shape, GraphVariant(problem.training)), problem.gpu.arch)
    plans.build_first_sound(plan, () if problem.training else shape.barred)
    return plan.engines()[0], plan.engine()


# A guarded call, cuDNN's favourite for it, what is built instead, and a change that makes it sound.
DETOURS = {
    "wide_v": (100, dims(128, 256), "eng10_", "eng8_", dims(136, 256)),
    "wide_v_softcap": (100, dims(128, 136) | {"softcap": 9.0}, "eng3_", "eng1_", WIDE),
    "split_fp8": (100, FP8 | WIDE | {"q_len": 256, "kv_len": 8192}, "k38=1", "k38=0", None),
    "packed_sm120": (120, PACKED | LONG | WIDE, "eng11_", "eng8_", {"layout": "bshd"}),
    "packed_sm120_softcap": (120, PACKED | LONG | WIDE | {"softcap": 9.0}, "eng4_", "eng1_", None),
    "paged_decode": (100, PAGED | ONE | PACKED | WIDE, "eng10_", "eng8_", {"layout": "bshd"}),
}


@pytest.mark.sweep(each=[], always=lambda name: name in ("wide_v", "split_fp8"))
@pytest.mark.parametrize("name", DETOURS)
def test_another_engine_is_built(name):
    arch, fields, guarded, sound, change = DETOURS[name]
    # torch's block of one query on this chip would hide the guard.
    version = 92401 if name == "paged_decode" else cudnn_version()
    problem = problem_on(arch, version, **fields)
    assert support.refusals(problem) == []
    favourite, built = built_engine(problem)
    assert guarded in favourite and sound in built
    if change:
        assert support.refusals(neighbour := problem._replace(**change)) == []
        assert guarded in built_engine(neighbour)[1]


def test_with_no_sound_engine_the_fault_is_the_refusal():
    problem = problem_on(100, cudnn_version(), **dims(128, 256))
    plan = checked_plan(describe(spec.recipe_for(problem).spec, GraphVariant(False)), 100)
    with pytest.raises(_native.Rejected, match=r"^the fault$"):
        plans.build_first_sound(plan, [(faults.Engines((8, 10)), "the fault")])


TRAINING = {"training": True}
# A refused call, and changes that each make it sound.
REFUSED = {
    "packed_gradients": (
        (90, 92500, TRAINING | PACKED | dims(256, 96)),
        [{"cudnn": 92501}, dims(192, 96), dims(256, 64), {"layout": "bshd"}, {"training": False}],
    ),
    "fp8_decode": ((100, 92401, FP8 | ONE), [{"cudnn": 92501}, CACHED, {"q_len": 2}]),
    "fp8_paged_decode": ((103, 92401, FP8 | ONE | PAGED), [{"cudnn": 92501}, {"fp8": False}]),
    "fp8_blind_tile": (
        (90, 92700, FP8 | {"left": 9, "align": "top_left", "kv_len": 502}),
        [{"kv_len": 503}, {"left": None}, {"arch": 100}, {"fp8": False}],
    ),
    "fp8_uneven_window": (
        (90, 92700, FP8 | PACKED | {"left": 9, "align": "top_left"}),
        [{"layout": "bshd"}, {"left": None}],
    ),
    "decode": (
        (100, 92400, ONE),
        [{"cudnn": 91801}, {"cudnn": 92401}, {"cudnn": 92501}, {"arch": 90}, {"q_len": 2}],
    ),
    "dropout": ((90, 91300, {"dropout": 0.5}), [{"cudnn": 91100}, {"cudnn": 91400}]),
    "one_key": ((90, 92400, {"kv_len": 1}), [{"kv_len": 2}]),
    "sm107": ((107, 92500, dims(256, 256)), [{"cudnn": 92501}, {"arch": 103}, dims(192, 128)]),
    "cache_sm89": ((89, 92400, CACHED), [{"arch": 86}, {"finite_padding": False}]),
    "cache_sm120": ((120, 92400, PAGED | ONE), [{"arch": 121}, {"arch": 90}]),
    "deterministic_sm120": (
        (120, 92400, TRAINING | {"deterministic": True}),
        [{"deterministic": False}, {"arch": 90}, {"training": False}],
    ),
    "deterministic_workspace": (
        (90, 92400, TRAINING | LONG | {"deterministic": True, "batch": 4}),
        [{"batch": 3}, {"deterministic": False}, {"arch": 100}],
    ),
    "huge_bias": (
        (
            90,
            92400,
            LONG | {"batch": 8, "biases": (ScoreTerm((8, 4, 8192, 8192), torch.bfloat16),)},
        ),
        [{"biases": (ScoreTerm((1, 4, 8192, 8192), torch.bfloat16),)}],
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_it_is_refused_and_its_neighbours_are_not(name):
    (arch, cudnn, fields), changes = REFUSED[name]
    fields = fields | {"arch": arch, "cudnn": cudnn}
    (reason,) = support.refusals(problem_on(**fields))
    assert "known fault" in reason
    assert [x for x in changes if support.refusals(problem_on(**fields | x))] == []


def facts_of(problem):
    """Our graph, as NVIDIA's guards want it described. It has none of the last four things."""
    shape = spec.recipe_for(problem).spec
    return SimpleNamespace(
        invalid=None,
        is_backward=problem.training,
        device_cc=divmod(problem.gpu.arch, 10),
        dtype=torch.float8_e4m3fn if shape.fp8 else shape.dtype,
        dtype_o=raw_out_dtype(shape),
        is_fp8=shape.fp8,
        thd=shape.layout == "thd",
        padded=shape.lengths,
        has_paged_kv=shape.page_size is not None,
        has_bias=shape.bias is not None,
        bias_dtype=shape.bias and shape.bias.dtype,
        h_q=shape.q_heads,
        h_kv=shape.kv_heads,
        s_q=shape.q_len,
        s_kv=shape.kv_len,
        d_qk=shape.head_dim,
        d_v=shape.v_head_dim,
        is_mxfp8=False,
        mixed_qkv_ragged=False,
        has_score_max=False,
        has_score_sum_exp=False,
    )


def stand_in_for_the_frontend(version):
    types = {"HALF": "float16", "BFLOAT16": "bfloat16", "FLOAT": "float32"}
    types |= {"FP8_E4M3": "float8_e4m3fn", "FP8_E5M2": "float8_e5m2"}
    package = SimpleNamespace(
        backend_version=lambda: version,
        backend_version_string=lambda: str(version),
        data_type=SimpleNamespace(**{name: getattr(torch, x) for name, x in types.items()}),
        knob_type=SimpleNamespace(STREAM_K="k38", TILE_N="k41"),
    )
    ids = SimpleNamespace(BACKEND_HEURISTIC_ENGINE_ID=None)
    return mock.patch.dict(sys.modules, {"cudnn": package, "cudnn.engines.engine_ids": ids})


def guarded_engines(forward, backward, problem):
    """The names of the configurations that NVIDIA keeps off the problem, each with its reason."""
    facts = facts_of(problem)
    whole = forward["backend_guard"](None, facts)
    engines = (backward if problem.training else forward)["backend_engine_guard"](None, facts)
    for engine, split, tile in itertools.product((3, 6, 8, 9, 10, 11, 16, 18), (0, 1), (1, 2)):
        knobs = {"k38": split, "k41": tile}
        if (
            why := whole
            or engines.get(engine)
            or forward["backend_plan_guard"](None, facts, engine, knobs)
        ):
            yield f"eng{engine}_k38={split}_k41={tile}", why


CALLS = [
    shape | keys | queries | mode
    for shape in (dims(64, 64), WIDE, dims(128, 136), dims(200, 72), dims(256, 256))
    for keys in ({}, PACKED, CACHED, PAGED, PAGED | PACKED)
    for queries in ({}, ONE, ONE | {"q_heads": 17, "kv_heads": 1})
    for mode in ({}, FP8, FLOAT_BIAS, TRAINING)
]


def test_no_call_that_we_take_can_reach_an_engine_that_nvidia_guards():
    forward, backward = (runpy.run_path(str(GUARDS[name])) for name in ("fwd", "bwd"))
    reached, avoided, mended = set(), set(), set()
    for version in (91900, 92301, 92400, 92401, 92500, 92501, 92600, 92801, 92900):
        with stand_in_for_the_frontend(version):
            for arch, fields in itertools.product((90, 100, 103, 107, 120), CALLS):
                problem = problem_on(arch, version, **fields)
                if support.refusals(problem):
                    continue
                for name, why in guarded_engines(forward, backward, problem):
                    barred = spec.recipe_for(problem).spec.barred
                    if not problem.training and (hit := [r for x, r in barred if x.include(name)]):
                        avoided.update(hit)
                    elif "unwritten for zero-length KV" in why:  # The model of cuDNN does that too.
                        mended.add(name.partition("_")[0])
                    else:
                        reached.add(why)
    assert reached == set()
    assert mended == {"eng9"}
    from_nvidia = [x for x in faults.FAULTS if x.engines and x.source == faults.FORWARD_GUARDS]
    assert avoided == {x.reason for x in from_nvidia}
