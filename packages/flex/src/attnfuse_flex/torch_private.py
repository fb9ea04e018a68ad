"""The private names of torch that this package needs, each with its reason."""

from torch._inductor.kernel.flex.flex_cpu import check_cpu_supported

# The public way to find out is to compile a kernel, and see whether that fails.
HAS_CPU_KERNEL: bool = check_cpu_supported()
