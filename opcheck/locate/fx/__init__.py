"""Placing a fault of an export at its stage and its FX nodes."""
