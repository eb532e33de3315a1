"""A report against an earlier one, and against the known failures."""
