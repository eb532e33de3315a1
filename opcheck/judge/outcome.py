"""What a comparison gives: a match, a difference, or no answer and the reason."""

import difflib
import re
from dataclasses import dataclass
from typing import Any

from opcheck.judge import limits
from opcheck.results import messages, rules
from opcheck.results.records import Finding, Mismatch


@dataclass(frozen=True)
class Match:
    """The two sides agree, up to rounding."""

    remark: str = ""


@dataclass(frozen=True)
class Differs:
    """The candidate gives another answer, or none."""

    rule: rules.Rule
    symptom: str
    detail: str = ""
    quoted_error: str = ""
    output: int | None = None
    """None if it gave no outputs at all."""
    mismatch: Mismatch | None = None
    slight: bool = False
    """Small enough to be a kernel's imprecision."""

    @property
    def summary(self) -> str:
        return ": ".join(filter(None, [self.symptom, self.detail, self.quoted_error]))

    def is_like(self, other: "Outcome") -> bool:
        """The one meaning of "the same failure", for shrinking, reproducing and mending."""
        if not isinstance(other, Differs) or (self.rule, self.slight) != (other.rule, other.slight):
            return False
        if not (self.quoted_error and other.quoted_error):
            return True
        # Sizes and names change as a failure is cut down.
        ours, theirs = (re.findall("[A-Za-z]{2,}", each.quoted_error) for each in (self, other))
        blocks = difflib.SequenceMatcher(None, ours, theirs).get_matching_blocks()
        shared = sum(block.size for block in blocks)
        return shared >= limits.SAME_ERROR_WORDS * min(len(ours), len(theirs))

    def finding(self, rule: rules.Rule | None = None, /, **fields: Any) -> Finding:
        texts = self.symptom, self.detail, self.quoted_error
        return messages.finding(rule or self.rule, *texts, mismatch=self.mismatch, **fields)


@dataclass(frozen=True)
class Inconclusive:
    """Nothing can be said. The rule is that of the bypass."""

    rule: rules.Rule
    detail: str = ""
    quoted_error: str = ""


Outcome = Match | Differs | Inconclusive
MATCH = Match()
