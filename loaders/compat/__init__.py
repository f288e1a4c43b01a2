"""Drop-ins for other projects' datasets and loaders. Each keeps the original's names, and calls `build`."""
