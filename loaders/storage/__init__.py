"""A location -> bytes."""
