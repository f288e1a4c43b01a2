"""Threads, processes and Ray. Nothing here knows what a sample is."""
