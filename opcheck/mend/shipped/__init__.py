"""Mending a file that somebody else made, with the nodes of a right float export."""
