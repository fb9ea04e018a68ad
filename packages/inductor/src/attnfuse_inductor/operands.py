"""Undoes the repeats, scales and sums that built an operand, to give the kernel smaller ones."""

import contextlib

from torch.fx import Node

from attnfuse_inductor import axes as ax
from attnfuse_inductor.attention import Bias
from attnfuse_inductor.axes import Operand
from attnfuse_inductor.calls import TorchCall, is_tensor, same_numel, value_of
from attnfuse_inductor.effects import Effects
from attnfuse_inductor.sites import Refusal


class OperandReader:
    """Reads operands on behalf of an op that will stand at `anchor`."""

    def __init__(self, effects: Effects, anchor: Node) -> None:
        self.effects, self.anchor = effects, anchor

    def read(self, operand: Operand, reader: Node) -> Operand:
        """The operand without its repeats. `reader` is the node that read it in the first place."""
        return self.read_scaled(operand, reader, scales=False)[0]

    def read_scaled(
        self, operand: Operand, reader: Node, scales: bool = True
    ) -> tuple[Operand, float]:
        """The same, also taking off the constants that it was multiplied by."""
        if write := self.effects.first_write(operand.node, reader, self.anchor):
            raise Refusal("an input is changed in place while the attention is under way", write)
        steps, call = [], TorchCall.of(operand.node)
        while self._can_skip(call) and (_is_exact(call) or (scales and _scale(call) is not None)):
            steps.append(call)
            call = TorchCall.of(call.input)
        while steps and ax.is_view(steps[-1]):  # Undoing a leading view gains nothing.
            steps.pop()

        best, axes, scale = (operand, 1.0), operand.axes, 1.0
        for call in steps:
            try:
                if ax.is_view(call):
                    axes = ax.before_view(call, axes)
                    continue
                axes = ax.before_repeat(call, axes) if ax.is_repeat(call) else axes
            except Refusal:
                break
            scale *= _scale(call) or 1.0
            best = Operand(call.input, axes), scale
        return best

    def read_bias(self, operand: Operand, reader: Node, weight: float) -> list[Bias]:
        """A sum that broadcasting makes larger than its parts is taken as those parts."""
        operand = self.read(operand, reader)
        call, axes = TorchCall.of(operand.node), operand.axes
        with contextlib.suppress(Refusal):
            while self._can_skip(call) and _is_exact(call) and ax.is_view(call):
                call, axes = TorchCall.of(call.input), ax.before_view(call, axes)
        parts = [call.input, call.other]
        if (
            call.name == "add"
            and call.arg(2, "alpha", default=1) == 1
            and all(is_tensor(part) and self._can_skip(call, part) for part in parts)
            and all(value_of(part).is_floating_point() for part in parts)
            and not all(same_numel(part, operand.node) for part in parts)
        ):
            operands = [ax.broadcast(part, axes) for part in parts]
            return [bias for x in operands for bias in self.read_bias(x, call.node, weight)]
        return [Bias(operand, weight)]

    def _can_skip(self, call: TorchCall, source: Node | None = None) -> bool:
        source = source or call.input
        effects = self.effects
        return (
            is_tensor(source)
            and not call.in_place
            and effects.mode[call.node].grad == effects.mode[self.anchor].grad
            and value_of(source).device == value_of(call.node).device
            and not effects.written(source, call.node, self.anchor)
            and not effects.written(call.node, call.node, self.anchor)
        )


def _is_exact(call: TorchCall) -> bool:
    """Whether the call moves or repeats elements without changing any."""
    keeps_dtype = value_of(call.node).dtype == value_of(call.input).dtype
    return keeps_dtype and (ax.is_view(call) or ax.is_repeat(call))


def _scale(call: TorchCall) -> float | None:
    """The literal that the call multiplies a floating-point input by."""
    if call.name not in ("mul", "div") or call.node.kwargs or len(call.node.args) != 2:
        return None
    number = call.other
    if not isinstance(number, int | float) or not 1e-6 < abs(number) < 1e6:
        return None
    if not value_of(call.input).is_floating_point():
        return None
    return 1 / number if call.name == "div" else float(number)
