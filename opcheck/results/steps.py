"""How a model with state did when it was called again and again."""

from opcheck.results.base import Number, Record


class Steps(Record, frozen=True, kw_only=True):
    """Of the first run that went wrong, or else of the plain one."""

    count: int
    first_wrong: int | None = None
    """The first call is 0."""
    trigger: str = ""
    """What sets this run apart from the plain one."""
    state: dict[str, str] = {}
    """For each output that was fed back, its input."""
    errors: tuple[Number, ...] = ()
    """The worst output's relative error in each of the last steps, with each side's own state."""
    grows: bool = False
    """Whether that error was still rising at the end."""
    top_token_agreement: float | None = None
    kl: Number | None = None
    """The mean, in nats, of the file's next token from the reference's."""
    texts: tuple[str, ...] = ()
    """Where the top tokens first part: the text before, the reference's, and the file's."""


def in_words(steps: Steps) -> list[str]:
    """Sentences, the answer first."""
    pairs = [f"{output} -> {given}" for output, given in steps.state.items()]
    fed = ", ".join(pairs[:2]) + (f" and {len(pairs) - 2} more" if pairs[2:] else "")
    run = " ".join(filter(None, [f"{steps.count} step{'s' * (steps.count != 1)}", steps.trigger]))
    answer = (
        "none is wrong"
        if steps.first_wrong is None
        else f"step {steps.first_wrong} is the first wrong one"
    )
    lines = [f"{run}: {answer}.", *[f"State: {fed}."] * bool(fed)]
    if steps.errors:
        worst = max(map(float, steps.errors))
        trend = "keeps growing" if steps.grows else "does not keep growing"
        lines.append(f"The error reaches {worst:.1e}" + f", and {trend}" * (steps.count > 7) + ".")
    if steps.top_token_agreement is not None:
        share, kl = steps.top_token_agreement, float(steps.kl or 0)
        lines.append(f"The top token is the same in {share:.1%} of them, and the KL is {kl:.2g}.")
    if steps.texts:
        before, expected, actual = steps.texts
        lines.append(f"After {before!r}, the model writes {expected!r} and the file {actual!r}.")
    return lines
