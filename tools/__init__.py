"""Scripts for those who work on this package."""
