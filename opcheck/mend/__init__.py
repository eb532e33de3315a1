"""Mending a wrong export."""
