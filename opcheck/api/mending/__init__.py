"""The side of ``fix`` in the user's process."""
