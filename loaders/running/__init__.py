"""Turns the plan's steps into batches: the builder, the workers, prefetch, the ranks and the report."""
