"""Options, and a project's settings."""
