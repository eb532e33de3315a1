"""An export that raises before there is a graph."""
