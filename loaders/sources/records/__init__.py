"""Datasets that are Python objects: a `datasets.Dataset`, a list of dicts, or a class of the user's own."""
