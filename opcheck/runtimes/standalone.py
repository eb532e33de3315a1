"""The part of a reproduction that runs a saved model, made from a runtime's plain code."""

_RUN = """\
def run(program, inputs):
    import tempfile

    values = (torch.as_tensor(x) for x in inputs)
    arrays = ((torch.view_as_real(x) if x.is_complex() else x).numpy() for x in values)
    declared = program.model.graph.inputs
    feeds = {x.name: a.astype(x.dtype.numpy(), order="C") for x, a in zip(declared, arrays)}
    with tempfile.TemporaryDirectory() as folder:
        program.save(path := os.path.join(folder, "model.onnx"), external_data=False)
        return [torch.as_tensor(output) for output in infer(path, feeds)]
"""
_ELSEWHERE = """\
PYTHON = {python!r}
SCRIPT = {infer} + '''
import sys, numpy
numpy.savez(sys.argv[1] + ".out.npz", *infer(sys.argv[1], dict(numpy.load(sys.argv[1] + ".npz"))))
'''


def infer(path, feeds):
    import subprocess

    import numpy

    numpy.savez(path + ".npz", **feeds)
    subprocess.run([PYTHON, "-E", "-c", SCRIPT, path], check=True)
    with numpy.load(path + ".out.npz") as outputs:
        return list(outputs.values())
"""


def reproduction(infer: str, python: str = "") -> str:
    """``infer`` defines ``infer(path, feeds)``. With ``python``, it is run by that interpreter."""
    if python:
        lines = "".join(f"    {line!r}\n" for line in infer.splitlines(keepends=True))
        infer = _ELSEWHERE.format(python=python, infer=f"(\n{lines})")
    return f"{infer}\n\n{_RUN}"
