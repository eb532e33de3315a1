"""An export that raised before it had a graph: all that stops it, and what to do about each."""
