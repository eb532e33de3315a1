"""What the probes of one graph's nodes share: the runner, and the place for what they see."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from opcheck.checks.nodes.blame import Blame
from opcheck.checks.nodes.observations import Observed
from opcheck.checks.nodes.runner import NodeRunner
from opcheck.checks.record import RunRecord
from opcheck.config.options import Tolerance
from opcheck.fx import source
from opcheck.fx.graph import Site
from opcheck.fx.program import Program
from opcheck.inputs.materialized import Materializer
from opcheck.judge.node import NodeCase
from opcheck.judge.outcome import Differs, Outcome
from opcheck.locate.failure import changed
from opcheck.results import rules
from opcheck.results.rules import RULES
from opcheck.support.errors import InputError, UnsupportedTorchError


class NodeExamination:
    """The nodes of one program, while they are being checked."""

    def __init__(
        self,
        program: Program,
        runner: NodeRunner,
        record: RunRecord,
        only: Sequence[Site] | None = None,
    ) -> None:
        self.program = program
        self.runner = runner
        self.options = options = runner.options
        self.materializer = Materializer(options.seed, options.domains)
        self.observed = {site: Observed() for site in (program.sites if only is None else only)}
        self._record = record
        self._blame = Blame(runner)

    def enter(
        self,
        sites: Sequence[Site],
        probe: str,
        outcome: Outcome,
        case: NodeCase | None = None,
        trigger: str = "",
        made_up: bool = False,
        is_ordinary: bool = False,
    ) -> None:
        """``is_ordinary`` says that ordinary inputs of the whole model lead to these values."""
        for site in sites:
            if isinstance(outcome, Differs):
                failure = self._blame.failure(site.call, outcome, case, probe, trigger)
                if is_ordinary:
                    failure = changed(failure, level=RULES[failure.finding.rule_id].level)
                self.observed[site].add(probe, replace(failure, suspects=(site,), made_up=made_up))
            else:
                self.observed[site].add(probe, outcome)

    @contextlib.contextmanager
    def guard(self, sites: Sequence[Site]) -> Iterator[None]:
        """opcheck's own error costs these nodes their check, and no others."""
        try:
            yield
        except (InputError, UnsupportedTorchError):
            raise
        except Exception as error:
            bypass = self._record.own_error(f"checking {sites[0].call.op}", error)
            for site in sites:
                self.observed[site].bypass = bypass

    def find_untranslatable(self) -> None:
        """This needs no inputs, so it holds for every node, whichever probes reach it."""
        for site in self.observed:
            if isinstance(difference := self.runner.lowered(site.call), Differs):
                self.enter([site], "example", difference)

    def has_own_noise(self, site: Site) -> bool:
        """Whether a random node's ONNX uses the shared noise otherwise than PyTorch does."""
        bypass = self.observed[site].bypass
        return bypass is not None and bypass.rule is rules.RANDOM

    def tolerance_at(self, site: Site) -> Tolerance | None:
        module = source.module_of(site.node) if self.options.module_tolerances else ""
        return self.options.tolerance_for(site.call.op, module)
