"""Each private name of torch still does what we use it for."""

import torch

from attnfuse_export.torch_private import RetracingMode


def test_a_rule_for_the_mode_replaces_an_op_while_a_program_is_retraced():
    @torch.library.custom_op("attnfuse_test::bump", mutates_args=["x"])
    def bump(x: torch.Tensor) -> None:
        x.add_(1)

    @torch.library.register_torch_dispatch("attnfuse_test::bump", RetracingMode)
    def _(mode, op, types, args, kwargs):
        with mode:
            args[0].add_(1)

    class Bumping(torch.nn.Module):
        def forward(self, x):
            bump(y := x.clone())
            return y

    program = torch.export.export(Bumping(), (torch.zeros(2),))
    plain = program.run_decompositions({})
    assert "bump.default" in program.graph_module.code
    assert "bump.default" not in plain.graph_module.code
    assert plain.module()(torch.zeros(2)).tolist() == [1, 1]
