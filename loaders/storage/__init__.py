"""Reads local and remote files, and writes those that this package keeps. Nothing here knows what a sample is."""
