"""A transformers model with the inputs and outputs of one of the files that it is shipped as."""

import inspect
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor

from opcheck.models.hub import cached
from opcheck.models.hub.pretrained import Inputs
from opcheck.onnx_graph.file import OnnxFile, declared_shape, name_of
from opcheck.support.errors import InputError

Kind = Literal["whole", "encoder", "first", "later", "every"]
"""What a file computes: a plain call, the encoder, or a decoder's first, later or every call."""

BRANCH, ENCODED, ENCODER_MASK = "use_cache_branch", "encoder_hidden_states", "encoder_mask"
_OF_A_CACHE = re.compile(r"past|present|cache|kv|key|(?<!pixel_)value", re.IGNORECASE)
_ENCODED = re.compile(r"encoder_(last_)?(hidden|outputs)")


class CacheSlot(NamedTuple):
    """One tensor of a cache."""

    is_crossed: bool
    layer: int
    half: str


Role = CacheSlot | str
"""For a decoder, a text is the keyword of a decoder-only model, or one of those above."""


def slots_of(values: Sequence[Any]) -> dict[str, CacheSlot]:
    """By the layers and halves that the names give, or else in order."""
    names = [
        name_of(each)
        for each in values
        if _OF_A_CACHE.search(name_of(each))
        if (shape := declared_shape(each)) is None or len(shape) == 4
    ]
    slots = {}
    for at, name in enumerate(names):
        plain = name.lower().replace("key_values", "")
        numbers = [*map(int, re.findall(r"\d+", plain))]
        half = re.search(r"key|value|(?<![a-z])[kv](?![a-z])", plain)
        is_value = half[0][0] == "v" if half and numbers else at % 2
        layer = numbers[0] if half and numbers else at // 2
        slots[name] = CacheSlot(
            bool(re.search("encoder|cross", plain)), layer, ("key", "value")[is_value]
        )
    return slots


def takes_a_cache(model: Any) -> bool:
    return bool({"past_key_values", "cache"} & inspect.signature(model.forward).parameters.keys())


def has_encoder(model: Any) -> bool:
    return "decoder_input_ids" in inspect.signature(model.forward).parameters


def prompt_of(model: Any, args: Any, kwargs: Mapping[str, Any] | None) -> Inputs:
    """A call's arguments, all by name."""
    if isinstance(args, Mapping):
        return dict(args)
    *given, last = [args] if isinstance(args, Tensor) else [*args] or [{}]
    given, more = (given, last) if isinstance(last, Mapping) else ([*given, last], {})
    names = inspect.signature(model.forward).parameters
    return {**dict(zip(names, given, strict=False)), **more, **(kwargs or {})}


@dataclass(frozen=True, eq=False)
class FilePart:
    model: Any
    file: OnnxFile
    kind: Kind
    prompt: Inputs
    """The example, as the model itself takes it."""

    def __getstate__(self) -> dict[str, Any]:
        """A call needs the file's ends, and not its graph."""
        ends = {"inputs": self.inputs, "outputs": self.outputs, "shapes": self.shapes}
        return {**vars(self), **ends, "file": OnnxFile(self.file.path)}

    @property
    def decodes(self) -> bool:
        return self.kind not in ("whole", "encoder")

    @cached_property
    def inputs(self) -> dict[str, Role]:
        """The tokens come first. A mask that the prompt needs is here even if the file lacks it."""
        roles = self._roles(self.file.inputs)
        mask = ENCODER_MASK if self.decodes and has_encoder(self.model) else "attention_mask"
        if (
            mask not in roles.values()
            and not self.prompt.get("attention_mask", torch.ones(1)).all()
        ):
            roles["attention_mask"] = mask
        return dict(sorted(roles.items(), key=lambda pair: pair[1] != "input_ids"))

    @cached_property
    def outputs(self) -> dict[str, Role]:
        """Of a decoder. A merged one gives dummies for the encoder's cache, once it has that."""
        roles = self._roles(self.file.outputs)
        plain = [name for name, role in roles.items() if isinstance(role, str) and role != ENCODED]
        answer = next((name for name in plain if "logits" in name), next(iter(plain), ""))
        has_dummies = self.kind == "later" and BRANCH in self.inputs
        return {
            name: "logits" if name == answer else role
            for name, role in roles.items()
            if name == answer or name not in plain
            if not (has_dummies and isinstance(role, CacheSlot) and role.is_crossed)
        }

    @cached_property
    def can_pad(self) -> bool:
        """GroupQueryAttention knows only each row's length, so its padding is on the right."""
        counts = any(node.op_type == "GroupQueryAttention" for node in self.file.nodes)
        return any("mask" in name for name in self.file.input_names) and not counts

    @cached_property
    def shapes(self) -> dict[str, tuple[int | str, ...]]:
        values = (*self.file.inputs, *self.file.outputs)
        return {name_of(value): declared_shape(value) or () for value in values}

    def feeds(self, prompt: Inputs) -> Inputs:
        """What the file gets when the model generates from this prompt."""
        with torch.no_grad():
            known = self._first_call(prompt) if self.decodes else dict(prompt)
        if (tokens := known.get("input_ids")) is not None:
            mask = known.setdefault("attention_mask", torch.ones_like(tokens))
            new, total = tokens.shape[1], mask.shape[1]
            counted = (mask.long().cumsum(1) - 1).clamp(min=0) if self.decodes else None
            plain = torch.arange(total).expand(len(tokens), -1)
            known.setdefault("position_ids", (plain if counted is None else counted)[:, -new:])
            known.setdefault("token_type_ids", torch.zeros_like(tokens))
            known |= {"cache_position": plain[0, -new:], "num_logits_to_keep": torch.tensor(0)}
        for role in (each for each in self.inputs.values() if "sliding_window" in str(each)):
            known[role] = torch.tensor(self.model.config.get_text_config().sliding_window)
        if lacking := [name for name, role in self.inputs.items() if role not in known]:
            raise InputError(
                f"{self.file.path.name} takes {', '.join(lacking[:4])}, which opcheck cannot make"
                f" for a {type(self.model).__name__}. Compare it with a module that takes them."
            )
        return {name: known[role].contiguous() for name, role in self.inputs.items()}

    def called(self, given: Mapping[Any, Any]) -> dict[Role, Any]:
        """One call of the decoder."""
        model, own, crossed = self.model, _layers(given, False), _layers(given, True)
        if not has_encoder(model):
            takes = inspect.signature(model.forward).parameters
            names = ("input_ids", "attention_mask", "position_ids")
            inputs = {name: given.get(name) for name in names if name in takes}
            logits, cache = cached.stepped(model, cached.as_cache(own), **inputs)
            own = cached.layers_of(cache)
        else:
            if (encoded := given.get(ENCODED)) is None:  # Then only its length is read.
                batch, heads, length, width = crossed[0]["key"].shape
                encoded = crossed[0]["key"].new_zeros(batch, length, heads * width)
            parts = given["input_ids"], encoded, given.get(ENCODER_MASK), own, crossed
            logits, own, crossed = cached.decoded(model, *parts)
        present: dict[Role, Any] = {
            CacheSlot(is_crossed, at, half): value
            for is_crossed, layers in ((False, own), (True, crossed))
            for at, layer in enumerate(layers)
            for half, value in layer.items()
        }
        return {"logits": logits, ENCODED: given.get(ENCODED), **present}

    def _first_call(self, prompt: Inputs) -> dict[Any, Any]:
        """The inputs of this file's first call, by their roles."""
        model, known = self.model, dict[Any, Any](prompt)
        if has_encoder(model):
            own = {k: v for k, v in prompt.items() if torch.is_tensor(v) and "decoder_" not in k}
            encoded = model.get_encoder()(**own)[0]
            known = {"input_ids": prompt["decoder_input_ids"], ENCODED: encoded}
            if ENCODER_MASK in self.inputs.values():
                every = torch.ones(encoded.shape[:2], dtype=torch.int64)
                known[ENCODER_MASK] = prompt.get("attention_mask", every)
        known[BRANCH], tokens = torch.tensor([self.kind == "later"]), known["input_ids"]
        if self.kind != "later":
            start = {**known, "input_ids": tokens[:, :1], "attention_mask": None}
            takes_cache = any(isinstance(role, CacheSlot) for role in self.inputs.values())
            after = self.called({**start, "position_ids": None}) if takes_cache else {}
            for slot in (role for role in after if isinstance(role, CacheSlot)):
                known[slot] = after[slot] * 0 if slot.is_crossed else after[slot][:, :, :0]
            return known
        mask = known.setdefault("attention_mask", torch.ones_like(tokens))
        if "position_ids" in self.inputs.values():
            known.setdefault("position_ids", (mask.long().cumsum(1) - 1).clamp(min=0))
        known |= self.called(known)
        known["input_ids"] = known["logits"][:, -1:].argmax(-1)
        known["attention_mask"] = torch.cat([mask, mask.new_ones(len(mask), 1)], 1)
        return {
            role: v for role, v in known.items() if role not in ("position_ids", "token_type_ids")
        }

    def _roles(self, values: Sequence[Any]) -> dict[str, Role]:
        names = [name_of(each) for each in values]
        if not self.decodes:
            return dict(zip(names, names, strict=True))
        other = {"decoder_input_ids": "input_ids", "encoder_attention_mask": ENCODER_MASK}
        other["decoder_attention_mask"] = "attention_mask"
        other |= {"attention_mask": ENCODER_MASK} if has_encoder(self.model) else {}
        other |= {name: ENCODED for name in names if _ENCODED.search(name)}
        return {name: other.get(name, name) for name in names} | slots_of(values)


class AsFile(torch.nn.Module):
    """It has the model's own submodules, so that results name them as the user does."""

    def __init__(self, part: FilePart) -> None:
        super().__init__()
        model = part.model
        for name in ("_modules", "_parameters", "_buffers", "config"):
            vars(self)[name] = getattr(model, name)
        self.part, self.training = part, model.training

    def train(self, mode: bool = True) -> Self:
        self.part.model.train(mode)
        return super().train(mode)

    def forward(self, **feeds: Tensor) -> Any:
        part = self.part
        if not part.decodes:
            return (part.model.get_encoder() if part.kind == "encoder" else part.model)(**feeds)
        given = {part.inputs[name]: value for name, value in feeds.items()}
        if part.kind == "first":
            given = {role: value for role, value in given.items() if isinstance(role, str)}
        found = part.called(given)
        outputs = {name: found.get(role) for name, role in part.outputs.items()}
        for name in (name for name, role in part.outputs.items() if role == "logits"):
            shape, logits = part.shapes[name], found["logits"]
            is_last = shape[1:2] == (1,)
            outputs[name] = (
                logits[:, -1] if len(shape) == 2 else logits[:, -1:] if is_last else logits
            )
        return {name: value for name, value in outputs.items() if value is not None}


def _layers(given: Mapping[Role, Tensor], is_crossed: bool) -> list[cached.Layer]:
    layers: dict[int, cached.Layer] = {}
    for role, value in given.items():
        if isinstance(role, CacheSlot) and role.is_crossed == is_crossed:
            layers.setdefault(role.layer, {})[role.half] = value
    return [layers[at] for at in sorted(layers)]
