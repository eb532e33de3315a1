"""A generator as modules of tensors alone, whose inputs and outputs have optimum's names."""

import inspect
from typing import Any

import torch
from torch import Tensor

Layer = dict[str, Any]
"""``key`` and ``value``, or those under ``decoder`` and ``encoder``."""


class Generator(torch.nn.Module):
    """A causal model's step. The first one has a past of length 0."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        past_key_values: list[Layer],
        position_ids: Tensor | None = None,
    ) -> dict[str, Any]:
        # transformers would pad or cut any other mask, and no file does that.
        past = past_key_values[0]["key"].shape[2]
        torch._check(attention_mask.shape[1] == past + input_ids.shape[1])
        inputs = {"attention_mask": attention_mask, "position_ids": position_ids}
        logits, cache = stepped(
            self.model, as_cache(past_key_values), input_ids=input_ids, **inputs
        )
        return {"logits": logits, "present": layers_of(cache)}


class FirstDecoder(torch.nn.Module):
    """The first step after an encoder, which also gives the cache of the encoder's output."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(
        self,
        input_ids: Tensor,
        encoder_hidden_states: Tensor,
        encoder_attention_mask: Tensor | None = None,
    ) -> dict[str, Any]:
        parts = input_ids, encoder_hidden_states, encoder_attention_mask
        logits, own, crossed = decoded(self.model, *parts, [], [])
        present = [{"decoder": a, "encoder": b} for a, b in zip(own, crossed, strict=True)]
        return {"logits": logits, "present": present}


class LaterDecoder(torch.nn.Module):
    """Each further step. It knows the encoder's output only by its cache."""

    def __init__(self, model: Any, width: int) -> None:
        super().__init__()
        self.model, self.width = model, width

    def forward(
        self,
        input_ids: Tensor,
        past_key_values: list[Layer],
        encoder_attention_mask: Tensor | None = None,
    ) -> dict[str, Any]:
        own, crossed = ([layer[part] for layer in past_key_values] for part in _PARTS)
        batch, _, length, _ = crossed[0]["key"].shape
        unread = crossed[0]["key"].new_zeros(batch, length, self.width)
        logits, own, _ = decoded(
            self.model, input_ids, unread, encoder_attention_mask, own, crossed
        )
        return {"logits": logits, "present": [{"decoder": layer} for layer in own]}


_PARTS = ("decoder", "encoder")


def stepped(model: Any, cache: Any, **inputs: Any) -> tuple[Tensor, Any]:
    """The logits and the cache after one call. An input that is None is left out."""
    # transformers 5 has renamed it.
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    given = {key: value for key, value in {**inputs, name: cache}.items() if value is not None}
    outputs = dict(model(**given, use_cache=True))
    answer: Any = outputs.get("logits", outputs.get("last_hidden_state"))
    return answer, outputs.get("cache", outputs.get("past_key_values"))


def as_cache(layers: list[Layer]) -> Any:
    """One that drops nothing. A model's sliding window is in its mask too."""
    from transformers import DynamicCache

    return DynamicCache([(layer["key"], layer["value"]) for layer in layers])


def layers_of(cache: Any) -> list[Layer]:
    return [{"key": layer.keys, "value": layer.values} for layer in cache.layers]


def holds_keys_and_values(cache: Any) -> bool:
    """And nothing else, such as the state of a recurrence."""
    from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

    layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", ())
    plain = DynamicLayer, DynamicSlidingWindowLayer
    return bool(layers) and all(type(each) in plain and each.is_initialized for each in layers)


def decoded(
    model: Any,
    tokens: Tensor,
    encoded: Tensor,
    mask: Tensor | None,
    own: list[Layer],
    crossed: list[Layer],
) -> tuple[Tensor, list[Layer], list[Layer]]:
    from transformers import EncoderDecoderCache
    from transformers.modeling_outputs import BaseModelOutput

    logits, cache = stepped(
        model,
        EncoderDecoderCache(as_cache(own), as_cache(crossed)),
        decoder_input_ids=tokens,
        encoder_outputs=BaseModelOutput(last_hidden_state=encoded),
        attention_mask=mask,
    )
    return logits, layers_of(cache.self_attention_cache), layers_of(cache.cross_attention_cache)
