"""Deciding whether two answers differ by more than rounding."""
