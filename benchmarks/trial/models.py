"""Each model of the trial as a target: ``opcheck check benchmarks.trial.models:timm_levit``."""

import importlib

import torch

from benchmarks.trial import weights

LIBRARIES = ("timm", "torchvision", "transformers", "diffusers", "generator")


def catalogue(library, earlier):
    """The earlier models are those that opcheck has since been developed against."""
    if not earlier:
        return importlib.import_module("benchmarks.trial.unseen").MODELS.get(library, {})
    if library == "generator":
        return {}
    return importlib.import_module(f"benchmarks.trial.from_{library}").MODELS


def names(earlier):
    """With the libraries in turn, so that a part of the trial is a fair sample of it."""
    places = {
        f"{library}_{family}": index / len(catalogue(library, earlier))
        for library in LIBRARIES
        for index, family in enumerate(catalogue(library, earlier))
    }
    return sorted(places, key=places.get)


def subject(name):
    library, _, family = name.partition("_")
    torch.manual_seed(0)
    made = (catalogue(library, False).get(family) or catalogue(library, True)[family])()
    if library == "generator":
        return made
    made.model.eval()
    weights.enliven(made.model)
    weights.calibrate(made.model, made.draw(1))
    return made.with_fixed_sizes_found()


def __getattr__(name):
    if name.partition("_")[0] not in LIBRARIES or name not in names(False) + names(True):
        raise AttributeError(name)
    return lambda: subject(name).target()
