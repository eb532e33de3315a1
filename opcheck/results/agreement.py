"""How often a file gives the reference's answer on the user's own inputs."""

from opcheck.results.base import Number, Record


class ChangedAnswer(Record, frozen=True, kw_only=True):
    """One of the inputs on which the two sides are furthest apart."""

    position: int
    score: float
    name: str = ""
    """Its file, with a line or an index where the file has several."""
    text: str = ""
    expected_answer: str = ""
    actual_answer: str = ""


class Agreement(Record, frozen=True, kw_only=True):
    """One figure over all the inputs."""

    measure: str
    value: float
    low: float
    """With 95% confidence, the value on more inputs like these is no lower."""
    count: int
    worst: tuple[int, ...] = ()
    """Positions in the inputs, worst first. Those whose answer is the same are left out."""
    rows: int = 0
    """What the bound rests on: an input set may be a batch."""
    changed: int | None = None
    """Of those rows, where an answer either changes or does not."""
    kl: Number | None = None
    """Of a language model: the mean over all tokens, in nats."""
    limit: float | None = None
    """The least value that passes with no warning, if the verdict rests on this value."""
    is_unseen: bool = False
    """After ``fix``: whether these are the inputs that its search was not shown."""
    answers: tuple[ChangedAnswer, ...] = ()
    reproduction: str = ""
    """A folder with the worst inputs, relative to the log's."""
    replay_command: str = ""
    sums: dict[str, tuple[float, ...]] = {}
    """Only from a job that had a share of the inputs: what adds up to the figures."""
