"""onnxruntime-web's WebAssembly build, from the user's own project, under Node."""

import itertools
import json
import os
import re
import shutil
import subprocess
import tempfile
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from opcheck.runtimes import standalone
from opcheck.runtimes.protocol import (
    Array,
    Description,
    MissingKernelError,
    Optimization,
    RuntimeFailure,
    Session,
)
from opcheck.support.errors import InputError, one_line, unknown

_LEVELS: dict[Optimization, str] = {"none": "disabled", "basic": "basic", "default": "all"}
_NOISE = re.compile(
    r"(Can't create a session|failed to call OrtRun\(\))\. ERROR_CODE: \d+, ERROR_MESSAGE: "
    r"|/\S+\.(?:cc|h):\d+ [^(]*\(.*?\)(?: const)?(?: \[.*?\])? "
)
_PLAIN = """\
def infer(path, feeds):
    import json
    import subprocess

    import numpy

    script = '''
      const fs = require("fs"), ort = require("onnxruntime-web"), [, path, level] = process.argv;
      const arrays = {{ bool: "Uint8", float16: "Uint16", int64: "BigInt64", uint64: "BigUint64" }};
      const feeds = JSON.parse(fs.readFileSync(0), (_, x) => !x.hex ? x : new ort.Tensor(x.type,
        new globalThis[(arrays[x.type] ?? x.type[0].toUpperCase() + x.type.slice(1)) + "Array"](
          new Uint8Array(Buffer.from(x.hex[0], "hex")).buffer), x.dims));
      ort.env.wasm.numThreads = 1;
      ort.InferenceSession.create(fs.readFileSync(path), {{ graphOptimizationLevel: level }})
        .then(async (session) => {{
          const got = await session.run(feeds);
          console.log(JSON.stringify(session.outputNames.map((name) => got[name]).map((x) =>
            [Buffer.from(x.data.buffer).toString("hex"), x.type, x.dims])));
        }}).catch((error) => {{ console.error(String(error)); process.exit(1); }});
    '''
    sent = {{
        name: {{"hex": [x.tobytes().hex()], "type": x.dtype.name, "dims": x.shape}}
        for name, x in feeds.items()
    }}
    command = ["node", "-e", script, path, {level!r}]
    said = subprocess.check_output(command, input=json.dumps(sent).encode(), cwd={project!r})
    return [numpy.frombuffer(bytearray.fromhex(h), t).reshape(d) for h, t, d in json.loads(said)]
"""


class Web:
    def __init__(self, options: Mapping[str, str]) -> None:
        for key in options.keys() - {"project"}:
            raise unknown("web option", key, ["project"])
        self._options = dict(options)
        self._project = os.path.abspath(os.path.expanduser(options.get("project", ".")))
        if not os.path.isdir(self._project):
            raise InputError(f"The runtime option project={options['project']} names no folder.")
        if not (node := shutil.which("node")):
            raise InputError(
                "The runtime web needs Node.js 20 or newer, and no node is on the PATH."
                " Install it, and run: npm install onnxruntime-web"
            )
        self._folder = Path(tempfile.mkdtemp())
        self._ids = itertools.count()
        self._released: list[int] = []
        with (self._folder / "stderr").open("wb") as stderr:
            command = [node, str(Path(__file__).with_suffix(".mjs")), self._project]
            pipe = subprocess.PIPE
            self._node = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=stderr)
        try:
            self._versions = self._ask()
        except RuntimeFailure:
            said = (self._folder / "stderr").read_text(errors="replace")
            cause = next(iter(re.findall(r"(?m)^\w*Error.*", said)), one_line(said))
            raise InputError(
                f"The runtime web cannot load onnxruntime-web from {self._project} ({cause})."
                " Name your project's folder with --runtime-option project=FOLDER, or run there:"
                " npm install onnxruntime-web"
            ) from None

    def describe(self) -> Description:
        plain = {n: _PLAIN.format(level=own, project=self._project) for n, own in _LEVELS.items()}
        return Description(
            versions={"onnxruntime-web": self._versions["version"], "node": self._versions["node"]},
            settings=self._options,
            lower_optimizations={
                name: f'graphOptimizationLevel: "{_LEVELS[name]}"' for name in ("basic", "none")
            },
            reproduction_code={name: standalone.reproduction(code) for name, code in plain.items()},
            plain_code=plain,
        )

    def load(self, model: bytes | str, optimization: Optimization) -> Session:
        path = self._folder / "model.onnx" if isinstance(model, bytes) else Path(model)
        if isinstance(model, bytes):
            path.write_bytes(model)
        weights = [] if isinstance(model, bytes) else _external_data(path)
        number = next(self._ids)
        self._ask(id=number, model=str(path), weights=weights, level=_LEVELS[optimization])

        def run(feeds: Mapping[str, Array]) -> list[Array]:
            sent = []
            for at, (name, array) in enumerate(feeds.items()):
                (file := self._folder / f"input{at}").write_bytes(array.tobytes())
                sent.append(
                    {"name": name, "file": str(file), "type": array.dtype.name, "dims": array.shape}
                )
            got = self._ask(id=number, feeds=sent, prefix=str(self._folder / "output"))["outputs"]
            return [np.fromfile(each["file"], each["type"]).reshape(each["dims"]) for each in got]

        weakref.finalize(run, self._released.append, number)
        return run

    def _ask(self, **request: Any) -> Any:
        assert self._node.stdin and self._node.stdout
        request["release"] = [self._released.pop() for _ in range(len(self._released))]
        try:
            self._node.stdin.write(json.dumps(request).encode() + b"\n")
            self._node.stdin.flush()
            reply = json.loads(next(x[6:] for x in self._node.stdout if x.startswith(b"reply ")))
        except (OSError, StopIteration):
            raise RuntimeFailure("crash", f"Node died (exit status {self._node.wait()})") from None
        if "error" not in reply:
            return reply
        text = one_line(_NOISE.sub("", reply["error"]))
        if reply["fatal"]:
            raise RuntimeFailure("crash", f"WebAssembly stopped: {text}")
        if "Could not find an implementation" in text:
            raise MissingKernelError(f"onnxruntime-web: {text}")
        raise RuntimeError(text)


def _external_data(path: Path) -> list[tuple[str, str]]:
    """A page has no file system, so each file of weights is handed over by its name."""
    from onnx import external_data_helper, load

    tensors = external_data_helper._get_all_tensors(
        load(path, "protobuf", load_external_data=False)
    )
    names = {each.value for t in tensors for each in t.external_data if each.key == "location"}
    if outside := [name for name in names if os.path.isabs(name) or ".." in Path(name).parts]:
        raise RuntimeError(f"the external data {outside[0]} is outside the model's folder")
    return [(name, str(path.parent / name)) for name in sorted(names)]
