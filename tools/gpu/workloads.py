"""What is timed, in bfloat16. This imports no torch, so the parent process stays light."""

from dataclasses import dataclass, replace

HEAD_DIMS = [(64, 64), (128, 128), (192, 128), (256, 256)]


@dataclass(frozen=True)
class Workload:
    variant: str
    batch: int
    heads: int
    kv_heads: int
    length: int
    dims: tuple[int, int]
    training: bool = False

    @property
    def q_len(self) -> int:
        return 1 if self.variant == "decode" else self.length

    @property
    def causal(self) -> bool:
        return self.variant in ("causal", "softcap", "window", "sinks")

    @property
    def window(self) -> int | None:
        """How many keys a query sees, its own included."""
        return self.length // 8 if self.variant == "window" else None

    @property
    def softcap(self) -> float | None:
        return 30.0 if self.variant == "softcap" else None

    @property
    def flop(self) -> float:
        """Hidden scores don't count, and backward counts 2.5 times forward."""
        scores = self.q_len * self.length / (2 if self.causal else 1)
        if self.window:
            scores -= (self.length - self.window) ** 2 / 2
        return 2 * self.batch * self.heads * scores * sum(self.dims) * (3.5 if self.training else 1)

    @property
    def kv_bytes(self) -> int:
        return 2 * self.batch * self.kv_heads * self.length * sum(self.dims)

    @property
    def name(self) -> str:
        shape = f"{self.batch}x{self.heads}/{self.kv_heads}x{self.length}"
        mode = "training" if self.training else "forward"
        return f"{self.variant} {shape} d{self.dims[0]}/{self.dims[1]} {mode}"


def groups(rehearse: bool) -> list[list[Workload]]:
    """A group shares a process, and most of its compiled kernels. The most telling come first."""

    def prefill(variant: str, dims: tuple[int, int], lengths: list[int]) -> list[list[Workload]]:
        heads = 2048 // dims[1]
        forward = [Workload(variant, 16384 // n, heads, heads, n, dims) for n in lengths]
        return [forward, [replace(work, training=True) for work in forward]]

    tiny = Workload("host", 1, 2, 2, 128, (64, 64))
    every = [
        [tiny, replace(tiny, training=True)],
        [
            Workload("decode", 1, 32, 8, 65536, (128, 128)),
            Workload("decode", 32, 32, 8, 8192, (128, 128)),
            Workload("decode", 64, 16, 16, 2048, (64, 64)),
        ],
    ]
    for variant in ("causal", "softcap", "window", "sinks", "plain"):
        is_common = variant in ("causal", "plain")
        for dims in HEAD_DIMS if is_common else [(128, 128)]:
            every += prefill(variant, dims, [1024, 4096, 16384] if is_common else [8192])
    if rehearse:
        return [[replace(g[0], batch=1, heads=2, kv_heads=2, length=128)] for g in every]
    return every
