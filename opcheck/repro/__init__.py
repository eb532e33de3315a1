"""Small stand-alone scripts that show a failure without opcheck."""
