"""SST-2 DistilBERT in int8, on sentences of Python's own documentation, beside other ways.

Arguments choose parts: loop, memory, peer. By default all run.
"""

import itertools
import os
import re
import sys
import tempfile
from contextlib import chdir
from pydoc_data.topics import topics

os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "CI": "true", "NNCF_CI": "1"}

import numpy as np
import onnx
import onnxruntime
import torch
import transformers
from onnxruntime import quantization

import opcheck
from benchmarks import pretrained
from benchmarks.compare_speed import export, peak_of, timed
from benchmarks.speed import cpu_seconds

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
INPUTS = ["input_ids", "attention_mask"]
BUDGET, SEEN = 0.99, 400


def sentences(count):
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    found = re.findall(
        r"[A-Z][^.]{30,150}[a-z]\.(?= )", " ".join(" ".join(topics.values()).split())
    )
    for text in itertools.islice(itertools.cycle(dict.fromkeys(found)), count):
        tokens = tokenizer(text, return_tensors="pt")
        yield tuple(tokens[name] for name in INPUTS)


def classifier():
    loaded = transformers.AutoModelForSequenceClassification.from_pretrained(NAME)
    return pretrained.FirstOutput(loaded, INPUTS).eval(), next(sentences(1))


def make_files():
    axes = {"dynamic_shapes": (({1: "length"},) * 2,), "output_names": ["logits"]}
    model = onnx.load(export(*classifier(), input_names=INPUTS, **axes))
    del model.graph.value_info[:]
    # Unsigned weights give the same numbers with and without VNNI.
    quantization.quantize_dynamic(model, "int8.onnx", weight_type=quantization.QuantType.QUInt8)


def feeds_of(inputs):
    return {name: each.numpy() for name, each in zip(INPUTS, inputs, strict=True)}


def labels(file, data):
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(file, options)
    return np.array([session.run(None, feeds_of(each))[0].argmax() for each in data])


def costed(action):
    start = cpu_seconds()
    result, seconds = timed(action)
    return result, f"{seconds:.0f} s, {cpu_seconds() - start:.0f} s of CPU"


def compared(model, example, data):
    options = opcheck.Options(inputs=data, min_agreement=0.5)
    return opcheck.compare(model, example, "int8.onnx", options=options).runs[0].agreement.value


def loop():
    (model, example), data = classifier(), list(sentences(1000))

    @torch.no_grad()
    def plain():
        return np.mean(labels("int8.onnx", data) == [model(*each).argmax() for each in data])

    print("loop: plain {:.4f} in {}".format(*costed(plain)))
    print("loop: opcheck {:.4f} in {}".format(*costed(lambda: compared(model, example, data))))


def memory():
    for count in (100, 1000):
        peak = peak_of("-m", "benchmarks.agreement", "--once", os.getcwd(), str(count))
        print(f"memory: {count} inputs, {peak:.2f} GB")


def peer():
    """Both get the same inputs, and are judged on others."""
    import nncf

    data = list(sentences(2 * SEEN))
    right = labels("model.onnx", data)

    def ours():
        options = opcheck.Options(inputs=data[:SEEN], min_agreement=BUDGET)
        opcheck.fix("model.onnx", data[0], "opcheck.onnx", options=options, source="int8.onnx")

    def agreement(model, items):
        items = list(items)
        same = labels(model.SerializeToString(), [data[at] for at in items]) == right[items]
        return float(same.mean()), same.astype(float).tolist()

    def theirs():
        seen = nncf.Dataset(range(SEEN), lambda at: feeds_of(data[at]))
        settings = {"max_drop": 1 - BUDGET, "model_type": nncf.ModelType.TRANSFORMER}
        source = onnx.load("model.onnx")
        made = nncf.quantize_with_accuracy_control(source, seen, seen, agreement, **settings)
        onnx.save(made, "nncf.onnx")

    for name, action in (("opcheck", ours), ("nncf", theirs)):
        _, cost = costed(action)
        file = f"{name}.onnx"
        found = np.mean(labels(file, data[SEEN:]) == right[SEEN:])
        print(f"peer: {name} {os.path.getsize(file) / 1e6:.1f} MB, {found:.4f} on others, {cost}")


PARTS = {part.__name__: part for part in (loop, memory, peer)}

if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    if sys.argv[1:2] == ["--once"]:
        with chdir(sys.argv[2]):
            compared(*classifier(), sentences(int(sys.argv[3])))
    else:
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            make_files()
            for part in sys.argv[1:] or PARTS:
                PARTS[part]()
