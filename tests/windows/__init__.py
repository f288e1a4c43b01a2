"""Runs the package on Windows' Python under Wine, with `make wine`. The usual suite collects none of it."""
