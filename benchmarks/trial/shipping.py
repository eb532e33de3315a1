"""The files that people ship: a TorchScript export, and other versions of a right file."""

import random

import onnx
import torch
from onnxruntime import quantization
from onnxruntime.transformers import float16

from benchmarks.file_faults import plant
from benchmarks.trial import plain

VISIBLE_DB = 40


def torchscript(subject, path):
    names, axes = list(subject.inputs), subject.dynamic_axes
    torch.onnx.export(
        subject.model, subject.draw(0), path, dynamo=False, input_names=names, dynamic_axes=axes
    )


def halved(subject, source, path):
    onnx.save(float16.convert_float_to_float16(onnx.load(source), keep_io_types=True), path)


def quantized(subject, source, path):
    """Static where there are convolutions and dynamic elsewhere, as ONNX Runtime advises."""
    model = onnx.load(source)
    # The quantizer transposes weights, and then trips over their declared shapes.
    del model.graph.value_info[:]
    if sum(node.op_type == "Conv" for node in model.graph.node) < 3:
        quantization.quantize_dynamic(model, path)
        return
    used = {each.name for each in model.graph.input}
    batches = (zip(subject.inputs, subject.draw(seed), strict=True) for seed in range(4))
    feeds = ({name: each.numpy() for name, each in batch if name in used} for batch in batches)

    class Batches(quantization.CalibrationDataReader):
        def get_next(self):
            return next(feeds, None)

    quantization.quantize_static(model, path, Batches())


def in_one_piece(subject, source, path):
    onnx.save(onnx.load(source), path)


def spoiled(subject, source, path):
    """With one random fault that the file still runs with, and that moves an output by 1%."""
    choices = random.Random(source.parent.name)
    for _ in range(200):
        if plant(model := onnx.load(source), choices):
            onnx.save(model, path)
            found = plain.settle(subject, path).values()
            if not any(isinstance(each, str) for each in found) and min(found) < VISIBLE_DB:
                return
    raise RuntimeError("no fault shows")
