"""The process that hosts a runtime."""
