"""The forward pass on E4M3 inputs."""

import torch
from torch import Tensor

from attnfuse_core import Outputs, Problem, Tensors, empty_outputs
from attnfuse_core.fp8 import FP8
from attnfuse_cudnn.graph import FP8_SCALARS, raw_out_dtype
from attnfuse_cudnn.graph_call import GraphCall

# Probabilities are rounded to E4M3 for their product with v. This lifts 1 to near the top of its
# range, 448, so that small ones survive.
_PROBABILITY_SCALE = 256.0


class Fp8Call(GraphCall):
    def __init__(self, problem: Problem, tensors: Tensors) -> None:
        super().__init__(problem, tensors)
        assert tensors.descale is not None, "an FP8 problem has its scales"
        self.descale = tensors.descale

    def _empty_outputs(self) -> Outputs:
        return empty_outputs(self.tensors, self.problem.layout, self.problem.dtype)

    def _attend(self, out: Tensor, stats: Tensor) -> None:
        # A row each, so that each is aligned.
        table = self.descale.new_ones(len(FP8_SCALARS), 4)
        scalars = dict(zip(FP8_SCALARS, table[:, 0].split(1), strict=True))
        table[:3, 0] = self.descale
        scalars["scale_s"].fill_(_PROBABILITY_SCALE)
        scalars["descale_s"].fill_(1 / _PROBABILITY_SCALE)
        if raw_out_dtype(self.spec) != FP8:
            self._run(False, {"out": out, "stats": stats, **scalars})
            return
        # An average of v's rows is never larger than they are, so it can stay in v's units.
        scalars["descale_v"].fill_(1)
        raw = torch.empty_like(out, dtype=FP8)
        self._run(False, {"out": raw, "stats": stats, **scalars})
        out.copy_(raw.float().mul_(self.descale[2]))
