"""A model that went through ONNX, running on ONNX Runtime."""

import onnx
import onnxruntime
import torch

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


class Exported:
    def __init__(self, model, inputs, folder, opset, **more):
        file = folder / "model.onnx"
        torch.onnx.export(model, inputs, file, opset_version=opset, verbose=False, **more)
        onnx.checker.check_model(file)
        self.operators = [node.op_type for node in onnx.load(file).graph.node]
        self.session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])

    def __call__(self, *inputs):
        names = [x.name for x in self.session.get_inputs()]
        feed = {name: x.contiguous().numpy() for name, x in zip(names, inputs, strict=True)}
        first, *rest = map(torch.from_numpy, self.session.run(None, feed))
        return (first, *rest) if rest else first
