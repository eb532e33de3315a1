"""What is worth its cost only once something has failed: exact lines, and the sizes that work."""

from opcheck.checks.nodes.examination import NodeExamination
from opcheck.checks.whole_model import WholeModel
from opcheck.fx import source
from opcheck.inputs.cases import Cases
from opcheck.locate.failure import Failure, changed
from opcheck.locate.fx.bisect import MOST_SUSPECTS
from opcheck.locate.fx.exact_lines import recapture
from opcheck.locate.size_search import is_of_size
from opcheck.models.model import TIMES_NODE_TIMEOUT
from opcheck.models.subject import Subject
from opcheck.runtimes.registry import OPENVINO_FX


def explain(
    subject: Subject, nodes: NodeExamination, model: WholeModel | None, cases: Cases | None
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
    if model and cases:
        model.failures = list(map(_repointed, failures))
        model.find_sizes_that_work(cases, again.guards)


def _repointed(failure: Failure) -> Failure:
    if not failure.suspects:
        return failure
    lines = filter(None, dict.fromkeys(source.location_of(site.node) for site in failure.suspects))
    return changed(failure, suspect_locations=tuple(lines)[:MOST_SUSPECTS])
