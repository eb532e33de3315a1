"""The runs of a transformers model's decoder. Each begins with a prompt, as in ``generate``."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from opcheck.config.options import Options
from opcheck.inputs.clues import Clues
from opcheck.inputs.courses import PADDED, Courses
from opcheck.inputs.state import Ends
from opcheck.isolation.forking import isolated
from opcheck.judge import limits
from opcheck.judge.case import Case, Inputs
from opcheck.models.hub.as_file import AsFile, CacheSlot, FilePart, Role, has_encoder, prompt_of
from opcheck.models.hub.loading import tokenizer_of
from opcheck.models.loop import Course, Loop, drawn_like
from opcheck.models.module_reference import ModuleReference
from opcheck.support.errors import InputError, root_cause

_ANY_SIZE = range(2**62)


class PartReference(ModuleReference):
    """The user's input sets are prompts, or the file's own inputs by name."""

    model: AsFile

    @classmethod
    def of(cls, part: FilePart, options: Options) -> "PartReference":
        return cls.for_a_file(AsFile(part), (), feeds_of(part, part.prompt), options)

    def leaves_of(self, input_set: Any) -> list[Any]:
        part = self.model.part
        if not (isinstance(input_set, Mapping) and input_set.keys() == part.inputs.keys()):
            input_set = feeds_of(part, _started(part, prompt_of(part.model, input_set, None)))
        return super().leaves_of(input_set)


def feeds_of(part: FilePart, prompt: dict[str, Any]) -> dict[str, Any]:
    """In a process of its own, since a long prompt may change a model's table of positions."""
    try:
        return isolated(lambda: part.feeds(prompt)) if part.decodes else part.feeds(prompt)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"The model itself raises on the prompt: {root_cause(error)}") from error


def _started(part: FilePart, prompt: dict[str, Any]) -> dict[str, Any]:
    if has_encoder(part.model) and prompt:
        start = part.prompt["decoder_input_ids"][:1, :1]
        return {"decoder_input_ids": start.repeat(len(next(iter(prompt.values()))), 1), **prompt}
    return prompt


class Generation(Courses):
    """``own`` holds what the files before this one gave for the example."""

    def __init__(
        self,
        clues: Clues,
        example: Case,
        ends: Ends,
        options: Options,
        part: FilePart,
        own: Mapping[Role, Tensor],
        tokenizer: Any = None,
    ) -> None:
        super().__init__(clues, example, ends, options)
        self._part, self._own, self._given_tokenizer = part, own, tokenizer
        self._roles = list(part.inputs.values())
        self._tokens = "decoder_input_ids" if has_encoder(part.model) else "input_ids"

    @cached_property
    def loop(self) -> Loop:
        part, roles, example = self._part, self._roles, self._example.inputs
        given = [part.outputs[name] for name in self._reference.output_names]
        fed = [r for r in given if isinstance(r, CacheSlot) and r in roles and part.kind != "first"]
        fed = [] if self._options.state == {} else fed
        links = {given.index(role): roles.index(role) for role in fed}
        dynamic = {
            (at, axis): _ANY_SIZE
            for at, name in enumerate(part.inputs)
            for axis, size in enumerate(part.shapes.get(name) or [""] * example[at].ndim)
            if isinstance(size, str)
        }

        def places(*wanted: str) -> tuple[int, ...]:
            return tuple(at for at, role in enumerate(roles) if role in wanted)

        past = next(((roles.index(role), 2) for role in fed if not role.is_crossed), None)
        masks, positions = places("attention_mask"), places("position_ids", "cache_position")
        logits = given.index("logits") if part.model.can_generate() else None
        return Loop(example, dynamic, links, False, 0, 1, past, masks, positions, logits)

    def __iter__(self) -> Iterator[Course]:
        part, options, tokens = self._part, self._options, self._part.prompt[self._tokens]
        start, count = int(part.kind == "later"), options.steps if self.loop.links else 1
        own = {self._roles.index(role): v for role, v in self._own.items() if role in self._roles}
        how = start, options.seed, self._clues.is_lossy
        plain = Course(self.loop, self._example.inputs, max(count, start + 1), "", *how)
        yield replace(plain, own=own)
        if "shapes" not in options.probes:
            return
        few = replace(plain, count=min(plain.count, limits.FEW_STEPS))
        if part.can_pad and "input_ids" in part.prompt:
            trigger = "in a padded batch" if has_encoder(part.model) else PADDED
            yield replace(few, first=self._inputs(self._padded_prompt()), trigger=trigger)
        elif "input_ids" in part.prompt:
            why = (
                "reads only the mask's lengths"
                if "attention_mask" in part.shapes
                else "has no mask"
            )
            self.caveats.append(f"The file {why}, so it cannot take a batch padded on the left.")

        def opened(length: int) -> Inputs:
            generator = torch.Generator().manual_seed(length)
            is_one = (0, 0) in self.loop.dynamic
            prompt = {name: each[:1] if is_one else each for name, each in part.prompt.items()}
            shape = [len(prompt[self._tokens]), length]
            top = torch.tensor([0, part.model.config.get_text_config(decoder=True).vocab_size - 1])
            prompt[self._tokens] = drawn_like(top, shape, generator, False).to(tokens.dtype)
            kept = prompt if has_encoder(part.model) else ["input_ids"]
            return self._inputs({name: prompt[name] for name in kept})

        length = tokens.shape[1]
        if part.kind == "later" or self.loop.allows(length + 1):
            other = 1 if length > 1 else limits.FEW_STEPS
            trigger, count = f"after a first call of length {other}", min(few.count, start + 2)
            yield replace(few, first=opened(other), trigger=trigger, count=count)
            yield from self._after_long_starts(plain, length, length + plain.count - 1, opened)
        else:
            yield from self._past_spans(plain)

    def texts(self, row: int, *parts: Sequence[int]) -> tuple[str, ...]:
        before, *after = parts
        if self._part.kind == "later":
            before = [*self._part.prompt[self._tokens][row].tolist(), *before]
        with contextlib.suppress(Exception):  # Most tiny models have no tokenizer.
            decode = self._tokenizer().decode
            return decode(before[-limits.SHOWN_TOKENS * 2 :], True), *map(decode, after)
        return ()

    def _tokenizer(self) -> Any:
        name = self._part.model.name_or_path
        source = {"local_files_only": True, "trust_remote_code": False}
        return self._given_tokenizer or (name and tokenizer_of(name, source))

    def _inputs(self, prompt: dict[str, Any]) -> Inputs:
        """None of them, if the model rejects the prompt."""
        with contextlib.suppress(InputError):
            return list(feeds_of(self._part, prompt).values())
        return []

    def _padded_prompt(self) -> dict[str, Any]:
        """The encoder's text is padded on the right."""
        prompt = self._part.prompt
        rows = [0, 0] if (0, 0) in self.loop.dynamic else slice(None)
        prompt = {name: each[rows] for name, each in prompt.items() if name != "position_ids"}
        mask, count = torch.ones_like(prompt["input_ids"]), prompt["input_ids"].shape[1] // 3
        mask[-1, : count or mask.shape[1] - 1] = 0
        return {**prompt, "attention_mask": mask.flip(1) if has_encoder(self._part.model) else mask}
