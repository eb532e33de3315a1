"""Runs as one HTML page that needs no other file and no network."""

import base64
import hashlib
import html
from collections.abc import Mapping, Sequence
from importlib import resources

import jinja2

from opcheck.reporting import agreement, grids, headlines, outcomes, steps, summary
from opcheck.reporting.ansi import encodable
from opcheck.reporting.page import answer, cards, evidence, explorer, tradeoff
from opcheck.reporting.picture.labels import file_and_line
from opcheck.results import messages
from opcheck.results.records import Run
from opcheck.results.redaction import REDACTED
from opcheck.results.stages import STAGES
from opcheck.support.paths import short_path
from opcheck.version import __version__

_STYLES = ("base.css", "report.css", "explorer.css")
_SCRIPTS = ("elements.js", "details.js", "viewport.js", "graph.js", "table.js", "main.js")
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("opcheck.reporting.page"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
_TEMPLATES.globals.update(
    STAGES=STAGES,
    agreements=agreement,
    answers=answer,
    stepping=steps,
    file_and_line=file_and_line,
    headlines=headlines,
    outcomes=outcomes,
    evidence=evidence,
    summary=summary,
    messages=messages,
    short_path=short_path,
    tradeoff=tradeoff,
)


def page(runs: Sequence[Run], attachments: Mapping[str, bytes]) -> str:
    found = cards.cards_of(runs, attachments)
    script = _static(_SCRIPTS)
    text = _TEMPLATES.get_template("page.html.jinja").render(
        runs=runs,
        answer=answer.answer_of(runs, found),
        cards=found,
        sweep=grids.sweep_grid(runs),
        comparisons=grids.runtime_grids(runs),
        explorer=explorer.data_of(runs, found),
        redacted=any(run.options.get(REDACTED) for run in runs),
        version=__version__,
        style=_static(_STYLES),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return encodable(text)


def for_notebook(runs: Sequence[Run], attachments: Mapping[str, bytes]) -> str:
    """In a frame, so that the page's styles and script and the notebook's never meet."""
    return (
        '<iframe title="opcheck report" sandbox="allow-scripts allow-downloads"'
        ' allow="clipboard-write"'
        ' style="width: 100%; height: 44rem; border: 1px solid #8884; border-radius: 8px"'
        f' srcdoc="{html.escape(page(runs, attachments))}"></iframe>'
    )


def _static(names: Sequence[str]) -> str:
    folder = resources.files("opcheck.reporting.page") / "static"
    return "\n".join((folder / name).read_text(encoding="utf-8") for name in names)
