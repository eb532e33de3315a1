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
