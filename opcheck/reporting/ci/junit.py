"""Runs as JUnit XML: a test case for each model and runtime, or for each operator of a sweep."""

import re
from collections.abc import Iterator, Sequence
from xml.etree import ElementTree

from msgspec.structs import replace

from opcheck.reporting import headlines, terminal
from opcheck.results.identity import operator_of
from opcheck.results.records import Result, Run

_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def encode(runs: Sequence[Run]) -> bytes:
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name="opcheck")
    for run in runs:
        suite.extend(_sweep_cases(run) if run.sweep else [_case(run.runtime, run)])
    tags = {"failures": "failure", "errors": "error", "skipped": "skipped"}
    counts = {key: str(len(suite.findall(f"*/{tag}"))) for key, tag in tags.items()}
    suite.attrib.update(counts, tests=str(len(suite)))
    ElementTree.indent(root)
    text = ElementTree.tostring(root, encoding="unicode")
    return f'<?xml version="1.0" encoding="utf-8"?>\n{_NOT_IN_XML.sub(" ", text)}\n'.encode()


def _case(group: str, run: Run, *, may_skip: bool = False) -> ElementTree.Element:
    case = ElementTree.Element("testcase", classname=f"opcheck.{group}", name=run.model)
    if status := run.status:
        skipped = may_skip and status == 4 and not run.unfinished
        tag = "failure" if status == 1 else "skipped" if skipped else "error"
        problem = ElementTree.SubElement(case, tag, message=headlines.conclusion(run))
        problem.text = terminal.plain_summary([run])
    return case


def _sweep_cases(run: Run) -> Iterator[ElementTree.Element]:
    by_operator: dict[str, list[Result]] = {}
    for result in run.results:
        by_operator.setdefault(operator_of(result), []).append(result)
    group = f"{run.runtime}.{run.model}"
    bare = Run(model=run.model, runtime=run.runtime, options=run.options)
    for name, results in by_operator.items():
        yield _case(group, replace(bare, model=name, results=tuple(results)), may_skip=True)
    if run.errors:
        yield _case(group, replace(bare, errors=run.errors))
