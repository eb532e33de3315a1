"""Checking the exports of code that does not know opcheck."""
