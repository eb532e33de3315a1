"""Where inputs come from, other than the user."""
