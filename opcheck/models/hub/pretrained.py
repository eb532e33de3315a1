"""A transformers model with what makes its inputs."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opcheck.models.hub import samples
from opcheck.support.errors import InputError

Inputs = dict[str, Any]
"""The keyword arguments of one call."""

_MEDIA = ("pixel_values", "input_values", "input_features")


@dataclass
class Pretrained:
    """What ``hf:ID`` names. A folder with weights alone has no tokenizer and no processor."""

    name: str
    model: Any
    configuration: dict[str, str]
    """The texts of the files that go with an exported folder, by their names."""
    tokenizer: Any = None
    processor: Any = None
    """The image processor, or the feature extractor for sound."""

    @property
    def parameters(self) -> list[str]:
        return list(inspect.signature(self.model.forward).parameters)

    def takes(self, name: str) -> bool:
        return name in self.parameters

    @property
    def medium(self) -> str | None:
        """The name of its input that is no text."""
        return next(filter(self.takes, _MEDIA), None)

    @property
    def has_decoder(self) -> bool:
        return self.takes("decoder_input_ids")

    def encode(
        self,
        texts: Sequence[str] = (),
        media: Sequence[Any] = (),
        questions: Sequence[str] = (),
        length: int | None = None,
    ) -> Inputs:
        """One batch. ``media`` are pictures, or sounds at the processor's sampling rate.

        ``questions`` go before the texts, as the first of a pair. ``length`` fixes that of a text.
        """
        found: Inputs = {}
        if texts:
            found |= self._tokens(texts, questions, length)
        if len(media):
            found |= self._features(media)
        return self._completed(found)

    def example(self, count: int = 2, first: int = 0, length: int | None = None) -> Inputs:
        """A batch of samples, from the one with the number ``first`` on."""
        numbers = [(first + at) % len(samples.TEXTS) for at in range(count)]
        found: Inputs = {}
        if self.takes("input_ids") and self.tokenizer:
            is_paired = self.takes("start_positions")  # As models that answer questions do.
            questions = [samples.QUESTIONS[n] for n in numbers if is_paired]
            found |= self._tokens([samples.TEXTS[n] for n in numbers], questions, length)
        elif self.takes("input_ids"):
            found |= self._drawn_tokens(numbers, length)
        if self.medium and self.processor:
            rate = getattr(self.processor, "sampling_rate", None)
            found |= self._features(
                [samples.sound(n, rate) if rate else samples.picture(n) for n in numbers]
            )
        elif self.medium:
            shape = count, *self._shape_of_medium(first)
            found[self.medium] = torch.randn(shape, generator=torch.Generator().manual_seed(first))
        if not found:
            raise InputError(
                f"opcheck makes text, pictures and sound, and a {type(self.model).__name__} takes"
                f" {self.model.main_input_name}. Give it inputs in a function of your own."
            )
        return self._completed(found, 5 + first)

    def example_for(self, shapes: Mapping[str, Sequence[int | str]]) -> Inputs:
        """One that has the sizes which a file has fixed. ``shapes`` are those of its inputs."""
        main = shapes.get(self.model.main_input_name) or next(iter(shapes.values()), ())
        count, length = (
            shape[axis] if len(shape) > axis and isinstance(shape[axis], int) else None
            for shape, axis in ((main, 0), (shapes.get("input_ids", ()), 1))
        )
        inputs = self.example(int(count or 2), length=int(length) if length else None)
        if "input_ids" in shapes and "token_type_ids" not in shapes:
            inputs.pop("token_type_ids", None)  # Then the file is for single sentences.
        return inputs

    def _tokens(self, texts: Sequence[str], questions: Sequence[str], length: int | None) -> Inputs:
        tokenizer = self.tokenizer
        if tokenizer is None:
            raise InputError(f"hf:{self.name} has no tokenizer, so it cannot be given text.")
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
        goes_on = self.model.can_generate() and not self.has_decoder
        most = min(tokenizer.model_max_length, self._positions)
        return dict(
            tokenizer(
                *([list(questions)] if questions else []),
                list(texts),
                padding="max_length" if length else True,
                padding_side="left" if goes_on else None,
                truncation=True,
                max_length=length or most,
                return_tensors="pt",
            )
        )

    def _features(self, media: Sequence[Any]) -> Inputs:
        if self.processor is None:
            raise InputError(f"hf:{self.name} has no processor for pictures or sound.")
        if not (rate := getattr(self.processor, "sampling_rate", None)):
            return dict(self.processor(list(media), return_tensors="pt"))
        # One with a window of its own pads to that, and the others to the longest.
        padding = {} if hasattr(self.processor, "n_samples") else {"padding": True}
        return dict(self.processor(list(media), sampling_rate=rate, return_tensors="pt", **padding))

    def _drawn_tokens(self, numbers: Sequence[int], length: int | None) -> Inputs:
        shape = len(numbers), length or min(11 + numbers[0], self._positions - 2 + numbers[0])
        mask = torch.ones(shape, dtype=torch.int64)
        goes_on = self.model.can_generate() and not self.has_decoder
        mask[1:, slice(2) if goes_on else slice(-2, None)] = shape[1] <= 2
        return {"input_ids": self._drawn(*shape), "attention_mask": mask}

    def _drawn(self, *shape: int) -> Tensor:
        count = self.model.config.get_text_config(decoder=True).vocab_size
        return torch.randint(count, shape, generator=torch.Generator().manual_seed(sum(shape)))

    def _shape_of_medium(self, first: int) -> tuple[int, ...]:
        config = self.model.config
        config = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
        if self.medium == "pixel_values":
            size = getattr(config, "image_size", 224)
            sides = (size, size) if isinstance(size, int) else tuple(size)
            return getattr(config, "num_channels", 3), *sides
        if self.medium == "input_values":
            return (16000 + 4000 * first,)
        if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
            return config.num_mel_bins, 2 * config.max_source_positions
        raise InputError(f"hf:{self.name} has no preprocessor_config.json to make features by.")

    @property
    def _positions(self) -> int:
        return getattr(self.model.config.get_text_config(), "max_position_embeddings", 0) or 512

    def _completed(self, found: Inputs, decoded: int = 5) -> Inputs:
        """With the decoder's first tokens, and in the order of the model's parameters."""
        if self.has_decoder:
            tokens = self._drawn(len(next(iter(found.values()))), decoded)
            for row, text in zip(tokens, samples.TEXTS if self.tokenizer else (), strict=False):
                words = self.tokenizer(text, add_special_tokens=False)["input_ids"][: decoded - 1]
                row[1 : len(words) + 1] = torch.tensor(words)
            settings = getattr(self.model, "generation_config", None), self.model.config
            starts = (getattr(each, "decoder_start_token_id", None) for each in settings)
            tokens[:, 0] = next((start for start in starts if isinstance(start, int)), 0)
            found = {**found, "decoder_input_ids": tokens}
        return {name: found[name] for name in self.parameters if name in found}
