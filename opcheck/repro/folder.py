"""The files of a reproduction folder."""

import ast
import contextlib
import hashlib
import re
import sys
import types
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import jinja2

from opcheck.reporting.ci.markdown import fenced
from opcheck.results import messages
from opcheck.results.records import Finding

_OPTIONAL_IMPORTS = {
    "copy": "import copy",
    "faulthandler": "import faulthandler",
    "math": "import math",
    "operator": "import operator",
    "sys": "import sys",
    "inf": "from math import inf",
    "nan": "from math import nan",
    "HERE": "from pathlib import Path",
}
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("opcheck.repro"),
    undefined=jinja2.StrictUndefined,
    keep_trailing_newline=True,
    trim_blocks=True,
)


def render(
    title: str,
    finding: Finding,
    definitions: str,
    data: Mapping[str, bytes],
    *,
    runner: str,
    tolerance: tuple[float, float],
    versions: Mapping[str, str],
    notes: Sequence[str],
    seconds: float | None,
) -> tuple[str, dict[str, bytes]]:
    """The folder's name, which follows from its content, and its files."""
    body = _TEMPLATES.get_template("repro_body.py.jinja").render(
        definitions=definitions, runner=runner, tolerance=tolerance, seconds=seconds
    )
    # Only opcheck's own words and op names: an error's text could close the docstring.
    what = re.sub(r"[^\w .,-]", "", f"{title} {finding.symptom}")
    script = _script(f"{what}. Exits non-zero while that is so.", body)
    issue = _TEMPLATES.get_template("issue.md.jinja").render(
        title=what,
        stage=finding.stage,
        report=fenced(
            "\n".join([f"{title} {finding.summary}", *messages.details(finding)]), "text"
        ),
        script=fenced(script, "python"),
        data=sorted(data),
        versions=versions,
        notes=notes,
    )
    digest = hashlib.sha256(script.encode())
    for name in sorted(data.keys() - {"model.onnx"}):
        digest.update(data[name])
    slug = re.sub(r"\W+", "-", title.split(",")[0], flags=re.ASCII).strip("-")
    files = {**data, "repro.py": script.encode(), "issue.md": issue.encode()}
    return f"repros/{slug}-{digest.hexdigest()[:8]}", files


@contextlib.contextmanager
def imported(
    definitions: str, data: Mapping[str, bytes], folder: Path
) -> Iterator[types.ModuleType]:
    """A script's definitions as a module. From a file, since onnxscript and torch read source."""
    path = folder / "repro.py"
    script = _script("", definitions, telemetry_off=False)
    for name, content in {**data, path.name: script.encode()}.items():
        (folder / name).write_bytes(content)
    module = sys.modules[f"repro_{folder.name}"] = types.ModuleType(f"repro_{folder.name}")
    module.__file__ = str(path)
    try:
        exec(compile(script, path, "exec"), vars(module))
        yield module
    finally:
        del sys.modules[module.__name__]


def _script(docstring: str, body: str, telemetry_off: bool = True) -> str:
    used = {node.id for node in ast.walk(ast.parse(body)) if isinstance(node, ast.Name)}
    return _TEMPLATES.get_template("repro.py.jinja").render(
        docstring=docstring,
        imports=[line for name, line in _OPTIONAL_IMPORTS.items() if name in used],
        used=used,
        telemetry_off=telemetry_off,
        body=body,
    )
