"""`torch.func` and higher derivatives, against plain torch code."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad, functional
from torch.utils.checkpoint import checkpoint

import attnfuse_ops
from tests.conformance.check import DIFFERENTIABLE
from tests.conformance.table import TABLE, arguments

pytestmark = pytest.mark.filterwarnings("ignore::attnfuse_core.FallbackWarning")
SAMPLES = 3
# A row, and which of its arguments differ between samples.
MAPPINGS = [
    ("grouped", "q k v"),
    ("sbhd", "q"),
    ("lse", "k"),
    ("sinks", "sinks"),
    ("alibi_per_sequence", "alibi v"),
    ("mask_per_key", "q"),
    ("mask", "mask"),
    ("bias_per_head", "q"),
    ("bias_per_key", "bias"),
    ("lengths", "q_lens v"),
    ("packed", "q k v"),
    ("paged_packed", "q k"),
]
OVER_MAPPINGS = pytest.mark.parametrize(("name", "mapped"), MAPPINGS)


def split(name, mapped):
    """The fixed arguments, and the others with their samples along a last axis."""
    call = arguments(TABLE[name], torch.float32)

    def sample(x, n):
        return (
            x * (1 + n / 4) if x.is_floating_point() else x.roll(n) if x.dim() > 1 else x // (n + 1)
        )

    stacks = {
        x: torch.stack([sample(call[x], n) for n in range(SAMPLES)], -1) for x in mapped.split()
    }
    return call, stacks


def looped(function, stacks):
    each = [function({name: x[..., n] for name, x in stacks.items()}) for n in range(SAMPLES)]
    return torch.utils._pytree.tree_map(lambda *x: torch.stack(x), *each)


@OVER_MAPPINGS
def test_vmap(name, mapped):
    call, stacks = split(name, mapped)

    def attend(sample):
        return attnfuse_ops.attention(**call | sample)

    torch.testing.assert_close(torch.vmap(attend, -1)(stacks), looped(attend, stacks))


@pytest.mark.parametrize(("name", "mapped"), MAPPINGS[:-1])
def test_gradients_of_each_sample(name, mapped):
    call, stacks = split(name, mapped)

    def loss(leaves, call):
        return attnfuse_ops.attention(**call | leaves | {"return_lse": False}).square().sum()

    def leaves_of(call):
        return {name: x for name, x in call.items() if name in DIFFERENTIABLE}

    def by_func(sample):
        return func.grad(loss)(leaves_of(call | sample), call | sample)

    def by_autograd(sample):
        leaves = {name: x.clone().requires_grad_() for name, x in leaves_of(call | sample).items()}
        loss(leaves, call | sample).backward()
        return {name: x.grad for name, x in leaves.items()}

    expected = looped(by_autograd, stacks)
    torch.testing.assert_close(torch.vmap(by_func, -1)(stacks), expected, rtol=1e-4, atol=1e-4)


def ours(x, **options):
    return attnfuse_ops.attention(x, x.cos(), x.sin(), causal=True, **options)


def plain(x):
    hidden = torch.ones(x.shape[-2], x.shape[-2], dtype=torch.bool).triu(1)
    scores = (x @ x.cos().mT / x.shape[-1] ** 0.5).masked_fill(hidden, -torch.inf)
    weights = scores.exp()  # The tangent of torch's softmax has no backward.
    return weights / weights.sum(-1, keepdim=True) @ x.sin()


def total(function):
    return lambda x: function(x).square().sum()


def backward_through(function, x):
    return torch.autograd.grad(total(function)(x := x.clone().requires_grad_()), x)


def twice(function, x):
    x = x.clone().requires_grad_()
    (first,) = torch.autograd.grad(total(function)(x), x, create_graph=True)
    return torch.autograd.grad(first.square().sum(), x)


def dual(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x))).tangent


def dual_through_backward(function, x):
    with forward_ad.dual_level():
        x = forward_ad.make_dual(x.clone().requires_grad_(), x.cos())
        return forward_ad.unpack_dual(*torch.autograd.grad(total(function)(x), x)).tangent


def jvp(function, x):
    return func.jvp(function, (x,), (x.cos(),))


def checkpointed(function, x):
    return checkpoint(function, x, use_reentrant=False)


def offloaded(transform, function, x):
    with torch.autograd.graph.save_on_cpu():
        return transform(function, x)


def compiled(function, backend="aot_eager"):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend)


def both(x):
    return torch.stack([x, 2 * x])


FIRST_ORDER = {
    "grad": lambda f, x: func.grad(total(f))(x),
    "jacrev": lambda f, x: func.jacrev(f)(x),
    "grad_of_vmap": lambda f, x: func.grad(total(torch.vmap(f)))(both(x)),
    "backward_through_vmap": lambda f, x: backward_through(torch.vmap(f), both(x)),
    "backward_through_the_value_of_vjp": lambda f, x: backward_through(
        lambda y: func.vjp(f, y)[0], x
    ),
    "nested_vmap": lambda f, x: torch.vmap(torch.vmap(f))(both(both(x))),
    "compiled_vmap": lambda f, x: compiled(torch.vmap(f))(both(x)),
    "compiled_vmap_of_grad": lambda f, x: compiled(torch.vmap(func.grad(total(f))))(both(x)),
}
OTHERS = {
    "dual": dual,
    "jvp": jvp,
    "jacfwd": lambda f, x: func.jacfwd(f)(x),
    "hessian": lambda f, x: func.hessian(total(f))(x),
    "jvp_of_vjp": lambda f, x: func.jvp(func.vjp(f, x)[1], (x,), (x,)),
    "twice": twice,
    "grad_of_grad": lambda f, x: func.grad(total(func.grad(total(f))))(x),
    "backward_through_grad": lambda f, x: backward_through(func.grad(total(f)), x),
    "jacrev_of_jacrev": lambda f, x: func.jacrev(func.jacrev(total(f)))(x),
    "autograds_jvp": lambda f, x: torch.autograd.functional.jvp(f, x, x),
    "autograds_hessian": lambda f, x: torch.autograd.functional.hessian(total(f), x),
    "jvp_of_jvp": lambda f, x: jvp(lambda y: sum(jvp(f, y)), x),
    "jacfwd_of_jacfwd": lambda f, x: func.jacfwd(func.jacfwd(total(f)))(x),
    "jacrev_of_jacfwd": lambda f, x: func.jacrev(func.jacfwd(total(f)))(x),
    "jvp_of_vmap": lambda f, x: jvp(torch.vmap(f), both(x)),
    "vmap_of_jvp": lambda f, x: torch.vmap(lambda y: jvp(f, y))(both(x)),
    "backward_through_jvp": lambda f, x: backward_through(lambda y: sum(jvp(f, y)), x),
    "backward_through_dual": lambda f, x: backward_through(lambda y: dual(f, y), x),
    "dual_through_backward": dual_through_backward,
    "grad_of_jvp_without_grad": lambda f, x: func.grad(
        total(lambda y: y * sum(torch.no_grad()(jvp)(f, y)))
    )(x),
    "thrice": lambda f, x: twice(func.grad(total(f)), x),
    "jvp_of_hessian": lambda f, x: jvp(func.hessian(total(f)), x),
    "batched_gradients": lambda f, x: functional.jacobian(f, x, vectorize=True),
    "batched_tangents": lambda f, x: functional.jacobian(
        f, x, vectorize=True, strategy="forward-mode"
    ),
    "batched_hessian": lambda f, x: functional.hessian(total(f), x, vectorize=True),
    "batched_forward_hessian": lambda f, x: functional.hessian(
        total(f), x, vectorize=True, outer_jacobian_strategy="forward-mode"
    ),
    "twice_in_a_checkpoint": lambda f, x: twice(lambda y: checkpointed(f, y), x),
    "jvp_in_a_checkpoint": lambda f, x: backward_through(
        lambda y: checkpointed(lambda z: dual(f, z), y), x
    ),
    "twice_with_offloading": lambda f, x: offloaded(twice, f, x),
    "compiled_dual": lambda f, x: compiled(lambda y: dual(f, y))(x),
    "dual_in_dynamos_graph": lambda f, x: compiled(lambda y: dual(f, y), "eager")(x),
    "compiled_jvp_of_vmap": lambda f, x: compiled(lambda y: jvp(torch.vmap(f), y))(both(x)),
    "compiled_jvp": lambda f, x: compiled(lambda y: jvp(f, y))(x),
    "backward_through_compiled_jvp": lambda f, x: backward_through(
        compiled(lambda y: sum(jvp(f, y))), x
    ),
    "compiled_grad_of_grad": lambda f, x: compiled(func.grad(total(func.grad(total(f)))))(x),
    "compiled_hessian": lambda f, x: compiled(func.hessian(total(f)))(x),
}
X = torch.randn(1, 2, 3, 4, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("transform", FIRST_ORDER.values(), ids=FIRST_ORDER)
def test_first_derivatives_work(transform):
    torch.testing.assert_close(transform(ours, X), transform(plain, X))


@pytest.mark.parametrize(("backend", "dtype"), [("cpu", torch.float32), (None, torch.float64)])
@pytest.mark.parametrize("transform", OTHERS.values(), ids=OTHERS)
def test_other_derivatives_work(transform, backend, dtype):
    actual = transform(lambda x: ours(x, backend=backend), X.to(dtype))
    expected = transform(plain, X.double())
    allowed = 1e-4 if dtype == torch.float32 else 1e-10
    torch.testing.assert_close(actual, expected, rtol=allowed, atol=allowed, check_dtype=False)


@pytest.mark.parametrize("name", ["jvp", "twice", "hessian"])
def test_an_identity_score_mod_on_the_reference_has_them_all(name):
    def differentiable(x):
        return ours(x, score_mod=lambda score, *_: score, backend="reference")

    torch.testing.assert_close(OTHERS[name](differentiable, X), OTHERS[name](plain, X))


def test_dropout_follows_vmaps_randomness():
    def dropped(randomness):
        return torch.vmap(lambda x: ours(x, dropout=0.5), randomness=randomness)(
            torch.stack([X, X])
        )

    torch.manual_seed(0)
    assert torch.equal(*dropped("same"))
    assert not torch.equal(*dropped("different"))
    with pytest.raises(RuntimeError, match="randomness"):
        dropped("error")


def test_vmap_over_fp8():
    def attend(x):
        return attnfuse_ops.attention(x, x, x, descale=(0.5, 1.0, 2.0))

    x = both(X).to(torch.float8_e4m3fn)
    assert torch.equal(torch.vmap(attend)(x), torch.stack([attend(x[0]), attend(x[1])]))


def test_vmap_names_one_samples_shapes():
    with pytest.raises(ValueError, match=r"sinks must have shape \[Hq\] = \(2,\), got \(3,\)"):
        torch.vmap(lambda x: ours(x, sinks=torch.ones(3)))(both(X))


def test_vmap_over_a_cache_is_refused():
    cache = attnfuse_ops.KVCache(1, 8, 2, 4, dtype=torch.float32)
    with pytest.raises(RuntimeError, match="attention_cached"):
        torch.vmap(lambda x: ours(x, cache=cache))(both(X))
    assert not cache.lengths.any()
