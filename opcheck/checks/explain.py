"""What is worth its cost only once something has failed: exact lines, and the sizes that work."""

import time

from opcheck.checks.cases import Cases
from opcheck.checks.model.sizes import SizeSearch, is_of_size
from opcheck.checks.model.whole_model import WholeModel
from opcheck.checks.nodes.examination import Examination
from opcheck.checks.oracle import Oracle
from opcheck.fx import source
from opcheck.inputs.shapes import DynamicAxes
from opcheck.locate.failure import Failure, changed
from opcheck.locate.fx.bisect import MOST_SUSPECTS
from opcheck.locate.fx.exact_lines import recapture
from opcheck.models.candidates import TIMES_NODE_TIMEOUT
from opcheck.models.subject import Subject
from opcheck.runtimes.registry import OPENVINO_FX


def explain(
    subject: Subject,
    nodes: Examination,
    model: WholeModel | None,
    axes: DynamicAxes,
    oracle: Oracle | None,
) -> None:
    """Sharpens the stacks of the nodes at fault, and rewrites the whole model's failures."""
    failures, options = model.failures if model else [], nodes.options
    sites = [site for site, seen in nodes.observed.items() if seen.failures]
    sites += [site for failure in failures for site in failure.suspects]
    of_size = next(filter(is_of_size, failures), None)
    if not (sites or of_size):
        return
    for_onnx = options.runtime != OPENVINO_FX
    decompose = for_onnx and of_size is not None and of_size.finding.stage == "decomposition"
    seconds = options.timeout * TIMES_NODE_TIMEOUT
    again = recapture(subject, seconds, for_onnx=for_onnx, decompose=decompose)
    again.sharpen(sites)
    if model is None or oracle is None:
        return
    maker = Cases(oracle, nodes.program, axes, options)
    deadline = time.monotonic() + options.timeout
    search = SizeSearch(maker, axes, model.outcome, again.guards, deadline)
    explained: list[Failure] = []
    for failure in failures:
        exact = _repointed(failure)
        explained += search.explained(exact) if failure is of_size else [exact]
    model.failures = explained


def _repointed(failure: Failure) -> Failure:
    if not failure.suspects:
        return failure
    lines = filter(None, dict.fromkeys(source.location_of(site.node) for site in failure.suspects))
    return changed(failure, suspect_locations=tuple(lines)[:MOST_SUSPECTS])
