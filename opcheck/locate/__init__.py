"""Placing a fault of the whole model: by FX node, or by lining a file up."""
