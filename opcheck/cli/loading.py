"""From a command's TARGET and ``--inputs`` to what the launcher takes."""

from dataclasses import dataclass, replace
from typing import Annotated

import typer

from opcheck.api import targets
from opcheck.cli.flags.checking import InputsFlag
from opcheck.cli.flags.groups import flag
from opcheck.config.options import Options
from opcheck.support.errors import InputError

TARGET_HELP = (
    "file.py:function, package.module:function, hf:ID, model.pt2 or model.onnx. The function"
    " returns (model, args) or (model, args, export_kwargs). ID is a transformers model's Hub name"
    " or folder."
)
TargetArgument = Annotated[str, typer.Argument(metavar="TARGET", help=TARGET_HELP)]


@dataclass(frozen=True)
class TargetFlags:
    inputs: InputsFlag = None
    trust_remote_code: Annotated[
        bool, flag("Run the code that comes with an hf: model.", "--trust-remote-code")
    ] = False

    def load(self, text: str, each_runtime: list[Options]) -> tuple[targets.Target, list[Options]]:
        if self.trust_remote_code and not text.startswith(targets.HUB):
            raise InputError("--trust-remote-code is for an hf: target.")
        target = targets.load(text, **self.arguments)
        if self.inputs:
            input_sets = targets.input_sets(self.inputs)
            each_runtime = [replace(options, inputs=input_sets) for options in each_runtime]
        return target, each_runtime

    @property
    def arguments(self) -> dict[str, bool]:
        return {"trust_remote_code": True} if self.trust_remote_code else {}

    @property
    def words(self) -> list[str]:
        """As they were typed."""
        inputs = ["--inputs", self.inputs] if self.inputs else []
        return inputs + ["--trust-remote-code"] * self.trust_remote_code
