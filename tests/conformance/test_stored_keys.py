import pytest
import torch

import attnfuse_core
import attnfuse_cpu
import attnfuse_ops
from tests.conformance.stored_cases import ROWS, STORAGES, check_stored, stored
from tests.conformance.table import arguments

BUILDS = [name for name, runs_here in attnfuse_cpu.instruction_sets().items() if runs_here]
FP8 = torch.float8_e4m3fn


@pytest.mark.sweep(
    at_least=700,
    always=lambda row, build, **_: row is ROWS["large_logits"] and build == "reference",
)
@pytest.mark.parametrize("build", [*BUILDS, "reference"])
@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("row", ROWS.values(), ids=ROWS)
def test_it_is_attention_on_what_they_stand_for(row, storage, build, monkeypatch):
    if build != "reference":
        monkeypatch.setenv("ATTNFUSE_CPU_ISA", build)
    check_stored(row, *STORAGES[storage], build if build == "reference" else "cpu")


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize("storage", [torch.int8, FP8])
def test_every_byte_is_read_as_torch_reads_it(storage, queries, build, monkeypatch):
    monkeypatch.setenv("ATTNFUSE_CPU_ISA", build)
    v = torch.arange(256, dtype=torch.uint8).view(storage).view(1, 1, 1, 256)
    out = attnfuse_ops.attention(
        torch.zeros(1, 1, queries, 16), v[..., :16], v, descale=(1, 1, 0.5)
    )
    torch.testing.assert_close(out, v.float().expand_as(out) / 2, rtol=0, atol=0, equal_nan=True)


def test_scales_broadcast_and_the_call_compiles():
    q, (k, v) = torch.randn(2, 4, 3, 16), torch.randint(-127, 128, (2, 2, 2, 40, 16)).to(torch.int8)
    by_head, by_token = torch.rand(1, 2, 1, 1) / 50, torch.rand(2, 2, 40).half() / 50
    compiled = torch.compile(attnfuse_ops.attention, fullgraph=True, backend="aot_eager")
    for descale, expected in (
        ((1.0, by_head, by_token), (q, k * by_head, v * by_token[..., None].float())),
        ((2.0, 0.01, torch.tensor([0.5])), (q * 2, k * 0.01, v * 0.5)),
    ):
        for attend in (attnfuse_ops.attention, compiled):
            torch.testing.assert_close(
                attend(q, k, v, descale=descale), attnfuse_ops.attention(*expected)
            )


def test_no_wider_copy_is_made():
    call, _ = stored(arguments(ROWS["paged_decode"], torch.float32), torch.int8)
    with torch.profiler.profile(profile_memory=True) as profile:
        attnfuse_ops.attention(**call)
    assert max(x.cpu_memory_usage for x in profile.events()) < call["k"].nbytes / 10


def test_bad_input_names_its_cause():
    q, k = torch.randn(1, 2, 3, 8), torch.ones(1, 2, 5, 8, dtype=torch.int8)
    trained = torch.ones((), requires_grad=True)
    for message, call in {
        "like q, or descale, got torch.int8": {"descale": None},
        r"scales of k must broadcast to \(1, 2, 5, 1\)": {"descale": (1, torch.ones(5), 1)},
        "v must have dtype torch.int8 like k": {"v": k.to(FP8)},
        "must each hold one float": {"descale": (torch.ones(2), 1, 1)},
        "scales of k and v have no gradients": {"descale": (1, 1, trained)},
        "stored in torch.int8 has no gradients": {"q": q * trained},
        "k must have dtype torch.float32 like q": {"k": k.half(), "v": k.half(), "descale": None},
    }.items():
        with pytest.raises((TypeError, ValueError, attnfuse_core.UnsupportedError), match=message):
            attnfuse_ops.attention(**{"q": q, "k": k, "v": k, "descale": (1, 1, 1)} | call)
