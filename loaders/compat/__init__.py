"""Drop-in interfaces, each a thin layer over the core."""
