"""The ways in which datasets lie on disk, each read into an index."""
