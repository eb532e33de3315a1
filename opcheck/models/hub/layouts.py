"""Which files of a folder make up one model, and what each of them computes."""

import re
from pathlib import Path
from typing import Any

import torch

from opcheck.models.hub.as_file import BRANCH, FilePart, Kind, has_encoder, slots_of, takes_a_cache
from opcheck.models.hub.pretrained import Inputs
from opcheck.onnx_graph.file import OnnxFile, declared_shape
from opcheck.support.errors import InputError

# In the order in which they run, each with those that must run before it.
_ENCODERS = ("encoder_model", "encoder")
_FILES = {
    **dict.fromkeys(_ENCODERS, ()),
    "decoder_model": _ENCODERS,
    "decoder_with_past_model": (*_ENCODERS, "decoder_model"),
    "decoder_model_merged": _ENCODERS,
    "prefill": _ENCODERS,
    "decode": (*_ENCODERS, "prefill"),
    "model": (),
}
_NAME = re.compile(rf"({'|'.join(sorted(_FILES, key=len, reverse=True))})(?:[_.-](.+))?")


def files_at(path: Path) -> tuple[list[Path], list[str]]:
    """In the order in which they run, and caveats. A decoder brings those that run before it."""
    folder = path if path.is_dir() else path.parent
    if path.is_dir() and not any(path.glob("*.onnx")):
        folder = path / "onnx"
    found = sorted(folder.glob("*.onnx"))
    named = {(m[1], m[2] or ""): each for each in found if (m := _NAME.fullmatch(each.stem))}
    if not path.is_dir():
        base, precision = next((key for key, each in named.items() if each == path), ("model", ""))
        before = (named.get((each, precision)) or named.get((each, "")) for each in _FILES[base])
        return [*filter(None, before), path], []
    if len(found) == 1:
        return found, []
    if not named:
        listed = ", ".join(each.name for each in found[:5])
        raise InputError(
            f"{path} holds {listed}, which are no layout that opcheck knows. Name one file."
            if found
            else f"{path} holds no ONNX file."
        )
    precision, *others = sorted({precision for _, precision in named})
    files = [named[base, precision] for base in _FILES if (base, precision) in named]
    caveats = []
    if others:
        last = max(
            (key for key in named if key[1] == others[0]), key=lambda k: [*_FILES].index(k[0])
        )
        caveats.append(
            f"The folder has several precisions, and {', '.join(each.name for each in files)}"
            f" {'were' if files[1:] else 'was'} taken. For one of {', '.join(others)}, name its"
            f" last file, as in {named[last]}."
        )
    if unknown := [each.name for each in found if each not in named.values()]:
        caveats.append(f"These files of the folder were not checked: {', '.join(unknown)}.")
    return files, caveats


def is_of_transformers(model: Any) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(model).__mro__)


def parts_in(model: Any, file: OnnxFile, prompt: Inputs, is_alone: bool) -> list[FilePart]:
    """Two for a merged decoder. None where the call is one of the file's as it stands."""
    if prompt.keys() & {"past_key_values", "cache", "encoder_outputs"}:
        return []
    names, kinds = file.input_names, list[Kind]()
    gives_cache, takes_cache = (
        takes_a_cache(model) and bool(slots_of(each)) for each in (file.outputs, file.inputs)
    )
    lacks_some = len(names) > sum(map(torch.is_tensor, prompt.values()))
    if BRANCH in names:
        kinds = ["first", "later"]
    elif takes_cache:
        is_later = has_encoder(model) or re.search("with_past|^decode(?!r)", file.path.stem)
        kinds = ["later" if is_later else "every"]
    elif any(name.startswith(("encoder_hidden", "encoder_outputs")) for name in names):
        kinds = ["first"] if has_encoder(model) else []
    elif has_encoder(model) and "decoder_input_ids" not in names:
        kinds = [] if any("logits" in name for name in file.output_names) else ["encoder"]
    elif gives_cache and (lacks_some or not is_alone):
        kinds = ["first"]
    elif lacks_some and prompt.keys() & set(names):
        kinds = ["whole"]
    return [FilePart(model, file, kind, _fitted(model, file, prompt, kind)) for kind in kinds]


def _fitted(model: Any, file: OnnxFile, prompt: Inputs, kind: Kind) -> Inputs:
    """With the decoder's first token, and cut to the sizes that a decoder has fixed."""
    prompt = {name: value for name, value in prompt.items() if torch.is_tensor(value)}
    if not prompt:
        raise InputError(f"Give the {type(model).__name__} an example, such as (input_ids,).")
    if has_encoder(model) and "decoder_input_ids" not in prompt:
        settings = getattr(model, "generation_config", None), model.config
        starts = (getattr(each, "decoder_start_token_id", None) for each in settings)
        start = next((each for each in starts if isinstance(each, int)), 0)
        prompt["decoder_input_ids"] = torch.full((len(next(iter(prompt.values()))), 1), start)
    shapes = (declared_shape(each) or () for each in file.inputs if "input_ids" in str(each.name))
    batch, length, *_ = (*next(shapes, ()), "", "")
    if kind in ("whole", "encoder"):
        return prompt
    if isinstance(batch, int):
        prompt = {name: each[torch.arange(batch) % len(each)] for name, each in prompt.items()}
    if isinstance(length, int) and kind == "every":
        prompt = {name: each[:, -length:] for name, each in prompt.items()}
    return prompt
