"""Each model of the trial as a target: ``opcheck check benchmarks.trial.models:timm_levit``."""

import importlib

import torch

from benchmarks.trial import weights

LIBRARIES = ("timm", "torchvision", "transformers", "diffusers")


def catalogue(library):
    return importlib.import_module(f"benchmarks.trial.from_{library}").MODELS


def names():
    """With the libraries in turn, so that a part of the trial is a fair sample of it."""
    places = {
        f"{library}_{family}": index / len(catalogue(library))
        for library in LIBRARIES
        for index, family in enumerate(catalogue(library))
    }
    return sorted(places, key=places.get)


def subject(name):
    library, _, family = name.partition("_")
    torch.manual_seed(0)
    made = catalogue(library)[family]()
    made.model.eval()
    weights.enliven(made.model)
    weights.calibrate(made.model, made.draw(1))
    return made.with_fixed_sizes_found()


def __getattr__(name):
    library, _, family = name.partition("_")
    if library not in LIBRARIES or family not in catalogue(library):
        raise AttributeError(name)
    return lambda: subject(name).target()
