"""A file and its reference, paired: judging the whole file, and lining it up."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import get_args

from torch import Tensor

from opcheck.config.options import Options
from opcheck.fx import tensors
from opcheck.judge import limits, snr
from opcheck.judge.case import Case, Judged
from opcheck.judge.criteria.criterion import Traits
from opcheck.judge.criteria.snr import Snr
from opcheck.locate.file.lineup import LineUp
from opcheck.locate.file.stepping import FileStepper
from opcheck.locate.file.walk import Walk
from opcheck.models.comparison import Comparison
from opcheck.models.likeliest_pairing import likeliest_pairing
from opcheck.models.model import TIMES_NODE_TIMEOUT
from opcheck.models.module_reference import ModuleReference
from opcheck.models.pairing import PairedFile, Pairing
from opcheck.models.reference import Reference
from opcheck.models.trace import Entry
from opcheck.onnx_graph import narrow, op_kinds, same_noise
from opcheck.onnx_graph.file import OnnxFile
from opcheck.onnx_graph.pieces import PieceRunner
from opcheck.runtimes.protocol import Array, Optimization
from opcheck.support import noise
from opcheck.support.progress import OnProgress

Offsets = dict[str, tuple[Entry, Array]]
"""What to add to some values of the file, and to those that they are of the reference."""

_TELLING = ("Softmax", "Sigmoid", "Tanh", "Normalization", "Pool", "Conv", "MatMul", "Gemm")
_PRODUCTS = ("linear", "conv", "mm", "matmul")
_RANKINGS = ("TopK", "NonMaxSuppression")
# A mixture of experts ranks too, but sums or scatters what it chose back to each token.
_END_AN_ORDER = op_kinds.SIZE_QUERIES | {"ReduceSum", "ReduceMean", "ScatterND", "ScatterElements"}


class FileComparison(Comparison):
    def __init__(
        self,
        reference: Reference,
        runner: PieceRunner,
        example: Case,
        options: Options,
        traced: bool = False,
    ) -> None:
        self.runner, self.file, self.example = runner, runner.file, example
        if self.file.is_random:
            reference.share_noise()
        self.maker = "pytorch" if traced else "file"
        """The party that wrote the file."""
        self.kind = "" if traced else _meant_kind(self.file, reference)
        """How the file is meant to differ. Empty if it is not."""
        self.pairing = likeliest_pairing(reference, runner, example, options, traced, self.kind)
        traits = _traits(self.pairing, reference, self.kind)
        settings = runner.worker.describe().settings
        super().__init__(reference, traits, options, settings, self.pairing.expected)
        self._snr = next(each for each in self.criteria if isinstance(each, Snr))
        self.limits = self._snr.limits

    @property
    def is_plain(self) -> bool:
        """Whether the runtime is ONNX Runtime on the CPU."""
        chosen = self.options.runtime_settings.keys() & {"providers", "python"}
        return self.options.runtime == "onnxruntime" and not chosen

    def model(
        self, optimization: Optimization = "default", runner: PieceRunner | None = None
    ) -> PairedFile:
        """The file, or another with its inputs and outputs."""
        like = self.reference.expected(self.example)
        return PairedFile(runner or self.runner, self.pairing, like, optimization)

    def ratios(self, case: Case, actual: Sequence[Tensor]) -> list[snr.Ratio]:
        found = self._snr.ratios(case, self.expected(case), list(actual))
        return [ratio for at, ratio in enumerate(found) if at not in self.traits.random]

    def overall(self, example: Judged) -> list[snr.Ratio]:
        """The ratios over all the user's inputs, or else on the example."""
        own = {ratio.name: ratio for ratio in example.ratios}
        for name, db in self.agreement.totals.dbs.items():
            is_lost = name in own and own[name].has_lost_channel
            own[name] = replace(own[name], db=db) if is_lost else snr.Ratio(name, db)
        return list(own.values())

    def line_up(
        self, judged: Judged, search: bool, progress: OnProgress, offsets: Offsets | None = None
    ) -> Walk:
        inputs, offsets = judged.case.inputs, offsets or {}
        trace = self.reference.trace(inputs, dict(offsets.values()))
        feeds = self.pairing.feeds(inputs)
        outputs = self.pairing.outputs.items()
        lineup = LineUp(
            FileStepper(self.runner, {name: array for name, (_, array) in offsets.items()}),
            trace,
            {name: (feeds[name], position) for name, position in self.pairing.inputs.items()},
            {name: trace.outputs[at] for name, at in outputs if at < len(trace.outputs)},
            slack=limits.LINED_UP if search else limits.LINED_UP_IN_A_RIGHT_FILE,
            file_runs=judged.failure is None,
        )
        return lineup.run(search, self.options.timeout * TIMES_NODE_TIMEOUT, progress)


def _meant_kind(file: OnnxFile, reference: Reference) -> str:
    """A file that rounds where its reference does has no reason to be further from it."""
    kind = narrow.kind_of_file(file)
    if not kind or not isinstance(reference, ModuleReference):
        return kind
    if kind not in narrow.HALVES:
        return "" if reference.habits.quantizes else kind
    held = tensors.tensors_in([*reference.example, *reference.model.parameters()])
    if any(each.dtype in tensors.HALVES for each in held):
        return ""
    halves = reference.habits.halves
    has_half_weights = any(
        each.size > 1 and each.dtype.numpy().name == kind for each in file.stored.values()
    )
    has_half_layers = any(part in name for name in halves for part in _PRODUCTS)
    return "" if has_half_layers or (halves and not has_half_weights) else kind


def _can_share_noise(file: OnnxFile, reference: Reference) -> bool:
    """A law that one side alone has may be in a branch, or unused. If both have one, it is not."""
    ours, theirs = same_noise.laws_of(file.model), reference.laws
    return ours | theirs <= set(get_args(noise.Law)) and (ours <= theirs or theirs <= ours)


def _traits(pairing: Pairing, reference: Reference, kind: str) -> Traits:
    file, names = pairing.file, list(pairing.outputs)

    def positions(values: set[str]) -> set[int]:
        return {at for at, name in enumerate(names) if name in values}

    module = getattr(reference, "model", None)
    task, labels = type(module).__name__, getattr(getattr(module, "config", None), "id2label", None)
    own = {at: name for name, at in pairing.inputs.items()}
    inputs = (f"{name} {own.get(at)}".lower() for at, name in enumerate(reference.input_names))
    return Traits(
        names,
        kind,
        lossy=positions(set(names) - narrow.exact_outputs(file)) if kind else (),
        noisy=(noisy := positions(file.downstream(lambda node: node.is_random))),
        random=noisy if noisy and not _can_share_noise(file, reference) else (),
        ranked=positions(file.downstream(lambda node: node.op_type in _RANKINGS, _END_AN_ORDER)),
        mask_inputs=[at for at, name in enumerate(inputs) if "mask" in name],
        hints={
            at: [reference.output_names[pairing.outputs[name]], *_made_by(file, name), task]
            for at, name in enumerate(names)
        },
        vocabulary=_vocabulary(file),
        labels=labels if isinstance(labels, dict) else {},
    )


def _vocabulary(file: OnnxFile) -> int:
    """The rows of the largest table that an input is looked up in. A square one tells nothing."""
    given = set(file.input_names)
    given |= file.downstream(lambda n: n.op_type != "Shape" and bool(given.intersection(n.inputs)))
    lookups = (n for n in file.nodes if n.op_type.startswith("Gather") and n.input(1) in given)
    names = (
        source.input(0)
        for node in lookups
        for source in file.behind([node.input(0)], lambda name: name in file.fixed) or [node]
    )
    shapes = [tuple(file.stored[name].shape.numpy()) for name in names if name in file.stored]
    rows, width = max((shape for shape in shapes if len(shape) == 2), default=(0, 0))
    return rows if rows != width else 0


def _made_by(file: OnnxFile, name: str) -> list[str]:
    """The last op that shapes an output, and the module that its name has."""
    is_turned = False
    while node := file.producers.get(name):
        is_turned |= node.op_type == "Transpose"
        if kind := next(filter(node.op_type.__contains__, _TELLING), ""):
            kind = "" if is_turned and kind == "Conv" else kind  # Its channels come first.
            return [kind, *(part for part in re.split("[/.]", node.name)[-3:-1])]
        computed = (each for each in node.inputs if each not in file.fixed)
        name = next(computed, "")
    return []
