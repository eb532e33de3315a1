"""The whole model against its reference, and the search for the first wrong step."""
