"""Where the work starts that is done apart from the user's process."""
