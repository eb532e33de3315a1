"""A candidate, an oracle and some cases give results, and failures that can be replayed."""
