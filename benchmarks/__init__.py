"""Real models and measurements. Run by nox sessions, and not part of the package."""
