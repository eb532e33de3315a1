"""``[tool.opcheck]`` in pyproject.toml: a project's options and its known failures."""

import dataclasses
from pathlib import Path
from typing import Literal

from opcheck.config.options import Options, matches
from opcheck.config.toml import OptionTable, Table, blaming, read_toml, typed
from opcheck.results.identity import operator_of
from opcheck.results.records import Finding, Result, Run
from opcheck.results.rules import RULES
from opcheck.results.stages import STAGES
from opcheck.support.errors import InputError, unknown


class KnownFailure(Table, frozen=True, kw_only=True):
    """Stands for the fails that match every key that is given."""

    reason: str
    model: str | None = None
    runtime: str | None = None
    op: str | None = None
    module: str | None = None
    sample: str | None = None
    scope: Literal["node", "model"] | None = None
    rule: str | None = None
    stage: str | None = None
    probe: str | None = None

    def concerns(self, run: Run) -> bool:
        return _fits(run.model, self.model) and self.runtime in (None, run.runtime)

    def covers(self, result: Result, finding: Finding) -> bool:
        rule = RULES.get(finding.rule_id)
        return (
            _fits(result.op, self.op)
            and _fits(result.module, self.module)
            and (_fits(result.sample, self.sample) or _fits(operator_of(result), self.sample))
            and self.scope in (None, result.scope)
            and self.rule in (None, finding.rule_id, rule and rule.name)
            and self.stage in (None, finding.stage)
            and self.probe in (None, finding.probe)
        )

    def selection(self) -> str:
        given = ((key, getattr(self, key)) for key in self.__struct_fields__ if key != "reason")
        return ", ".join(f"{key} {value}" for key, value in given if value is not None)

    def require_sound(self) -> None:
        if not self.reason.strip():
            raise InputError("The reason is empty. Say why this failure is accepted.")
        if not self.selection():
            raise InputError("It would hide every failure. Give an op, module, model or rule.")
        names = {rule.name for rule in RULES.values() if rule.level != "none"}
        if self.rule is not None and self.rule not in names | RULES.keys():
            raise unknown("rule", self.rule, names)
        if self.stage not in (None, *STAGES):
            raise unknown("stage", str(self.stage), STAGES)


class Settings(OptionTable, frozen=True, kw_only=True):
    """The table ``[tool.opcheck]``."""

    known_failures: tuple[KnownFailure, ...] = ()

    def options(self, explicit: Options | None = None) -> Options:
        """A caller's own ``Options`` take nothing but the tolerance tables from the file."""
        own = self.over(Options())
        if explicit is None:
            return own
        return dataclasses.replace(
            explicit,
            op_tolerances={**own.op_tolerances, **explicit.op_tolerances},
            module_tolerances={**own.module_tolerances, **explicit.module_tolerances},
        )


def nearest_file(folder: Path | None = None) -> Path | None:
    """The first pyproject.toml in or above the folder, by default the working one."""
    start = folder or Path.cwd()
    files = (each / "pyproject.toml" for each in (start, *start.parents))
    return next((file for file in files if file.is_file()), None)


def nearest(folder: Path | None = None) -> Settings:
    found = nearest_file(folder)
    return read(found, required=False) if found else Settings()


def read(path: Path, *, required: bool = True) -> Settings:
    tools = read_toml(path).get("tool")
    if not isinstance(tools, dict) or "opcheck" not in tools:
        if required:
            raise InputError(f"{path} has no [tool.opcheck] table.")
        return Settings()
    with blaming(f"{path}, [tool.opcheck]"):
        settings = typed(tools["opcheck"], Settings)
        settings.options()
        for number, entry in enumerate(settings.known_failures, 1):
            with blaming(f"known-failures: entry {number}"):
                entry.require_sound()
    return settings


def _fits(name: str | None, pattern: str | None) -> bool:
    # Names of samples and of tests hold brackets, which a glob would misread.
    return pattern is None or (name is not None and matches(name, pattern.replace("[", "[[]")))
