"""Keeping the checks out of the user's process."""
