"""Settling a verdict without opcheck: a default ONNX Runtime session against eager PyTorch."""

import math

import numpy as np
import onnxruntime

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


def settle(subject, path, sizes=None):
    """The worst output's ratio in dB, or what went wrong, for each size that the model takes."""
    if not path.is_file():
        return {"no file": "no file"}
    try:
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    except Exception as error:
        return {"load": _brief(error)}
    found = {}
    for seed, each in enumerate(sizes or other_sizes(subject.sizes), 100):
        inputs = subject.draw(seed, **each)
        label = " ".join("x".join(map(str, tensor.shape)) for tensor in inputs)
        expected = None if label in found else subject.answer(inputs)
        if expected and all(tensor.isfinite().all() for tensor in expected):
            found[label] = _ratio(session, dict(zip(subject.inputs, inputs, strict=True)), expected)
    return found


def is_right(settled, limit=FLOAT32_DB):
    return all(not isinstance(each, str) and each >= limit for each in settled.values())


def _ratio(session, inputs, expected):
    try:
        feed = {each.name: inputs[each.name].numpy() for each in session.get_inputs()}
        actual = session.run(None, feed)
    except Exception as error:
        return _brief(error)
    shapes = [[tuple(each.shape) for each in side] for side in (actual, expected)]
    if shapes[0] != shapes[1]:
        return "shapes {} for {}".format(*shapes)
    return min(_decibels(a, b.double().numpy()) for a, b in zip(actual, expected, strict=True))


def _decibels(actual, expected):
    noise, signal = np.linalg.norm(actual - expected), np.linalg.norm(expected)
    if noise == 0:
        return 200.0
    return round(20 * math.log10(signal / noise), 1) if signal and np.isfinite(noise) else -200.0


def _brief(error):
    return f"{type(error).__name__}: {error}"[:400]
