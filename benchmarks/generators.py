"""Generators as optimum-onnx and onnxruntime-genai make them: right files, faults, and time.

Usage: python -m benchmarks.generators FOLDER [--optimum-cli PATH] [--only right,faults,speed]
The files are made in FOLDER, unless they are there. Exits with 1 if a verdict or a place is wrong.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx_ir as ir
import onnxruntime
import torch
import transformers

import opcheck
from benchmarks import planting

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# By folder: the model, and optimum's task or the builder's precision.
MODELS = {
    "distilgpt2": ("distilbert/distilgpt2", "text-generation"),
    "smol": (SMOL, "text-generation"),
    "t5": ("google-t5/t5-small", "text2text-generation"),
    "whisper": ("openai/whisper-tiny", "automatic-speech-recognition"),
    "genai32": (SMOL, "fp32"),
    "genai4": (SMOL, "int4"),
}
PROMPT, LENGTH = "The ferry to Oslo left at nine, although the storm had not quite passed.", 8
PAST = "past_key_values."
# The file, the fault, and the step and the module at which it must be found.
FAULTS = [
    ("distilgpt2/model", planting.wired(f"{PAST}3.key", f"{PAST}2.key"), 1, "h.3."),
    ("distilgpt2/model", planting.from_zero("position_ids"), 1, "wpe."),
    ("distilgpt2/model", planting.forgetting(f"{PAST}4.value", 16), 10, "h.4."),
    ("smol/model", planting.scaled(f"{PAST}17.value", 1.02), 1, "layers.17."),
    ("genai32/model", planting.windowed(12, 20), 13, "layers.12."),
    ("genai32/model", planting.short_table(5, 24), 17, "layers.5."),
    ("genai4/model", planting.wired(f"{PAST}3.value", f"{PAST}4.value"), 1, "layers.3."),
    (
        "t5/decoder_with_past_model",
        planting.wired(f"{PAST}2.encoder.key", f"{PAST}3.encoder.key"),
        1,
        "block.2.",
    ),
    ("t5/decoder_model_merged", planting.forgetting(f"{PAST}4.decoder.key", 6), 7, "block.4."),
    ("whisper/decoder_model_merged", planting.scaled(f"{PAST}1.decoder.key", 0.9), 1, "layers.1."),
]


def make(folder, optimum):
    for name, (model, how) in MODELS.items():
        if "genai" in name:
            builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", "cpu"]
            words = [*builder, "-p", how, "-c", folder / "cache", "-o", folder / name, "-m", model]
            words += ["--extra_options", "hf_token=false"]
        else:
            words = [optimum, "export", "onnx", "--task", f"{how}-with-past", "-m", model]
            words += [folder / name]
        if not any((folder / name).glob("*.onnx")):
            subprocess.run(words, check=True)


def loaded(name):
    """The model, and its example."""
    model = MODELS[name][0]
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(model).architectures[0])
    example = torch.randn(1, 80, 3000, generator=torch.Generator().manual_seed(0)) / 4
    if name != "whisper":
        tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        example = tokenizer(PROMPT, return_tensors="pt").input_ids[:, :LENGTH]
    return kind.from_pretrained(model, dtype=torch.float32), example


def timed(*words):
    """The exit status, the seconds, and those of CPU."""
    start, before = time.perf_counter(), os.times()
    status = subprocess.run([sys.executable, *map(str, words)], capture_output=True).returncode
    return status, time.perf_counter() - start, sum(os.times()[2:4]) - sum(before[2:4])


def right(folder, names):
    for name in names:
        log = folder / f"{name}.sarif"
        words = ["compare", f"hf:{MODELS[name][0]}", folder / name, "-o", log]
        # So small a model loses much at 4 bits: its KL is twice the default limit.
        words += ["--min-agreement", "0.5"] * (name == "genai4")
        status, seconds, _ = timed("-m", "opcheck", *words)
        steps = opcheck.Report.load(log).runs[0].steps
        figures = f"top token {steps.top_token_agreement:.1%}, KL {steps.kl:.2g}"
        print(f"{name}: status {status} in {seconds:.0f} s, {figures}", flush=True)
        yield status == 0


def faults(folder, names):
    for file, plant, step, module in FAULTS:
        if (name := Path(file).parent.name) not in names:
            continue
        model, example = loaded(name)
        with tempfile.TemporaryDirectory() as scratch:
            plant((edited := ir.load(folder / f"{file}.onnx")).graph)
            path = Path(scratch, f"{Path(file).name}.onnx")
            ir.save(edited, path, external_data="weights.data")
            run = opcheck.compare(model, (example,), path).runs[0]
        blamed = [f"{each.module}." for each in run.nodes if each.level == "error"]
        is_found = (run.status, run.steps.first_wrong) == (1, step) and module in "".join(
            blamed[:1]
        )
        word = "found" if is_found else f"NOT AT step {step} in {module}"
        print(f"{file}: {word}: step {run.steps.first_wrong} in {blamed[:4]}", flush=True)
        yield is_found


def speed(folder, names):
    """Each side in a process of its own, so that loading counts."""
    for name in {"smol", "genai32"}.intersection(names):
        how = "-m", "benchmarks.generators", folder / name, "--once"
        plain, checked = (timed(*how, side) for side in ("plain", "opcheck"))
        for at, unit in ((1, "s"), (2, "s of CPU")):
            ratio = checked[at] / plain[at]
            print(
                f"{name}: {checked[at]:.1f} {unit}, {ratio:.2f} times {plain[at]:.1f}", flush=True
            )
        yield plain[0] == checked[0] == 0


def once(folder, side):
    model, tokens = loaded(folder.name)
    if side == "opcheck":
        sys.exit(opcheck.compare(model, (tokens,), folder).status)
    model.generate(tokens, max_new_tokens=32, min_new_tokens=32, do_sample=False)
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    inputs = [each.name for each in session.get_inputs()]
    outputs = [each.name.replace("present.", PAST) for each in session.get_outputs()]
    feeds = {name: np.zeros((1, 3, 0, 64), np.float32) for name in inputs if PAST in name}
    new = tokens.numpy()
    for total in range(LENGTH, LENGTH + 32):
        feeds |= {"input_ids": new, "attention_mask": np.ones((1, total), np.int64)}
        feeds["position_ids"] = np.arange(total - new.shape[1], total)[None]
        feeds |= zip(
            outputs, session.run(None, {name: feeds[name] for name in inputs}), strict=True
        )
        new = feeds["logits"][:, -1:].argmax(-1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--optimum-cli", default="optimum-cli")
    parser.add_argument("--only", default="right,faults,speed")
    parser.add_argument("--models", default=",".join(MODELS))
    parser.add_argument("--once", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.once:
        return once(given.folder, given.once)
    make(given.folder, given.optimum_cli)
    parts = [{"right": right, "faults": faults, "speed": speed}[n] for n in given.only.split(",")]
    outcomes = [each for part in parts for each in part(given.folder, given.models.split(","))]
    print(f"{sum(outcomes)} of {len(outcomes)} as expected")
    return int(not all(outcomes))


if __name__ == "__main__":
    sys.exit(main())
