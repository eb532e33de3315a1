"""PyTorch's random ops on the shared noise. Each uses it as its exported form would."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opcheck.exporter.private import decomposition_table
from opcheck.fx.call import Call
from opcheck.fx.interception import Intercepted, plainly
from opcheck.support import noise

_DROPOUTS = ("dropout", "native_dropout", "feature_dropout", "alpha_dropout")
_DECOMPOSED = ("exponential", "cauchy", "geometric", "log_normal")
# The same draw would be rejected for ever.
_MOST_DRAWS = 10_000


def draws(call: Call) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(call.target, "tags", ()):
        return False
    # Attention and recurrent ops carry the tag even when they drop nothing.
    arguments = call.named()
    rate = arguments.get("p") if call.family.endswith(_DROPOUTS) else None
    rate = arguments.get("dropout_p", arguments.get("dropout", rate))
    return rate != 0 and arguments.get("train", arguments.get("training")) is not False


class SameNoise(Intercepted):
    def __init__(self) -> None:
        super().__init__(self._evaluated)
        self.laws: set[str] = set()
        """Those that were drawn from, and the name of each op that drew its own numbers."""
        self._draws = 0

    def _evaluated(self, call: Call) -> Any:
        output = plainly(call)
        if noise.is_fresh() or not draws(call):
            return output
        self._draws += 1
        name, arguments = call.family.removeprefix("aten.").removesuffix("_"), call.named()
        values = None
        if arguments.get("generator") is None and self._draws <= _MOST_DRAWS:
            if name == "native_dropout":
                kept = output[1].copy_(self._noise("uniform", output[1]) < 1 - arguments["p"])
                output[0].copy_(arguments["input"] * kept / (1 - arguments["p"] or 1))
                return output
            values = self._values(name, arguments, output)
        if values is None:
            self.laws.add(call.family)
            return output
        return output.copy_(values)

    def _values(self, name: str, arguments: dict[str, Any], output: Any) -> Any:
        if name in _DECOMPOSED:
            parameters = [value for key, value in arguments.items() if key not in ("self", "out")]
            with self:
                return decomposition_table[getattr(torch.ops.aten, name).default](
                    output, *parameters[:-1]
                )
        match name:
            case "randn" | "randn_like" | "normal" | "normal_functional" if not output.is_complex():
                mean, std = arguments.get("mean", 0), arguments.get("std", 1)
                return self._noise("normal", output) * std + mean
            case "rand" | "rand_like" | "uniform" | "prims.uniform" if not output.is_complex():
                low = arguments.get("from", arguments.get("low", 0))
                high = arguments.get("to", arguments.get("high", 1))
                return self._noise("uniform", output) * (high - low) + low
            case "randint" | "randint_like":
                low, high = arguments.get("low", 0), arguments["high"]
                return (self._noise("uniform", output) * (high - low) + low).floor()
            case "bernoulli":
                return self._noise("uniform", output) < arguments.get("p", arguments["self"])
            case "multinomial":
                return self._classes(arguments["self"], output, arguments["replacement"])
        return None

    def _classes(self, weights: Tensor, output: Tensor, replacement: bool) -> Tensor:
        logits = weights.log().float()
        if not replacement:
            return (logits + self._noise("gumbel", logits)).topk(output.shape[-1]).indices
        shape = (*output.shape, logits.shape[-1])
        return (logits.unsqueeze(-2) + self._noise("gumbel", logits, shape)).argmax(-1)

    def _noise(self, law: noise.Law, like: Tensor, shape: Sequence[int] | None = None) -> Tensor:
        self.laws.add(law)
        count = math.prod(shape := like.shape if shape is None else shape)
        repeated = torch.from_numpy(noise.table(law)).repeat(count // noise.PERIOD + 1)
        wide = torch.float64 if like.dtype == torch.float64 else torch.float32
        return repeated[:count].reshape(shape).to(like.device, wide)
