"""Every private name of torch's that this package uses, and why no public one will do."""

import torch

if torch.distributed.is_available():
    import torch.distributed._functional_collectives  # (registers their fakes and derivatives)

# The ops behind torch's functional collectives. `torch.distributed`'s own calls work in place, and
# have no derivatives. The functional wrappers wait at once under tracing and otherwise return a
# tensor subclass, while we must choose when to wait, so that a transfer overlaps with attention.
collectives = torch.ops._c10d_functional
