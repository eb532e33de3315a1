"""The user's own inputs, from wherever they are kept to a stream of cases."""
