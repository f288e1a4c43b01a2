"""Index + settings + seed + epoch -> steps. Pure functions, with no I/O."""
