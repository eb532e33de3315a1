"""One SARIF rule for each kind of result. Ids are stable; a bypass rule's name is its reason."""

from dataclasses import dataclass

from opcheck.results.records import Level


@dataclass(frozen=True)
class Rule:
    """One kind of result, with the text that a SARIF viewer shows for it."""

    id: str
    name: str
    level: Level
    title: str
    help: str


RULES: dict[str, Rule] = {}


def _rule(number: int, name: str, level: Level, title: str, help: str) -> Rule:
    rule = Rule(f"OPC{number:04}", name, level, title, help)
    RULES[rule.id] = rule
    return rule


NODE_PASS = _rule(
    1,
    "node-pass",
    "none",
    "The node matches PyTorch",
    "At least one probe compared the node with eager PyTorch, and none failed it.",
)
MODEL_PASS = _rule(
    2,
    "model-pass",
    "none",
    "The whole model matches PyTorch",
    "The exported model, in a default session, gives the module's outputs up to rounding.",
)

WRONG_VALUES = _rule(
    1001,
    "wrong-values",
    "error",
    "The node gives wrong values",
    "On the same inputs, the node's ONNX differs from PyTorch by more than rounding. The message"
    " says whose fault that is, and what to change.",
)
WRONG_SHAPE = _rule(
    1002,
    "wrong-shape",
    "error",
    "The node gives a wrong shape",
    "The node's ONNX returns another shape than PyTorch. The message says whose fault that is, and"
    " what to change.",
)
WRONG_DTYPE = _rule(
    1003,
    "wrong-dtype",
    "error",
    "The node gives a wrong dtype",
    "The node's ONNX returns another dtype than PyTorch, which often makes the runtime reject a"
    " later node. Cast the inputs to the result's dtype before the call.",
)
UNTRANSLATABLE = _rule(
    1004,
    "untranslatable",
    "error",
    "The node cannot be translated",
    "The exporter has no translation for this op, or its translation raises on these arguments."
    " Use other ops, or supply a translation in custom_translation_table.",
)
RUNTIME_ERROR = _rule(
    1005,
    "runtime-error",
    "error",
    "The runtime rejects the node",
    "PyTorch accepts these inputs, but the runtime cannot load or run the node's ONNX. Write the"
    " call another way, or try another opset_version.",
)
MISSING_KERNEL = _rule(
    1006,
    "missing-kernel",
    "error",
    "The runtime has no kernel for the node",
    "The execution provider does not implement this op for this dtype. Cast to a dtype that it"
    " supports, or check with the provider that you deploy on.",
)
CRASH = _rule(
    1007,
    "runtime-crash",
    "error",
    "The node crashes the runtime",
    "The runtime's process died on this node, twice. Keep such inputs away from the model, and"
    " report the reproduction to the runtime's makers.",
)
TIMEOUT = _rule(
    1008,
    "runtime-timeout",
    "error",
    "The node does not finish in the runtime",
    "The runtime passed the time limit on this node. If the node is just slow, raise --timeout.",
)
IMPRECISE_KERNEL = _rule(
    1009,
    "imprecise-kernel",
    "warning",
    "The runtime's kernel is slightly imprecise",
    "The translation is right, but the runtime's kernel rounds more than PyTorch's. If the model"
    " can bear that, set a tolerance for the op.",
)
COSTLY_LAYER = _rule(
    1010,
    "costly-layer",
    "error",
    "The layer's rounding costs much at the output",
    "Keep the layer wide, by the report's list of nodes, or run opcheck fix.",
)
HALF_OVERFLOW = _rule(
    1011,
    "float16-overflow",
    "error",
    "The node's values pass the range of float16",
    "Values above 65,504 become infinite. ONNX Runtime's CPU provider may hide that by"
    " computing in float32, but a GPU does not. Keep the node in float32.",
)
WRONG_WEIGHTS = _rule(
    1012,
    "wrong-weights",
    "error",
    "The file's weights differ from the reference's",
    "The file was probably made from another checkpoint. Export it again.",
)

MODEL_MISMATCH = _rule(
    2001,
    "model-mismatch",
    "error",
    "The whole model gives wrong outputs",
    "The exported model differs from the module by more than rounding. The stage names the first"
    " step of the export that is wrong, and the message names the nodes where the values part.",
)
MODEL_ERROR = _rule(
    2002,
    "model-error",
    "error",
    "The whole model does not run",
    "The module accepts these inputs, but the runtime cannot load or run the exported model. The"
    " stage names the first step of the export that is wrong.",
)
EXPORT_FAILED = _rule(
    2003,
    "export-failed",
    "error",
    "The export raises",
    "torch.onnx.export raised in the named stage. Mend the failing nodes if there are any, else"
    " the line that the result points to.",
)
STATE_FORGOTTEN = _rule(
    2004,
    "state-forgotten",
    "error",
    "The model keeps state that the file forgets",
    "An ONNX model starts every call afresh. Make the state an input and an output of forward.",
)
VALUE_BAKED_IN = _rule(
    2005,
    "value-baked-in",
    "error",
    "A value that changes from call to call became a constant",
    "The export keeps the one Python or NumPy value that it saw. Pass it in as a tensor, or"
    " compute it with torch ops.",
)
TRAINING_MODE = _rule(
    2006,
    "training-mode",
    "error",
    "The model was exported in training mode",
    "Call model.eval() before the export.",
)
RANDOMNESS_LOST = _rule(
    2007,
    "randomness-lost",
    "error",
    "The file is not random where the model is",
    "Runtimes remove dropout. Draw the mask with torch.rand_like, or pass it in as an input.",
)
FAST_PATH = _rule(
    2008,
    "fast-path-differs",
    "warning",
    "PyTorch's transformer fast path gives other values than the export",
    "Without gradients, nn.TransformerEncoder zeroes the padded positions, and the export does"
    " not. Ignore those positions, or build it with enable_nested_tensor=False.",
)
SYMBOLIC_IGNORED = _rule(
    2009,
    "symbolic-ignored",
    "warning",
    "The exporter ignores an autograd.Function's symbolic method",
    "The file holds the ops of its forward instead. Make it a torch.library custom op with an"
    " entry in custom_translation_table, or call torch.onnx.ops.symbolic.",
)
OPSET_NOT_REACHED = _rule(
    2010,
    "opset-not-reached",
    "warning",
    "The file does not have the opset that was asked for",
    "The conversion to that opset failed, and the exporter went on without it. Ask for the"
    " opset that the file has, or export with dynamo=False.",
)
UNTRUE_SHAPE = _rule(
    2011,
    "untrue-declared-shape",
    "warning",
    "The file declares a shape that is not true",
    "Tools that trust the declared shapes will reject the file or miscompute. Correct the"
    " declaration, or run opcheck fix.",
)
TOO_NOISY = _rule(
    2012,
    "too-noisy",
    "error",
    "The float16 or quantized file loses too much",
    "Keep the costliest layers in a wider type, or run opcheck fix. --min-snr sets the limit.",
)
ANSWERS_CHANGE = _rule(
    2040,
    "answers-change",
    "error",
    "The file changes too many answers on your inputs",
    "Run opcheck fix with the same inputs, which finds the smallest file that changes few enough."
    " --min-agreement sets the limit.",
)
UNREADABLE = _rule(
    2030,
    "unreadable-format",
    "error",
    "The runtime does not read the file's format",
    "The file's IR version or opset is too new for this runtime, or its weights must be inside it."
    " The rest was checked in a format that it reads. Run opcheck fix with this runtime.",
)
CROSSED_NAMES = _rule(
    2013,
    "crossed-names",
    "error",
    "An input or output of the file bears the name of another",
    "Callers go by these names. Give input_names in the order of forward's parameters, and"
    " output_names in the order of what it returns.",
)
OTHER_INTERFACE = _rule(
    2014,
    "other-interface",
    "error",
    "The file's inputs or outputs are not the model's",
    "Callers that go by position get wrong results. If it is meant, say so with --map-input and"
    " --map-output, or give the file the model's names.",
)
UNREPEATABLE = _rule(
    2015,
    "unrepeatable",
    "error",
    "The runtime's outputs change from one run to the next",
    "Its threads may be adding to the same elements at once. Give it one thread, or write such"
    " sums with scatter_add.",
)

RANDOM = _rule(
    3001,
    "random",
    "none",
    "Random values cannot be compared",
    "Both sides could not be given the same noise. Pass it in as an input to get it checked.",
)
UNINITIALISED = _rule(
    3002,
    "uninitialised",
    "none",
    "Uninitialised memory cannot be compared",
    "Shape and dtype match. Use torch.zeros instead of torch.empty to get the values checked.",
)
NO_VALID_INPUTS = _rule(
    3003,
    "no-valid-inputs",
    "none",
    "No probe had valid inputs",
    "Give example inputs that reach it, on a model with real weights, or describe the op's valid"
    " inputs in Options.domains.",
)
TOO_LARGE = _rule(
    3004,
    "too-large",
    "none",
    "The node's tensors pass the memory limit",
    "Raise --memory-limit-gb, or export with smaller example inputs.",
)
SUBGRAPH_FAILS = _rule(
    3005,
    "subgraph-fails",
    "none",
    "A node in its subgraph fails",
    "Mend that node to get the control flow round it checked.",
)
NOT_IN_MODEL = _rule(
    3006,
    "not-in-model",
    "none",
    "The node is not part of the exported model",
    "Nothing reads it, or the optimizer replaced it with a constant, so it cannot make the model"
    " wrong. It gets checked once an output depends on it at run time.",
)
NO_WEIGHTS = _rule(
    3007,
    "no-weights",
    "none",
    "The model has no weights",
    "Load real weights, and pass real example inputs, to get the whole model compared.",
)
ILL_CONDITIONED = _rule(
    3008,
    "ill-conditioned",
    "none",
    "PyTorch's own answer is not stable on these inputs",
    "Rounding, a tie or uninitialised memory moves the outputs as much as the export does. Pass"
    " other inputs to get them compared.",
)
OWN_ERROR = _rule(
    3009,
    "internal-error",
    "none",
    "opcheck itself failed here",
    "This says nothing about the export. Mend the cause if it is the machine's, such as a full"
    " disk; otherwise please report it.",
)
TORCHSCRIPT = _rule(
    3010,
    "torchscript-export",
    "none",
    "A TorchScript export is not checked",
    "Export with dynamo=True to get it checked.",
)
NO_PYTORCH_MEANING = _rule(
    3011,
    "no-pytorch-meaning",
    "none",
    "A symbolic ONNX op computes nothing in PyTorch",
    "Wrap it in a torch.library custom op with a real implementation to get its values checked.",
)
TRANSLATION_NOT_GIVEN = _rule(
    3012,
    "translation-not-given",
    "none",
    "The node's custom translation is not known",
    "An ONNXProgram does not keep its custom_translation_table: pass it to check again.",
)
JOB_FAILED = _rule(
    3013,
    "job-failed",
    "none",
    "The check did not finish",
    "Run opcheck check on the target alone to see why, or raise the limit.",
)
MODEL_VANISHED = _rule(
    3014,
    "model-vanished",
    "none",
    "The model is in the baseline, but not in this log",
    "Bring the model back, or make a new baseline if it is meant to be gone.",
)
NEEDS_ITS_GRAPH = _rule(
    3015,
    "needs-its-graph",
    "none",
    "The node fails only when cut out of its graph",
    "The whole model runs and matches, and that comparison covers the node.",
)
NOT_LINED_UP = _rule(
    3016,
    "not-lined-up",
    "none",
    "The node has no counterpart in the reference",
    "Only the comparison of the whole file covers it.",
)
NOT_CAPTURED = _rule(
    3017,
    "not-captured",
    "none",
    "This part of the model could not be captured",
    "Mend what stops the export to get it checked.",
)
