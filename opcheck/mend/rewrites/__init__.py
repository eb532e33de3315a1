"""Mends the model itself: its source is rewritten, in memory, so that capture can follow it."""
