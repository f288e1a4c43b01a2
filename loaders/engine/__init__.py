"""Runs one rank's part of the plan."""
