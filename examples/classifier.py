"""A small model whose export is right.

Run it to write ``model.onnx``, its int8 version ``int8.onnx``, and inputs in ``samples.npz``.
"""

import numpy as np
import torch
from torch import nn


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 4))
    return model.eval(), (torch.randn(2, 32),), {"dynamic_shapes": ({0: "batch"},)}


if __name__ == "__main__":
    import os

    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from onnxruntime.quantization import quantize_dynamic

    model, args, settings = build()
    program = torch.onnx.export(model, args, "model.onnx", external_data=False, **settings)
    proto = program.model_proto
    del proto.graph.value_info[:]  # The quantizer trips over the shapes of weights that it turns.
    quantize_dynamic(proto, "int8.onnx", reduce_range=True)
    np.savez("samples.npz", input=torch.randn(400, 32).numpy())
