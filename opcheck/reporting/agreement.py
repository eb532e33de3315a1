"""In words: how often a file's answer changes on the user's inputs."""

import math

from opcheck.reporting.summary import counted, shortened
from opcheck.results.agreement import Agreement, ChangedAnswer

_LONGEST_TEXT = 48
_FEW = "No answer changes.", "One answer changes."


def share(value: float) -> str:
    """Rounded down, so that 100% means all, and a value under its limit never reads as that."""
    return f"{math.floor(round(value * 1e4, 6)) / 100:g}%"


def figure(agreement: Agreement) -> str:
    """Completes "Agreement:"."""
    inputs = counted(agreement.count, "input")
    inputs += f" ({agreement.rows:,} rows)" if agreement.rows > agreement.count else ""
    inputs += " that the search never saw" if agreement.is_unseen else ""
    return f"{share(agreement.value)} on {inputs}, by {agreement.measure}"


def details(agreement: Agreement) -> str:
    words = []
    if (changed := agreement.changed) is not None:
        words.append(f"{changed:,} answers change." if changed > 1 else _FEW[changed])
    if agreement.kl is not None:
        words.append(f"The mean KL is {float(agreement.kl):.3g}.")
    words.append(f"With 95% confidence it is at least {share(agreement.low)}.")
    if agreement.limit is not None:
        words.append(f"A pass takes {share(agreement.limit)}.")
    return " ".join(words)


def row(answer: ChangedAnswer) -> list[str]:
    """Under ``HEADINGS``."""
    text = f'"{shortened(answer.text, _LONGEST_TEXT)}"' if answer.text else ""
    where = " ".join(filter(None, [str(answer.position), answer.name, text]))
    return [where, f"{answer.score:.4g}", answer.expected_answer, answer.actual_answer]


HEADINGS = ["Worst inputs", "Score", "Reference", "File"]
