"""Reads tables in files, and records in memory, as columns."""
