"""In words: how much a narrow file loses, and what ``fix`` did."""

from opcheck.reporting.agreement import share
from opcheck.reporting.summary import counted, shortened
from opcheck.results.base import Number
from opcheck.results.mending import Attempt, Change, Mending
from opcheck.results.messages import sentence
from opcheck.results.precision import Exclusion, LayerCost, OutputNoise, PrecisionLoss
from opcheck.results.records import Result, Run

_FEWEST_LISTED, _MOST_LISTED = 3, 8
_LONGEST_REASON = 500
_NOTABLE_SLOWDOWN = 2
# A layer this far above the worst adds under a twentieth of its noise.
_NEGLIGIBLE_DB = 13


def decibels(ratio: Number) -> str:
    if isinstance(ratio, str):
        return "exact" if ratio == "inf" else "no signal"
    return f"{ratio:.1f} dB"


def output_noise(output: OutputNoise) -> str:
    text, worst = decibels(output.snr_db), output.worst_channel_snr_db
    if output.worst_channel and worst is not None:
        text += f"; its worst channel, {output.worst_channel}: {decibels(worst)}"
    return text


def costliest(loss: PrecisionLoss) -> list[LayerCost]:
    ratios = [layer.snr_db for layer in loss.layers if not isinstance(layer.snr_db, str)]
    limit = min(ratios, default=0) + _NEGLIGIBLE_DB
    count = len(loss.layers) - len(ratios) + sum(ratio < limit for ratio in ratios)
    return list(loss.layers[: max(_FEWEST_LISTED, min(count, _MOST_LISTED))])


def exclusion(loss: PrecisionLoss) -> str:
    """The converter's argument that keeps enough layers wide."""
    keyword = "node_block_list" if loss.kind == "float16" else "nodes_to_exclude"
    return f"{keyword}={list(loss.exclusion.nodes)!r}" if loss.exclusion else ""


def promise(found: Exclusion) -> str:
    """What that was measured to give."""
    words = []
    if found.snr_db is not None:
        gives = [decibels(found.snr_db)]
        if found.agreement is not None:
            gives.append(
                f"an agreement of {share(found.agreement)} on {found.count:,} of your inputs"
            )
        words.append(f"That gives {' and '.join(gives)}, in {size(found.size or 0)}.")
    if found.is_enough is False:
        words.append("It is not enough, and more would give up most of what the file saves.")
    if found.needs_names:
        words.append(
            "First name the float model's nodes:"
            " for node in model.graph.node: node.name = node.name or node.output[0]"
        )
    return " ".join(words)


def cost(change: Change) -> str:
    count, said = change.added_nodes, []
    if count:
        said.append(
            f"That is {counted(abs(count), 'ONNX node')} {'more' if count > 0 else 'fewer'}."
        )
    if change.slowdown and change.slowdown >= _NOTABLE_SLOWDOWN:
        times = f"{change.slowdown:,.0f} times as long as PyTorch's op"
        said.append(f"On {change.timed_on:,} elements, it takes about {times}.")
    return " ".join(said)


def refusals(attempt: Attempt) -> list[str]:
    """Each means that was tried, and why it was not kept."""
    tried = [
        sentence(f"Tried: {means}" + (why and f". Refused: {shortened(why, _LONGEST_REASON)}"))
        for means in attempt.tried
        for why in [attempt.refused.get(means, "")]
    ]
    return tried or ["opcheck has no remedy for this fault. Its finding says what to change."]


def nodes_of(change: Change, run: Run) -> list[str]:
    """In the written file. A node that was replaced is gone, and others stand at its line."""
    names, place = set(change.nodes), (change.module, change.location)
    known = {node.name: (node.module, node.location) for node in run.graph}
    kept = [str(r.node) for r in run.nodes if names & {r.node, *r.onnx_nodes}]
    mended = [str(r.node) for r in run.nodes if r.mended and known.get(str(r.node)) == place]
    return kept or mended or list(change.nodes)


def why_it_passes(result: Result, run: Run) -> str:
    """A narrow layer passes without being exact."""
    if run.precision is None:
        return f"On its own, this node matches {'its reference' if run.file else 'PyTorch'}."
    names, kind = {result.node, *result.onnx_nodes}, run.precision.kind
    for layer in run.precision.layers:
        is_its = names & {*layer.onnx_nodes} or (layer.module and layer.module == result.module)
        if is_its and layer.snr_db != "inf":
            alone = decibels(layer.snr_db)
            return f"This layer is lossy: with it alone in {kind}, the output has {alone}."
    return f"This node differs from its reference by no more than {kind} explains."


def price(mending: Mending) -> list[str]:
    """Run time and size, before and after."""
    lines = []
    if mending.seconds_after is not None:
        before = mending.seconds_before
        was = "" if before is None else f", against {milliseconds(before)} before"
        lines.append(f"One run takes {milliseconds(mending.seconds_after)}{was}.")
    if mending.bytes_after is not None:
        old = mending.bytes_before
        was = "" if old is None else f", against {size(old)} before"
        lines.append(f"The file has {size(mending.bytes_after)}{was}.")
    return lines


def fate(mending: Mending, run: Run) -> str:
    limit = "The search ended at its time limit. " if mending.timed_out else ""
    if not mending.written:
        return f"{limit}{run.file or 'The file'} was not written."
    how = "" if mending.changes else ", with no change"
    if run.status:
        how = ", which is still wrong" if run.status == 1 else ", which is not proven to be right"
    patch = mending.patch and f" The rewrites of the source are in {mending.patch}."
    return f"{limit}Wrote {run.file or 'the file'}{how}.{patch}"


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:,.0f} ms" if seconds >= 0.1 else f"{seconds * 1000:.3g} ms"


def size(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"
