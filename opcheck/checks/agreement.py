"""What the user's inputs have shown, as the log's data and as files to replay."""

import hashlib
import io
from collections.abc import Sequence

import torch

from opcheck.checks.record import RunRecord
from opcheck.inputs.data.source import Data
from opcheck.inputs.data.stream import Stream
from opcheck.judge.criteria import tasks
from opcheck.judge.criteria.agreement import Worse
from opcheck.models.comparison import Comparison
from opcheck.results.agreement import Agreement, ChangedAnswer
from opcheck.results.base import number

_MOST_BYTES_SAVED = 64e6
_LONGEST_TEXT = 200


def enter_agreement(record: RunRecord, comparison: Comparison, stream: Stream) -> None:
    criterion = comparison.agreement
    totals = criterion.totals
    if stream.was_stopped:
        record.interrupted = True
        record.caveats.append(f"It was interrupted after {totals.count:,} of your inputs.")
    name, tally, _ = criterion.gravest(totals)
    is_share = Data.of(record.options.inputs).is_share
    if not (tally.rows or is_share):
        return
    worst, bounds = criterion.worst[name], criterion.bounds(name)
    is_asked = criterion.decides or (comparison.traits.lossy and record.options.min_agreement)
    if is_share:  # Whoever adds the shares up may find another measure to be the gravest.
        worst = [each for some in criterion.worst.values() for each in some]
    record.agreement = Agreement(
        measure=name,
        value=tally.value,
        low=min(tally.value, round(tally.low, 6)),
        count=totals.count,
        worst=tuple(each.source.position for each in worst),
        rows=int(tally.rows),
        changed=int(tally.changed) if tally.weight - tally.hits == tally.changed else None,
        kl=number(tally.kl) if name == tasks.TOP_TOKEN else None,
        limit=bounds[1] if bounds and is_asked else None,
        answers=tuple(map(_answer, worst)),
        reproduction=_saved(worst, record) if worst and record.options.reproductions else "",
        sums=totals.sums if is_share else {},
    )


def _answer(worse: Worse) -> ChangedAnswer:
    source, score = worse.source, worse.score
    return ChangedAnswer(
        position=source.position,
        score=round(score.value, 6),
        name=source.name,
        text=source.text[:_LONGEST_TEXT],
        expected_answer=score.expected,
        actual_answer=score.actual,
    )


def _saved(worst: Sequence[Worse], record: RunRecord) -> str:
    """Each with the rest of its batch, on which a dynamic scale depends."""
    files: dict[str, bytes] = {}
    for case in {each.case.sources[0]: each.case for each in worst}.values():
        if sum(map(len, files.values())) < _MOST_BYTES_SAVED:
            leaves = (each.cpu().clone() if torch.is_tensor(each) else each for each in case.inputs)
            torch.save(tuple(leaves), content := io.BytesIO())
            files[f"input-{case.sources[0].position}.pt"] = content.getvalue()
    digest = hashlib.sha256(b"".join([*map(str.encode, files), *files.values()]))
    folder = f"repros/worst-inputs-{digest.hexdigest()[:8]}"
    record.attachments |= {f"{folder}/{name}": content for name, content in files.items()}
    return folder
