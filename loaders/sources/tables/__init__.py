"""Manifest files -> columns of values."""
