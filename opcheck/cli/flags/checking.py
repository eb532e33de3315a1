"""The flags that become ``Options``, shared by the commands that check models."""

from dataclasses import dataclass, replace
from typing import Annotated

from opcheck.api.targets import metric_named
from opcheck.cli.flags.groups import flag
from opcheck.config.options import THOROUGH_PROBES, Options, Tolerance
from opcheck.runtimes import registry as catalogue
from opcheck.support.errors import InputError

InputsFlag = Annotated[
    str | None,
    flag(
        "Real inputs: a folder, a .npz, .npy, .pt, .txt or .jsonl file, or file.py:function.",
        metavar="DATA",
    ),
]


@dataclass(frozen=True)
class CheckFlags:
    thorough: Annotated[
        bool, flag("Also try edge values: NaN, infinities, size 0...", "--thorough")
    ] = False
    probes: Annotated[
        str | None, flag("Run just these, of example, materialized, shapes, edge.", metavar="A,B")
    ] = None
    fail_on: Annotated[
        str | None, flag("The level that gives exit status 1: error or warning.", metavar="LEVEL")
    ] = None
    min_coverage: Annotated[
        float | None, flag("Exit with 4 if a smaller share of nodes is checked.", metavar="0..1")
    ] = None
    runtime: Annotated[
        list[str] | None,
        flag(
            f"One of {', '.join(catalogue.BUILT_IN)}. The first is the default. Repeatable.",
            metavar="NAME",
        ),
    ] = None
    runtime_option: Annotated[
        list[str] | None,
        flag(
            "Such as device=GPU or python=PATH. With several runtimes, write RUNTIME:KEY=VALUE.",
            metavar="KEY=VALUE",
        ),
    ] = None
    provider: Annotated[
        list[str] | None, flag("An execution provider of ONNX Runtime. Repeatable.", metavar="NAME")
    ] = None
    rtol: Annotated[float | None, flag("With --atol, replaces opcheck's judgement of floats.")] = (
        None
    )
    atol: Annotated[float | None, flag("See --rtol.")] = None
    tolerance: Annotated[
        list[str] | None, flag("A tolerance for one op. Repeatable.", metavar="OP=RTOL,ATOL")
    ] = None
    min_snr: Annotated[
        float | None,
        flag("Accept a file that differs, down to this signal-to-noise ratio.", metavar="DB"),
    ] = None
    min_agreement: Annotated[
        float | None,
        flag("The least share of --inputs whose answer a narrow file must keep.", metavar="0..1"),
    ] = None
    metric: Annotated[
        str | None,
        flag("Measures that: label, cosine, variance or file.py:function.", metavar="NAME"),
    ] = None
    map_input: Annotated[
        list[str] | None,
        flag("Pairs a file's input with the reference's. Repeatable.", metavar="NAME=NAME"),
    ] = None
    map_output: Annotated[list[str] | None, flag("See --map-input.", metavar="NAME=NAME")] = None
    state: Annotated[
        list[str] | None,
        flag("An output that feeds an input in the next call. Repeatable.", metavar="OUT=IN"),
    ] = None
    steps: Annotated[
        int | None, flag("Calls of a model that has state (default 32).", metavar="N")
    ] = None
    seed: Annotated[int | None, flag("Seed of the made-up inputs (default 0).")] = None
    timeout: Annotated[
        float | None, flag("Time limit for a node (default 60).", metavar="SECONDS")
    ] = None
    memory_limit_gb: Annotated[
        float | None, flag("Bypass a node whose tensors are larger (default 4).", metavar="GB")
    ] = None
    no_reproductions: Annotated[
        bool, flag("Write no reproduction folders.", "--no-reproductions")
    ] = False

    def options(self, base: Options) -> list[Options]:
        """For each runtime: the base, with the flags that were given on top."""
        if self.thorough and self.probes:
            raise InputError("Give --thorough or --probes, not both.")
        probes = self.probes.replace(" ", "").split(",") if self.probes else None
        plain = ("fail_on", "min_coverage", "rtol", "atol", "seed", "timeout", "memory_limit_gb")
        given = {
            **{name: getattr(self, name) for name in plain},
            "probes": THOROUGH_PROBES if self.thorough else probes,
            "op_tolerances": {**base.op_tolerances, **dict(map(_tolerance, self.tolerance or ()))},
            "providers": self.provider,
            "min_snr_db": self.min_snr,
            "min_agreement": self.min_agreement,
            "metric": metric_named(self.metric),
            "input_map": {**base.input_map, **dict(map(_pair, self.map_input or ()))},
            "output_map": {**base.output_map, **dict(map(_pair, self.map_output or ()))},
            "state": dict(map(_state, self.state)) if self.state else None,
            "steps": self.steps,
            "reproductions": False if self.no_reproductions else None,
        }
        common = replace(base, **{key: value for key, value in given.items() if value is not None})
        runtimes = list(dict.fromkeys(self.runtime or [base.runtime]))
        if self.provider and "onnxruntime" not in runtimes:
            raise InputError("--provider is for the runtime onnxruntime, which was not chosen.")
        return [self._for_runtime(common, runtime, runtimes) for runtime in runtimes]

    def _for_runtime(self, common: Options, runtime: str, runtimes: list[str]) -> Options:
        catalogue.require_known(runtime)
        settings = dict(common.runtime_options) if runtime == common.runtime else {}
        for text in self.runtime_option or ():
            name, equals, value = text.partition("=")
            owner, _, key = name.rpartition(":")
            if not equals or not key:
                raise InputError(f"--runtime-option takes KEY=VALUE, not {text!r}.")
            if owner not in (runtimes if len(runtimes) > 1 else [*runtimes, ""]):
                raise InputError(
                    f"Say which of {', '.join(runtimes)} takes the option {text!r}:"
                    f" --runtime-option {runtimes[-1]}:{key}={value}"
                )
            if owner in ("", runtime):
                settings[key] = value
        providers = common.providers if runtime == "onnxruntime" else ()
        return replace(common, runtime=runtime, runtime_options=settings, providers=providers)


def _pair(text: str) -> tuple[str, str]:
    own, _, partner = text.rpartition("=")
    if not own or not partner:
        raise InputError(f"A pairing is FILE_NAME=REFERENCE_NAME, not {text!r}.")
    return own, partner


def _state(text: str) -> tuple[str, str]:
    output, _, given = text.partition("=")
    if not output or not given:
        raise InputError(f"--state takes OUTPUT=INPUT, not {text!r}.")
    return output, given


def _tolerance(text: str) -> tuple[str, Tolerance]:
    op, _, numbers = text.partition("=")
    try:
        rtol, atol = map(float, numbers.split(","))
    except ValueError:
        raise InputError(f"--tolerance takes OP=RTOL,ATOL, not {text!r}.") from None
    return op, (rtol, atol)
