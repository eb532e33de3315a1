"""The steps of an export, whose work each is, and what to do when one is wrong."""

from typing import NamedTuple


class Stage(NamedTuple):
    """What holds for any fault of a step."""

    meaning: str
    party: str
    """Whose fault it is, where the finding does not say."""
    advice: str


STAGES = {
    "capture": Stage(
        "torch.export recorded something other than what the module computes, or raised.",
        "pytorch-or-model",
        "Write this line so that torch.export can record it for every input. For a branch on"
        " values or sizes, use torch.cond.",
    ),
    "decomposition": Stage(
        "PyTorch went wrong as it rewrote the graph in simpler ops.",
        "pytorch",
        "Write this line with other ops, and report the fault to PyTorch.",
    ),
    "translation": Stage(
        "The step from PyTorch's ops to ONNX's is at fault.",
        "onnxscript-or-translation",
        "Write the call another way, or give the op a right translation in"
        " custom_translation_table.",
    ),
    "optimizer": Stage(
        "The ONNX was right until onnxscript converted and optimized it.",
        "onnxscript",
        "Try optimize=False, or opcheck fix, which leaves out only the rule at fault. Report the"
        " fault to onnxscript.",
    ),
    "file": Stage(
        "The file differs from its reference. The exporter, or a tool that ran later, is at fault.",
        "file",
        "Compare the file as it was after each tool that wrote it, to find the one at fault.",
    ),
    "runtime": Stage(
        "The ONNX is right, but the runtime does not compute it rightly.",
        "runtime",
        "Try another dtype, provider or version of the runtime, and report the fault to its"
        " makers.",
    ),
    "runtime-optimizer": Stage(
        "The runtime's own graph optimizations change the outputs.",
        "runtime",
        "Lower the runtime's graph optimizations, or write this line another way.",
    ),
}
