"""Loading a model and its preprocessors, with a plain message for each way in which that fails."""

import contextlib
import json
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch

from opcheck.fx import tensors
from opcheck.models.hub.pretrained import Pretrained
from opcheck.support.errors import InputError, root_cause

_INSTALL = "pip install 'opcheck[hf]'"
# By the input that they make: the Auto class, in transformers.
_PREPROCESSORS = {
    "pixel_values": "AutoImageProcessor",
    "input_values": "AutoFeatureExtractor",
    "input_features": "AutoFeatureExtractor",
}


def load(name: str, trust_remote_code: bool = False, revision: str | None = None) -> Pretrained:
    """In float32, whatever the checkpoint holds, since every runtime has kernels for that."""
    try:
        import transformers
    except ImportError:
        raise InputError(f"hf:{name} needs transformers: {_INSTALL}") from None

    config = _config(name, revision)
    source: dict[str, Any] = {"trust_remote_code": trust_remote_code, "revision": revision}
    try:
        kind = _class_of(name, config, trust_remote_code)
        with _without_chatter():
            model, loaded = kind.from_pretrained(
                name, dtype=torch.float32, output_loading_info=True, **source
            )
        # With gradients, torch lays attention out in a way that its exporter may trip over.
        model.requires_grad_(False)
        if model.can_generate():
            # A prompt padded on the left has rows with nothing to attend to. What the fused op
            # gives there differs between PyTorch and ONNX, and what the plain ops give does not.
            with _without_chatter():
                model.set_attn_implementation("eager")
        pretrained = Pretrained(Path(name).resolve().name, model.eval(), _configuration(model))
        # Then a plain call gives tensors alone.
        model.config.use_cache = model.config.get_text_config(decoder=True).use_cache = False
        if pretrained.takes("input_ids") or pretrained.has_decoder:
            pretrained.tokenizer = tokenizer_of(name, source)
        if medium := pretrained.medium:
            with contextlib.suppress(OSError):  # A folder may hold the weights alone.
                auto = getattr(transformers, _PREPROCESSORS[medium])
                pretrained.processor = auto.from_pretrained(name, **source)
        _require_weights(pretrained, loaded["missing_keys"])
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"Cannot load hf:{name}: {root_cause(error)}") from error
    return pretrained


@contextlib.contextmanager
def _without_chatter() -> Iterator[None]:
    """Its table of missing weights would alarm users about those that nothing reads."""
    from transformers.utils import logging

    with contextlib.ExitStack() as stack:
        stack.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        if logging.is_progress_bar_enabled() and not (sys.stderr and sys.stderr.isatty()):
            logging.disable_progress_bar()
            stack.callback(logging.enable_progress_bar)
        yield


def _config(name: str, revision: str | None) -> dict[str, Any]:
    if not name:
        raise InputError("hf: names no model. Give a Hub name or a folder, as in hf:OWNER/NAME.")
    file = Path(name, "config.json") if Path(name).is_dir() else _downloaded(name, revision)
    try:
        return dict(json.loads(file.read_bytes()))
    except FileNotFoundError:
        raise InputError(f"{name} holds no transformers model: it has no config.json.") from None
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Cannot read {file}: {root_cause(error)}") from error


def _downloaded(name: str, revision: str | None) -> Path:
    """The Hub's own client tells the causes apart, which transformers does not."""
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name, "config.json", revision=revision))
    except errors.HFValidationError:
        text = f"There is no folder {name}, and a Hub name looks like OWNER/NAME."
    except errors.GatedRepoError:
        text = f"{name} is gated. Accept its terms on the Hub, and log in with `hf auth login`."
    except errors.RepositoryNotFoundError:
        text = (
            f"There is no folder {name}, and the Hub has no such model."
            " If it is private, log in with `hf auth login`."
        )
    except errors.RevisionNotFoundError:
        text = f"{name} has no revision {revision}."
    except errors.LocalEntryNotFoundError as error:
        status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
        why = f"the Hub refuses it (status {status})" if status else "the Hub cannot be reached"
        text = f"There is no folder {name}, it has not been downloaded, and {why}."
    except errors.EntryNotFoundError:
        text = f"{name} is no transformers model: it has no config.json."
    except Exception as error:
        text = f"Cannot download {name}: {root_cause(error)}"
    raise InputError(text)


def _class_of(name: str, config: dict[str, Any], trust_remote_code: bool) -> Any:
    """The class that saved the checkpoint, so that every weight has its place."""
    import transformers

    saved_by = next(iter(config.get("architectures") or ()), "")
    remote = {auto: str(code) for auto, code in (config.get("auto_map") or {}).items()}
    if hasattr(transformers, saved_by) and not (trust_remote_code and remote):
        return getattr(transformers, saved_by)
    autos = [auto for auto, code in remote.items() if code.endswith(f".{saved_by}")]
    if remote and not trust_remote_code:
        raise InputError(
            f"hf:{name} comes with code of its own, which opcheck runs only if asked to."
            " Read that code, then pass --trust-remote-code."
        )
    return getattr(transformers, next(iter(autos), "AutoModel"))


def _require_weights(pretrained: Pretrained, missing: Collection[str]) -> None:
    """What a checkpoint lacks is random. That is harmless only if no output depends on it."""
    model = pretrained.model
    if not (weights := {name: each for name, each in model.named_parameters() if name in missing}):
        return
    with torch.enable_grad():
        for weight in weights.values():
            weight.requires_grad_()
        outputs = tensors.tensors_in(model(**pretrained.example()))
    model.requires_grad_(False)
    if any(output.requires_grad for output in outputs):
        raise InputError(
            f"hf:{pretrained.name} lacks weights of a {type(model).__name__}, such as"
            f" {min(weights)}, and they would be random. Load it in a function of your own."
        )


def _configuration(model: Any) -> dict[str, str]:
    parts = {name: getattr(model, name, None) for name in ("config", "generation_config")}
    return {f"{name}.json": part.to_json_string() for name, part in parts.items() if part}


def tokenizer_of(name: str, source: dict[str, Any]) -> Any:
    import transformers

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **source)
    except (OSError, ValueError):
        return None
    # Where its files are missing, transformers makes up one with little but special tokens.
    is_made_up = len(tokenizer) <= len(tokenizer.all_special_tokens) + 1
    return None if is_made_up else tokenizer
