"""Layouts on disk, and synthetic data -> an index."""
