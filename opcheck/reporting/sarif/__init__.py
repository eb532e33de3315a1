"""The log, in and out."""
