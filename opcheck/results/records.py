"""What a check found, as plain frozen data. Field names, in camel case, are the log's keys."""

from collections import Counter
from typing import Any, Literal

from msgspec.structs import replace

from opcheck.results.agreement import Agreement
from opcheck.results.base import Location, Number, Record
from opcheck.results.cures import Cure, SizePattern
from opcheck.results.mending import Mending
from opcheck.results.precision import PrecisionLoss
from opcheck.results.steps import Steps

Scope = Literal["node", "model"]
Verdict = Literal["pass", "bypass", "fail"]
Level = Literal["error", "warning", "none"]

HISTOGRAM_EDGES = (0.01, 0.1, 1.0, 10.0, 100.0, 1000.0)
"""Upper ends of the bins of error over allowed error. One more bin holds the rest."""


class ValueInfo(Record, frozen=True):
    """A tensor's metadata. A Python scalar has no shape; a symbolic size is a text."""

    dtype: str
    shape: tuple[int | str, ...] | None = None
    stride: tuple[int | str, ...] = ()

    def __str__(self) -> str:
        if self.shape is None:
            return self.dtype
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


class Element(Record, frozen=True):
    """One place in an output where the two sides differ."""

    index: tuple[int, ...]
    actual: Number
    expected: Number
    allowed: Number
    """The largest absolute difference that would have passed here."""


class Mismatch(Record, frozen=True, kw_only=True):
    """The numbers behind wrong values in one output."""

    output: int
    count: int
    total: int
    max_error: Number
    """The largest absolute difference."""
    excess: Number
    """The worst element's error over its allowed error."""
    criterion: str
    elements: tuple[Element, ...] = ()
    """The worst few, worst first."""
    histogram: tuple[int, ...] = ()

    @property
    def worst(self) -> Element | None:
        return self.elements[0] if self.elements else None


class Finding(Record, frozen=True, kw_only=True):
    """One way in which a node or the model failed. Its texts hold no tensor values."""

    rule_id: str
    level: Level
    stage: str
    probe: str
    summary: str
    """``symptom``, then after a colon ``detail`` or ``quoted_error``. See ``messages.finding``."""
    symptom: str = ""
    """What the node or model does, as in "gives wrong values"."""
    detail: str = ""
    """opcheck's own words: shapes, dtypes, names."""
    quoted_error: str = ""
    """Somebody else's text, which may hold values or source."""
    trigger: str = ""
    """The class of input, or the sizes, that showed it."""
    mismatch: Mismatch | None = None
    attribution: str = ""
    """The evidence for the stage, in opcheck's own words."""
    attribution_error: str = ""
    """Somebody else's text that belongs to that evidence."""
    party: str = ""
    """Whose fault: pytorch, onnxscript, runtime, translation (the user's own), model or file."""
    translation: str = ""
    """The name of the user's own translation, where that is the party."""
    advice: str = ""
    """What to change. Unlike a workaround or a cure, it was not tried."""
    cures: tuple[Cure, ...] = ()
    sizes: SizePattern | None = None
    """The dimension that decides, and the condition under which it works."""
    explained_by_nodes: bool = False
    """For the model: the suspects fail on their own, and that is all there is to it."""
    suspects: tuple[str, ...] = ()
    """For the model: names of the nodes where the values part."""
    suspect_locations: tuple[Location, ...] = ()
    workaround: str = ""
    reproduction: str = ""
    """A folder, relative to the log's."""
    reproduction_note: str = ""


class Result(Record, frozen=True, kw_only=True):
    """The verdict on one node, or on the whole model."""

    scope: Scope
    verdict: Verdict
    rule_id: str
    level: Level = "none"
    message: str = ""
    location: Location | None = None
    node: str | None = None
    op: str | None = None
    stage: str | None = None
    probe: str | None = None
    reason: str | None = None
    detail: str = ""
    """On a pass or a bypass: what opcheck adds to the rule's text."""
    quoted_error: str = ""
    """On a pass or a bypass: somebody else's text, which may hold values or source."""
    called: str = ""
    """The function that the user's code called, where ``op`` is a piece of it."""
    module: str = ""
    stack: tuple[Location, ...] = ()
    """Innermost frame first."""
    inputs: tuple[str, ...] = ()
    onnx_ops: tuple[str, ...] = ()
    onnx_nodes: tuple[str, ...] = ()
    """For a compared file: the names of the nodes that the result stands for."""
    ran_on: str = ""
    """Where the runtime ran it, if not on the device that was asked for."""
    mended: str = ""
    """After ``fix``: what was changed to make it pass."""
    onnx: str = ""
    """On a fail: the ONNX that the node became, as text."""
    compared_on: tuple[str, ...] = ()
    findings: tuple[Finding, ...] = ()
    """Gravest first."""
    sample: str = ""
    """In a sweep: the name of the operator sample that the node comes from."""
    suppression: str = ""
    """Why this fail is known, and does not count."""
    change: str = ""
    """Against a baseline: ``new``, ``unchanged``, ``fixed``, or ``lost`` for lost coverage."""

    @property
    def mismatch(self) -> Mismatch | None:
        return self.findings[0].mismatch if self.findings else None


class GraphNode(Record, frozen=True, kw_only=True):
    """One FX node. Names in a subgraph are qualified, as in ``true_graph_0/sin``."""

    name: str
    kind: str
    """FX's opcode: placeholder, call_function, get_attr, output..."""
    target: str
    role: str = ""
    """For a placeholder of the main graph: input, parameter, buffer or constant."""
    arguments: str = ""
    inputs: tuple[str, ...] = ()
    values: tuple[ValueInfo, ...] = ()
    module: str = ""
    location: Location | None = None
    subgraph: str = ""
    """For a get_attr node: the prefix of the names in the subgraph that it stands for."""


class Baseline(Record, frozen=True, kw_only=True):
    """What a comparison with an earlier log adds to a run."""

    versions: dict[str, tuple[str, str]] = {}
    """The packages that changed: old version, then new."""
    fixed: tuple[Result, ...] = ()
    """The earlier log's fails that are gone."""


class Sweep(Record, frozen=True, kw_only=True):
    """What an operator sweep covered. A sweep has one run for each dtype and opset."""

    dtype: str
    opset: int
    translated: tuple[str, ...] = ()
    """The aten overloads that have a translation."""


class Shard(Record, frozen=True, kw_only=True):
    """Which share of the jobs a run comes from, so that a merge can tell if one is missing."""

    index: int
    count: int
    plan: str
    """Equal for the shards of one list of jobs."""


class Run(Record, frozen=True, kw_only=True):
    """One model on one runtime."""

    model: str
    runtime: str
    results: tuple[Result, ...] = ()
    graph: tuple[GraphNode, ...] = ()
    versions: dict[str, str] = {}
    runtime_settings: dict[str, str] = {}
    options: dict[str, Any] = {}
    seed: int = 0
    root: str = ""
    """The working directory. The log gives paths inside it as relative ones."""
    errors: tuple[str, ...] = ()
    """opcheck's own errors."""
    input_error: str = ""
    caveats: tuple[str, ...] = ()
    """What was not checked and why, as sentences in opcheck's own words."""
    excuses: dict[str, int] = {}
    """How often each reason for not holding a difference against the file was used."""
    file: str = ""
    """The ONNX file that was compared or written, where the user named one."""
    made_from: str = ""
    """After ``fix``: the model's class, or the file that was to be mended."""
    not_compared: bool = False
    """Whether the model has real weights, and yet could not be compared as a whole."""
    sizes_tried: dict[str, tuple[int, ...]] = {}
    """For each dynamic dimension, the sizes at which the whole model was compared."""
    fix_command: str = ""
    """The ``opcheck fix`` command to try, where the run came from a command."""
    interrupted: bool = False
    """Whether Ctrl-C ended the user's inputs early."""
    agreement: Agreement | None = None
    precision: PrecisionLoss | None = None
    steps: Steps | None = None
    """Of a model that has state."""
    mending: Mending | None = None
    stale_entries: tuple[str, ...] = ()
    """Known failures and tolerances in the settings that matched nothing."""
    baseline: Baseline | None = None
    sweep: Sweep | None = None
    shard: Shard | None = None
    omitted_passes: dict[str, dict[str, int]] = {}
    """In a compact baseline: how many nodes passed, by op and then by part of the model."""

    @property
    def nodes(self) -> tuple[Result, ...]:
        return tuple(result for result in self.results if result.scope == "node")

    @property
    def whole_model(self) -> Result | None:
        return next((result for result in self.results if result.scope == "model"), None)

    @property
    def node_counts(self) -> Counter[Verdict]:
        omitted = sum(sum(parts.values()) for parts in self.omitted_passes.values())
        return Counter(result.verdict for result in self.nodes) + Counter({"pass": omitted})

    @property
    def coverage(self) -> float:
        """The share of nodes that got a pass or a fail."""
        counts = self.node_counts or Counter(result.verdict for result in self.results)
        return (counts["pass"] + counts["fail"]) / counts.total() if counts else 0.0

    @property
    def unfinished(self) -> bool:
        """Whether a job of this run died, passed a limit or could not build its model."""
        return any(result.reason == "job-failed" for result in self.results)

    @property
    def vanished(self) -> bool:
        """Whether the run only stands for one that its baseline had."""
        return {result.reason for result in self.results} == {"model-vanished"}

    def uncompared(self) -> "Run":
        """The run as it was before a comparison with a baseline."""
        if self.baseline is None:
            return self
        own = (result for result in self.results if result.reason != "model-vanished")
        return replace(self, results=tuple(replace(r, change="") for r in own), baseline=None)

    def counts_against(self, result: Result) -> bool:
        """Whether the result gives exit status 1. With a baseline, only a regression does."""
        if result.suppression or result.change == "unchanged":
            return False
        levels = ("error", self.options.get("fail_on", "error"))
        return result.change == "lost" or (result.verdict == "fail" and result.level in levels)

    @property
    def status(self) -> int:
        if self.input_error:
            return 2
        if any(self.counts_against(result) for result in self.results):
            return 1
        if self.errors:
            return 3
        compared = self.omitted_passes or any(r.verdict != "bypass" for r in self.results)
        if self.interrupted:
            return 4
        if self.mending and not (self.whole_model and self.whole_model.compared_on):
            return 4
        unchecked = self.unfinished or self.not_compared or not compared or not self.coverage
        return 4 if unchecked or self.coverage < self.options.get("min_coverage", 0) else 0
