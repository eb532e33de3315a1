"""Settling a verdict without opcheck: a default ONNX Runtime session against eager PyTorch."""

import math

import numpy as np
import onnx
import onnxruntime

from opcheck.runtimes.web import Web

FLOAT32_DB = 60
"""An error of a thousandth of the signal."""


def other_sizes(example):
    """The example's sizes, then larger, smaller, odd, far larger and the smallest ones."""
    changes = [
        (2, lambda size, turn: size),
        (3, lambda size, turn: size * (2 - turn % 2)),
        (1, lambda size, turn: size // 2),
        (5, lambda size, turn: size + 7 + 6 * turn),
        (2, lambda size, turn: size * 3),
        (1, lambda size, turn: size),
        (2, lambda size, turn: 1),
    ]
    free = [name for name in example if name != "batch"]
    for batch, change in changes:
        yield {"batch": batch, **{k: change(example[k], turn) for turn, k in enumerate(free)}}


def settle(subject, path, on_web=False):
    """The worst output's ratio in dB, or what went wrong, for each input that the model takes."""
    if not path.is_file():
        return {"no file": "no file"}
    try:
        return subject.settle(_on_web(path) if on_web else _on_the_cpu(path))
    except Exception as error:
        return {"load": _brief(error)}


def on_other_sizes(subject, run):
    found = {}
    for seed, each in enumerate(other_sizes(subject.sizes), 100):
        inputs = subject.draw(seed, **each)
        label = " ".join("x".join(map(str, tensor.shape)) for tensor in inputs)
        expected = None if label in found else subject.answer(inputs)
        if expected and all(tensor.isfinite().all() for tensor in expected):
            feeds = {name: x.numpy() for name, x in zip(subject.inputs, inputs, strict=True)}
            found[label] = ratio(lambda feeds=feeds: run(feeds).values(), expected)
    return found


def is_right(settled, limit=FLOAT32_DB):
    return all(not isinstance(each, str) and each >= limit for each in settled.values())


def ratio(answer, expected):
    try:
        actual = list(answer())
    except Exception as error:
        return _brief(error)
    shapes = [[tuple(each.shape) for each in side] for side in (actual, expected)]
    if shapes[0] != shapes[1]:
        return "shapes {} for {}".format(*shapes)
    return min(_decibels(a, b.double().numpy()) for a, b in zip(actual, expected, strict=True))


def _on_the_cpu(path):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return _by_name(onnx.load(path, load_external_data=False), lambda fed: session.run(None, fed))


def _on_web(path):
    """By the stand-alone script that a reproduction has."""
    exec(Web({}).describe().plain_code["default"], script := {})
    return _by_name(onnx.load(path), lambda fed: script["infer"](str(path.resolve()), fed))


def _by_name(model, infer):
    inputs, outputs = ([v.name for v in side] for side in (model.graph.input, model.graph.output))
    return lambda feeds: dict(
        zip(outputs, infer({k: v for k, v in feeds.items() if k in inputs}), strict=True)
    )


def _decibels(actual, expected):
    noise, signal = np.linalg.norm(actual - expected), np.linalg.norm(expected)
    if noise == 0:
        return 200.0
    return round(20 * math.log10(signal / noise), 1) if signal and np.isfinite(noise) else -200.0


def _brief(error):
    return f"{type(error).__name__}: {error}"[:400]
