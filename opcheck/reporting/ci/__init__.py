"""The files that CI services read."""
