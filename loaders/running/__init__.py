"""Turns the plan's steps into batches: the builder, the workers, prefetch, and the position with its saved state."""
