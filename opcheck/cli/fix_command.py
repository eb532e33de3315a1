"""The commands that a check ends with: to mend the file, and to replay the worst inputs."""

import dataclasses
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from opcheck.cli.flags.checking import CheckFlags
from opcheck.report import Report
from opcheck.results import rules
from opcheck.results.records import Run
from opcheck.runtimes.registry import OPENVINO_FX


def with_fix_command(report: Report, arguments: Sequence[str], flags: CheckFlags) -> Report:
    """``arguments`` name the model and its inputs. The flags are repeated as they were given."""
    runtimes = [name for name in flags.runtime or () if name != OPENVINO_FX]
    options = [
        each for each in flags.runtime_option or () if not each.startswith(f"{OPENVINO_FX}:")
    ]
    words = _as_words(dataclasses.replace(flags, runtime=runtimes, runtime_option=options))
    command = shlex.join(["opcheck", "fix", *arguments, "-o", "fixed.onnx", *words])
    runs = (replace(run, fix_command=command) if _may_help(run) else run for run in report.runs)
    return Report(tuple(runs), report.attachments)


def with_replay_command(
    report: Report, words: Sequence[str], log: Path, flags: CheckFlags
) -> Report:
    """``words`` are the command without its inputs. Its log must not replace the first."""

    def completed(run: Run) -> Run:
        if not (run.agreement and run.agreement.reproduction):
            return run
        folder = log.parent / run.agreement.reproduction
        own = [*_as_words(flags), "--inputs", str(folder), "-o", str(log.with_name("replay.sarif"))]
        command = shlex.join(["opcheck", *words, *own, "--no-reproductions"])
        return replace(run, agreement=replace(run.agreement, replay_command=command))

    return Report(tuple(map(completed, report.runs)), report.attachments)


def _may_help(run: Run) -> bool:
    has_weights = all(result.rule_id != rules.NO_WEIGHTS.id for result in run.results)
    rule_ids = {finding.rule_id for result in run.results for finding in result.findings}
    may_help = bool(rule_ids - {rules.TRAINING_MODE.id})
    return may_help and has_weights and run.runtime != OPENVINO_FX


def _as_words(flags: CheckFlags) -> Iterator[str]:
    for name, given in vars(flags).items():
        for value in given if isinstance(given, list) else [given]:
            if value is not None and value is not False:
                yield f"--{name.replace('_', '-')}"
                yield from [] if value is True else [str(value)]
