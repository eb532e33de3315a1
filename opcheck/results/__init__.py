"""What a check found, as plain data, and its sentences."""
