"""Pictures of a graph: outline, then selection, then scene, then Graphviz."""
