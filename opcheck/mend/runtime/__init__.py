"""Remedies for a file that is right, but not in the runtime that it is meant for."""
