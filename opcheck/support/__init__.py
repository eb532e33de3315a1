"""Errors, files and processes: plumbing that knows nothing of models."""
