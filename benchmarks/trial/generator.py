"""A language model that opcheck exports with its cache, and a plain loop that settles the file."""

import tempfile

import numpy as np
import torch
import transformers

from benchmarks.trial import plain, weights
from benchmarks.trial.from_transformers import small_settings
from benchmarks.trial.subject import VOCABULARY

PROMPT, STEPS = 5, 40


class Generator:
    def __init__(self, family, **settings):
        small = small_settings(transformers.AutoConfig.for_model(family))
        config = transformers.AutoConfig.for_model(family, **{**small, **settings})
        self.model = transformers.AutoModelForCausalLM.from_config(config).eval()
        weights.enliven(self.model)
        self._folder = tempfile.TemporaryDirectory()
        self.model.save_pretrained(self._folder.name)

    def target(self):
        return f"hf:{self._folder.name}", (), {}

    def settle(self, run):
        """A causal model's one pass over the whole text gives every step's logits."""
        return {f"batch {batch}": self._ratio(run, batch) for batch in (1, 3)}

    @torch.no_grad()
    def _ratio(self, run, batch):
        seeded = torch.Generator().manual_seed(batch)
        text = torch.randint(3, VOCABULARY, (batch, PROMPT + STEPS), generator=seeded)
        spans = [(0, PROMPT), *((at, at + 1) for at in range(PROMPT, PROMPT + STEPS))]
        whole = self.model(text, use_cache=True)
        feeds = {
            f"past_key_values.{number}.{part}": kept[:, :, :0].numpy()
            for number, layer in enumerate(whole.past_key_values.layers)
            for part, kept in (("key", layer.keys), ("value", layer.values))
        }

        def logits():
            for start, end in spans:
                feeds["input_ids"] = text[:, start:end].numpy()
                feeds["attention_mask"] = np.ones((batch, end), np.int64)
                feeds["position_ids"] = np.tile(np.arange(start, end), (batch, 1))
                outputs = run(feeds)
                feeds.update(
                    (k.replace("present", "past_key_values"), v) for k, v in outputs.items()
                )
                yield outputs["logits"]

        return plain.ratio(logits, [whole.logits[:, start:end] for start, end in spans])
