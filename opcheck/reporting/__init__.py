"""Renderers of results. Nothing here imports torch."""
