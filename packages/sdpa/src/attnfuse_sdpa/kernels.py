"""torch's kernels behind one interface. Every tensor here is [B, H, S, D]."""

import abc
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from attnfuse_core import FallbackWarning, Feature, Outputs, lse_dtype
from attnfuse_sdpa import torch_private


class KernelArguments(NamedTuple):
    """All that torch's kernels understand. The scale is positive, and no dimension is empty."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None
    causal: bool
    scale: float
    training: bool
    trains_bias: bool


class Kernel(abc.ABC):
    """One of torch's forward and backward pairs, and what it asks of its operands."""

    name: str
    dtypes: tuple[torch.dtype, ...] = (torch.float32, torch.bfloat16, torch.float16)
    # Features beyond those that the backend emulates on every kernel.
    features: tuple[Feature, ...]
    # Whether a bias may be float32 when q is narrower.
    float32_bias = False
    # Head dims and strides must be multiples of this many elements.
    alignment = 1
    equal_head_dims = False
    groups_heads = False
    # Where `KernelArguments.causal` puts the diagonal.
    align = "top_left"

    @abc.abstractmethod
    def forward(self, given: KernelArguments) -> Outputs: ...

    @abc.abstractmethod
    def backward(
        self, given: KernelArguments, outputs: Outputs, grad_out: Tensor
    ) -> Sequence[Tensor]:
        """The gradients of q, k and v, and then the bias's if it trains."""


class CpuFlash(Kernel):
    name = "cpu_flash"
    dtypes = (*Kernel.dtypes, torch.float64)
    features = (Feature.LSE,)
    float32_bias = equal_head_dims = groups_heads = True

    def forward(self, given: KernelArguments) -> Outputs:
        out, lse = torch_private.cpu_flash(
            *given[:3], 0.0, given.causal, attn_mask=given.bias, scale=given.scale
        )
        return Outputs(out, lse)

    def backward(
        self, given: KernelArguments, outputs: Outputs, grad_out: Tensor
    ) -> Sequence[Tensor]:
        arguments = grad_out, *given[:3], *outputs, 0.0, given.causal
        return torch_private.cpu_flash_backward(*arguments, attn_mask=given.bias, scale=given.scale)


class Flash(Kernel):
    """CUDA and ROCm. It takes no bias."""

    name = "flash"
    dtypes = (torch.bfloat16, torch.float16)
    features = (Feature.LSE,)
    alignment = 8
    equal_head_dims = groups_heads = True
    align = "bottom_right"

    def forward(self, given: KernelArguments) -> Outputs:
        return Outputs(*self._launch(given)[:2])

    def backward(
        self, given: KernelArguments, outputs: Outputs, grad_out: Tensor
    ) -> Sequence[Tensor]:
        _, _, q_offsets, kv_offsets, _, _, *random_state, _ = self._launch(_one_token(given))
        extents = (q_offsets, kv_offsets, given.q.shape[2], given.k.shape[2])
        settings = (0.0, given.causal, *random_state)
        return torch_private.flash_backward(
            grad_out, *given[:3], *outputs, *extents, *settings, scale=given.scale
        )

    def _launch(self, given: KernelArguments) -> Sequence[Tensor]:
        return torch_private.flash(*given[:3], 0.0, given.causal, scale=given.scale)


class Efficient(Kernel):
    """CUDA and ROCm: the memory-efficient kernel."""

    name = "efficient"
    features = (Feature.LSE, Feature.BIAS_GRADIENT)
    alignment = 8
    equal_head_dims = torch.version.hip is not None

    def forward(self, given: KernelArguments) -> Outputs:
        out, lse, _, _ = self._launch(given)
        return Outputs(out, lse[..., : given.q.shape[2]])

    def backward(
        self, given: KernelArguments, outputs: Outputs, grad_out: Tensor
    ) -> Sequence[Tensor]:
        _, one_lse, *random_state = self._launch(_one_token(given))
        # The kernel assumes that both have the layout that its own forward gives them.
        out = outputs.out.transpose(1, 2).contiguous().transpose(1, 2)
        lse = pad(outputs.lse, (0, -given.q.shape[2] % one_lse.shape[2]), value=torch.inf)
        settings = (0.0, [True, True, True, given.trains_bias], given.causal)
        bias = self._bias(given)
        return torch_private.efficient_backward(
            grad_out, *given[:3], bias, out, lse, *random_state, *settings, scale=given.scale
        )

    def _launch(self, given: KernelArguments) -> Sequence[Tensor]:
        bias = self._bias(given)
        return torch_private.efficient(*given[:3], bias, True, 0.0, given.causal, scale=given.scale)

    def _bias(self, given: KernelArguments) -> Tensor | None:
        """[B, Hq, Sq, Skv], with every row aligned."""
        if given.bias is None:
            return None
        kv_len = given.k.shape[2]
        bias = given.bias.expand(-1, -1, -1, kv_len)
        if not is_aligned(bias, self.alignment):
            rows = bias.new_zeros(*bias.shape[:3], kv_len + -kv_len % self.alignment)
            bias = rows[..., :kv_len].copy_(bias)
        return bias.expand(*given.q.shape[:3], kv_len)


class Public(Kernel):
    """Any other device: torch's public function, which picks its own kernel.

    It has no backward op to call, so backward runs forward again under autograd.
    """

    name = "torch's choice"
    features = (Feature.BIAS_GRADIENT,)
    groups_heads = True

    def forward(self, given: KernelArguments) -> Outputs:
        if given.q.is_mps and given.training:
            reason = "torch has no fused attention with gradients on mps"
            message = f"{reason}, so memory grows with the square of the length"
            warnings.warn(message, FallbackWarning, stacklevel=2)
        out = self._run(given)
        return Outputs(out, out.new_zeros(out.shape[:3], dtype=lse_dtype(out.dtype)))

    def backward(
        self, given: KernelArguments, outputs: Outputs, grad_out: Tensor
    ) -> Sequence[Tensor]:
        names = ("q", "k", "v", "bias") if given.trains_bias else ("q", "k", "v")
        with torch_private.autograd_inside_an_op():
            leaves = {name: getattr(given, name).detach().requires_grad_() for name in names}
            out = self._run(given._replace(**leaves))
            return torch.autograd.grad(out, list(leaves.values()), grad_out)

    def _run(self, given: KernelArguments) -> Tensor:
        q, k, v, bias = given[:4]
        grouped = q.shape[1] != k.shape[1]
        return scaled_dot_product_attention(
            q, k, v, bias, 0.0, given.causal, scale=given.scale, enable_gqa=grouped
        )


CPU_FLASH, FLASH, EFFICIENT, PUBLIC = CpuFlash(), Flash(), Efficient(), Public()


def is_aligned(x: Tensor, alignment: int) -> bool:
    """Whether x's rows are dense and apart, and each starts at a multiple of `alignment`."""
    *outer, last = x.stride()
    starts = (x.storage_offset(), *outer)
    return last == 1 and outer[-1] >= x.shape[-1] and all(n % alignment == 0 for n in starts)


def _one_token(given: KernelArguments) -> KernelArguments:
    """The smallest call, run for the extra outputs that backward needs, which vary by build."""
    q, k, v = (x[:1, :1, :1] for x in given[:3])
    return given._replace(q=q, k=k, v=v, bias=None, causal=False)
