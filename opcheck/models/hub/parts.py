"""The files that a transformers model is shipped as, each with the settings of its export."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from opcheck.exporter.private import pytree
from opcheck.models.hub import cached
from opcheck.models.hub.pretrained import Inputs, Pretrained
from opcheck.support.errors import InputError, root_cause

_NO_CACHE = "It was exported without a cache, since its state is more than keys and values."
_PAST = 3
_LENGTHS = {
    "pixel_values": ("", "num_channels", "height", "width"),
    "pixel_mask": ("", "height", "width"),
    "input_values": ("", "num_samples"),
    "input_features": ("", "num_frames", "num_frames"),
    "decoder_input_ids": ("", "decoder_sequence_length"),
}


@dataclass(frozen=True)
class Part:
    """One file."""

    name: str
    """Of the file, as optimum names it, without ``.onnx``."""
    module: torch.nn.Module
    settings: dict[str, Any]
    """For ``torch.onnx.export``, with the example in ``kwargs``."""
    inputs_from: Callable[[Inputs], Inputs]
    """From the whole model's inputs to this part's."""
    caveat: str = ""

    def own_inputs(self, inputs: Inputs) -> Inputs:
        if not isinstance(inputs, dict):
            raise InputError("each input set of an hf: model is a dict of its keyword arguments")
        try:
            return self.inputs_from({k: v for k, v in inputs.items() if not k.startswith("label")})
        except Exception as error:
            raise InputError(
                f"An input set does not fit {self.name}: {root_cause(error)}"
            ) from error


def parts_of(pretrained: Pretrained) -> list[Part]:
    try:
        with torch.no_grad():
            return _parts(pretrained)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"hf:{pretrained.name} does not run on the inputs that opcheck makes for it:"
            f" {root_cause(error)} Give it inputs in a function of your own."
        ) from error


def _parts(pretrained: Pretrained) -> list[Part]:
    model, example = pretrained.model, pretrained.example()
    generates = model.can_generate() and pretrained.takes("use_cache")
    if generates and pretrained.medium and not pretrained.has_decoder:
        raise InputError(
            f"hf:{pretrained.name} reads pictures or sound inside its prompt, and opcheck cannot"
            " make such inputs. Give them in a function of your own."
        )
    if generates and cached.holds_keys_and_values(cached.stepped(model, None, **example)[1]):
        return _three_parts(pretrained) if pretrained.has_decoder else [_generator(pretrained)]
    settings = _settings(model, example, _axes(pretrained))
    return [Part("model", model, settings, dict, _NO_CACHE * generates)]


def _generator(pretrained: Pretrained) -> Part:
    model, example = pretrained.model, pretrained.example()
    prompt = {name: example[name][:, :_PAST] for name in ("input_ids", "attention_mask")}
    past = cached.layers_of(cached.stepped(model, cached.as_cache([]), **prompt)[1])

    def step(inputs: Inputs, past: list[cached.Layer]) -> Inputs:
        mask = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"]))
        seen = past[0]["key"].shape[2]
        tokens, positions = inputs["input_ids"], (mask.cumsum(1) - 1).clamp(min=0)
        made = {"input_ids": tokens[:, seen:].clone(), "attention_mask": mask}
        made["past_key_values"] = past
        if pretrained.takes("position_ids"):
            made["position_ids"] = positions[:, seen:].clone()
        return made

    def first_step(inputs: Inputs) -> Inputs:
        def emptied(value: torch.Tensor) -> torch.Tensor:
            return value.new_zeros(len(inputs["input_ids"]), value.shape[1], 0, value.shape[3])

        return step(inputs, pytree.tree_map(emptied, past))

    axes = {
        "attention_mask": {1: "total_sequence_length"},
        "past_key_values": {2: "past_sequence_length"},
        **{name: {1: "sequence_length"} for name in ("input_ids", "position_ids")},
    }
    module = cached.Generator(model).eval()
    return Part("model", module, _settings(module, step(example, past), axes), first_step)


def _three_parts(pretrained: Pretrained) -> list[Part]:
    model, example = pretrained.model, pretrained.example()
    encoder, first = model.get_encoder(), cached.FirstDecoder(model).eval()

    def for_encoder(inputs: Inputs) -> Inputs:
        return {name: value for name, value in inputs.items() if not name.startswith("decoder_")}

    def mask_of(inputs: Inputs) -> Inputs:
        mask = inputs.get("attention_mask")
        return {} if mask is None else {"encoder_attention_mask": mask}

    @torch.no_grad()
    def for_first(inputs: Inputs) -> Inputs:
        encoded = encoder(**for_encoder(inputs)).last_hidden_state.contiguous()
        tokens = inputs["decoder_input_ids"]
        return {"input_ids": tokens, "encoder_hidden_states": encoded, **mask_of(inputs)}

    @torch.no_grad()
    def for_later(inputs: Inputs) -> Inputs:
        before, after = inputs["decoder_input_ids"].tensor_split([-2], 1)
        past = first(**for_first({**inputs, "decoder_input_ids": before}))["present"]
        past = pytree.tree_map(torch.Tensor.contiguous, past)
        return {"input_ids": after.clone(), "past_key_values": past, **mask_of(inputs)}

    axes, opening = _axes(pretrained), for_first(example)
    grows = any(axes[name] for name in for_encoder(example))
    encoded = "encoder_sequence_length" if grows else None
    decoder_axes = {
        "input_ids": {1: "decoder_sequence_length"},
        "encoder_hidden_states": {1: encoded},
        "encoder_attention_mask": {1: encoded if "input_ids" in example else "input_length"},
        "decoder": {2: "past_decoder_sequence_length"},
        "encoder": {2: encoded},
    }
    later = cached.LaterDecoder(model, opening["encoder_hidden_states"].shape[2]).eval()
    return [
        Part(name, module, _settings(module, inputs_from(example), own_axes), inputs_from)
        for name, module, inputs_from, own_axes in (
            ("encoder_model", encoder, for_encoder, axes),
            ("decoder_model", first, for_first, decoder_axes),
            ("decoder_with_past_model", later, for_later, decoder_axes),
        )
    ]


def _axes(pretrained: Pretrained) -> dict[str, dict[int, str]]:
    """A size is dynamic where the model's own preprocessing lets it vary."""
    one, other = pretrained.example(), pretrained.example(first=1)
    axes: dict[str, dict[int, str]] = {}
    for name, value in one.items():
        if "input_ids" in one and name not in _LENGTHS:
            axes[name] = {1: "sequence_length"}
            continue
        varied = [at for at in range(1, value.ndim) if value.size(at) != other[name].size(at)]
        if varied and "pixel" in name:
            # One side may be held to a size, and which one depends on the picture.
            varied = [value.ndim - 2, value.ndim - 1]
        names = _LENGTHS.get(name, _LENGTHS["input_values"])
        axes[name] = {axis: names[min(axis, len(names) - 1)] for axis in varied}
    return axes


def _settings(module: torch.nn.Module, inputs: Inputs, axes: dict[str, Any]) -> dict[str, Any]:
    """``axes`` names the dynamic sizes but the batch, by any part of an input's name."""

    def dynamic(path: Any, value: Any) -> dict[int, str]:
        named: dict[int, str] = next((axes[key] for key in _keys(path) if key in axes), {})
        return {0: "batch_size", **{axis: name for axis, name in named.items() if name}}

    def names(tree: Any) -> list[str]:
        leaves = pytree.tree_flatten_with_path(tree)[0]
        return [".".join(_keys(path)) for path, leaf in leaves if torch.is_tensor(leaf)]

    order = inspect.signature(module.forward).parameters
    inputs = {name: inputs[name] for name in order if name in inputs}
    return {
        "kwargs": inputs,
        "dynamic_shapes": pytree.tree_map_with_path(dynamic, inputs),
        "input_names": names(inputs),
        "output_names": names(module(**inputs)),
    }


def _keys(path: Any) -> list[str]:
    return [str(getattr(key, "key", getattr(key, "idx", key))) for key in path]
