"""Inputs as people keep them."""

import json
import pickle
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import opcheck
from opcheck.inputs.cases import Cases
from opcheck.inputs.clues import Clues
from opcheck.inputs.data import files
from opcheck.inputs.data.source import Data
from opcheck.inputs.shapes import Axes
from opcheck.inputs.symbols import Sizes
from opcheck.isolation import helper
from opcheck.models.module_reference import ModuleReference
from tests.data import samples

X, Y = samples(12, 3), torch.arange(12)


class Two(torch.nn.Module):
    def forward(self, x, ids):
        return x + ids[:, None]


def cases_of(inputs):
    options = opcheck.Options(inputs=inputs)
    reference = ModuleReference(Two(), ((X[:1], Y[:1]), {}), options)
    return list(Cases(Clues(reference, Axes([], Sizes({}), {}), [0, 1], 0), options).user())


def folder(save):
    Path("data").mkdir()
    Path("data", "README.md").write_text("Twelve samples.")
    for at in range(12):
        save(f"data/sample{at}", X[at : at + 1], Y[at : at + 1])
    return "data"


def as_test_data(stem, *values):
    (own := Path(stem.replace("sample", "test_data_set_"))).mkdir()
    for at, value in enumerate(values):
        onnx.save_tensor(
            onnx.numpy_helper.from_array(value.numpy(), f"in{at}"), own / f"input_{at}.pb"
        )


def saved(name, save, *args, **kwargs):
    save(*args, name, **kwargs) if save is torch.save else save(name, *args, **kwargs)
    return name


def refilled():
    x = torch.empty(1, 3)
    for at in range(12):
        yield x.copy_(X[at]), Y[at : at + 1]


def as_lines():
    rows = (
        json.dumps({"x": x.tolist(), "ids": int(y), "id": "a"}) for x, y in zip(X, Y, strict=True)
    )
    Path("data.jsonl").write_text("\n".join(rows))
    return "data.jsonl"


SOURCES = {
    "generator": refilled,
    "loader with labels": lambda: DataLoader(TensorDataset(X, Y, Y), batch_size=5),
    "loader of dicts": lambda: DataLoader(
        [{"ids": y, "x": x, "label": 1} for x, y in zip(X, Y, strict=True)]
    ),
    "dataset": lambda: TensorDataset(X, Y, Y),
    "npz files": lambda: folder(lambda stem, x, y: np.savez(stem, x=x.double(), ids=y.int())),
    "pt files": lambda: folder(lambda stem, *values: torch.save(values, f"{stem}.pt")),
    "test data": lambda: folder(as_test_data),
    "one npz": lambda: saved("a.npz", np.savez_compressed, ids=Y, x=np.asfortranarray(X), y=Y),
    "one npz of sets": lambda: saved("a.npz", np.savez, X[:, None], Y[:, None]),
    "one pt": lambda: saved("a.pt", torch.save, {"x": X, "ids": Y}),
    "json lines": as_lines,
    "without fork": lambda: pickle.loads(helper.frozen(KEPT.setdefault(0, Data(refilled()))))[0],
}
KEPT = {}


@pytest.mark.parametrize("source", SOURCES)
def test_every_source_gives_the_same_cases_in_order(source):
    cases = cases_of(SOURCES[source]())
    x, ids = (torch.cat([case.inputs[at] for case in cases]) for at in (0, 1))
    assert torch.equal(x, X) and torch.equal(ids, Y) and (x.dtype, ids.dtype) == (X.dtype, Y.dtype)
    assert [source.position for case in cases for source in case.sources] == list(range(12))


class Bomb:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def raising():
    yield X[:1], Y[:1]
    raise OSError("the disk is gone")


BAD = {
    "would run code": lambda: saved("a.pt", torch.save, Bomb()),
    "Python objects": lambda: saved("a.npy", np.save, np.array([Bomb()] * 20)),
    r"Input set 10 \(data.sample10.npz\) does not fit": lambda: folder(
        lambda stem, x, y: np.savez(stem, **{"x" if y != 10 else "z": x, "ids": y})
    ),
    r"Input set 0 .*float32\[1\] for int64": lambda: [(X[:1], X[0, :1])],
    "input set 1 raises OSError": raising,
    "are empty": lambda: iter(()),
    "no file or folder": lambda: "nothing.npz",
    "holds no inputs": lambda: ".",
    "a.jsonl:2 is not one whole JSON": lambda: saved(
        "a.jsonl", lambda n: Path(n).write_text("\n{")
    ),
    "need an hf: target": lambda: saved("a.txt", lambda name: Path(name).write_text("Fine.")),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_row_is_named_and_no_code_in_a_file_is_run(cause):
    with pytest.raises(opcheck.InputError, match=cause):
        cases_of(BAD[cause]())
    assert not Path("ran").exists()


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_a_text_file_from_windows_reads_like_a_clean_one(name):
    texts = ["Café, naïve.", "A second one"]
    rows = (
        texts if name == "a.txt" else [json.dumps({"text": text, "label": "x"}) for text in texts]
    )
    Path(name).write_bytes(f"\ufeff{rows[0]}\r\n\r\n \r\n{rows[1]}\r\n".encode())
    found = [(row.name, *row.read().texts) for row in files.rows_in(Path(name), 1)]
    assert found == [(f"{name}:1", texts[0]), (f"{name}:4", texts[1])]

    Path(name).write_bytes(f"Fine\n{texts[0]}".encode("cp1252"))
    with pytest.raises(opcheck.InputError, match=f"{name}:2 is not UTF-8"):
        list(files.rows_in(Path(name), 1))
