"""The ways from a model to things that can be run."""
