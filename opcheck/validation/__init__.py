"""The walk over the nodes, the whole-model check, and the ladder of stages."""
