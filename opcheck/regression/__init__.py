"""Nightly jobs: settings, baselines, suites and the runner that they share."""
